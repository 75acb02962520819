"""Converts site values to one layout, [draw, task, n, *event], however the model nests its plates."""

from collections.abc import Mapping

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppl_meta.errors import InputError
from ppl_meta.inference.elbo import flatten_per_task
from ppl_meta.inference.queries import reshape_by_class
from ppl_meta.models.sites import Site, compute_site_log_prob, get_task_dim
from ppl_meta.models.structure import ModelStructure
from ppl_meta.structures.gaussians import Support


class ConditionMessenger(Messenger):
    """Conditions latent sites on `values` in the flat layout.

    With `scored`, they count as prior terms, so that the ELBO of an empty guide is the log joint density.
    Otherwise discrete latents are sampled instead of enumerated.
    """

    def __init__(self, values: Mapping[str, Tensor], structure: ModelStructure, scored: bool) -> None:
        super().__init__()
        self.values, self.inner_plate_count, self.is_scored = values, -structure.task_dim - 1, scored

    def _pyro_sample(self, msg: Site) -> None:
        msg["infer"]["drawn"] = not self.is_scored
        if msg["name"] in self.values and not msg["is_observed"]:
            value, distribution = self.values[msg["name"]], msg["fn"]
            batch_shape = (1,) * self.inner_plate_count + tuple(distribution.batch_shape)
            msg["value"] = value.reshape(
                *value.shape[:2],
                *batch_shape[len(batch_shape) - self.inner_plate_count :],
                *distribution.event_shape,
            )
            msg["is_observed"] = msg["infer"]["is_prior"] = self.is_scored


def flatten_site_values(values: Tensor, site: Site, structure: ModelStructure, support: Support) -> Tensor:
    """Reshape `values` of `site`, with or without a draw axis. For an observed site, n is class × shot."""
    event_dim = len(site["fn"].event_shape)
    task_axis = values.dim() - event_dim + get_task_dim(site)
    if not site["is_observed"]:
        return values.reshape(*values.shape[: task_axis + 1], -1, *site["fn"].event_shape)
    axes = structure.site_axes[site["name"]]
    if task_axis < 0 or not structure.has_any_axis(site["name"], "shot", "image") or not values.numel():
        return values.new_empty(0)  # there is no value per image, as for a factor
    image_axes = [task_axis + 1 + axes.index(axis) for axis in ("class", "shot", "image") if axis in axes]
    values = values.movedim(image_axes, list(range(task_axis + 1, task_axis + 1 + len(image_axes))))
    other_sizes = [
        size for size in values.shape[task_axis + 1 + len(image_axes) : values.dim() - event_dim] if size > 1
    ]
    return values.reshape(
        *values.shape[: task_axis + 1], support.ways * support.shots, *other_sizes, *site["fn"].event_shape
    )


def flatten_site(site: Site, structure: ModelStructure, support: Support, scored: bool) -> Site:
    """Return a copy of `site` with its value, mask and, if `scored`, "log_prob" in the flat layout."""
    name, flat_site = (
        site["name"],
        site | {"value": flatten_site_values(site["value"], site, structure, support)},
    )
    if site["mask"] is not None and not site["is_observed"]:
        flat_site["mask"] = flatten_per_task(
            torch.as_tensor(site["mask"]).expand(site["fn"].batch_shape[get_task_dim(site) :]), site
        )
    if scored and site["is_observed"] and structure.has_any_axis(name, "shot", "image"):
        flat_site["log_prob"] = reshape_by_class(
            compute_site_log_prob(site), structure.site_axes[name], support.ways
        ).flatten(2)
    elif scored:
        flat_site["log_prob"] = flatten_per_task(compute_site_log_prob(site), site)
    return flat_site


def get_input_order(slots: Tensor) -> Tensor:
    """Return the index [task, image] along class × shot of each labelled image, in the order of the input.

    `slots` [task, class, shot] holds each image's index in the input, or -1 for padding.
    """
    slots = slots.cpu().flatten(1)
    counts = (slots >= 0).sum(1).unique()
    if len(counts) > 1:
        raise InputError(
            "ArviZ needs the same number of support images in each task. Export each task separately."
        )
    return slots.where(slots >= 0, slots.max() + 1).argsort(1)[:, : int(counts)]
