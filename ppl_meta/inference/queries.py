"""Score queries with the model itself, under given draws of its latents.

Two strategies present a query to the model as an image of each class.

- "padding": the queries follow each class's images as padding. No statistic of the support set changes,
  and each query's score is its unmasked log-density. If that reads no statistic, the images are omitted.
- "alone": each query is a task of its own, and the only image of every class. This is for a model that
  observes a summary of each class, and not its images one by one.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from pyro.distributions.util import scale_and_mask, sum_rightmost
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution, Independent

from ppl_meta.inference.enumeration import (
    LogFactor,
    depends_on_enumerated,
    is_enumerated,
    marginalize_discrete_latents,
)
from ppl_meta.inference.messengers import get_model_trace
from ppl_meta.inference.sampling import (
    LatinHypercubeMessenger,
    compute_draw_group_size,
    repeat_interleave_static,
)
from ppl_meta.models.program import Program
from ppl_meta.models.sites import (
    Site,
    compute_log_prob,
    compute_site_log_prob,
    get_sample_sites,
    is_likelihood_site,
    unwrap_masked,
)
from ppl_meta.models.structure import AxisKind, ModelStructure
from ppl_meta.structures.gaussians import Gaussians, Support
from ppl_meta.utils.trees import map_tensors

LogDensityReduction = Callable[[Tensor], Tensor]
"""Reduces a site's per-dimension log-densities [..., latent] over the last axis."""


class LatentSamples(NamedTuple):
    """The guide's draws for a batch of tasks."""

    values: Mapping[str, Tensor]
    """Each site's samples, [draw, task, ...]."""
    support: Support
    keys: Tensor
    draw_count: int

    def select_tasks(self, task_slice: slice) -> "LatentSamples":
        support, keys = map_tensors(lambda values: values[task_slice], (self.support, self.keys))
        return LatentSamples(
            {name: value[:, task_slice] for name, value in self.values.items()},
            support,
            keys,
            self.draw_count,
        )


def replace_images(support: Support, queries: Gaussians) -> Support:
    """Return `support` with `queries` [task, query, latent] as the only images of every class."""
    loc, var = (values[:, None].expand(-1, support.ways, -1, -1) for values in queries)
    return support._replace(loc=loc, var=var, mask=support.mask.new_ones(loc.shape[:3]))


def _append_queries_as_padding(support: Support, queries: Gaussians) -> Support:
    padding = replace_images(support, queries)
    loc, var = (torch.cat(pair, 2) for pair in zip(support[:2], padding[:2], strict=True))
    return support._replace(loc=loc, var=var, mask=torch.cat([support.mask, ~padding.mask], 2))


def _pads_queries(structure: ModelStructure) -> bool:
    return structure.predictive_strategy == "padding" and structure.scores_read_support


def create_single_query_tasks(latents: LatentSamples, queries: Gaussians) -> LatentSamples:
    """Return `latents` with one task for each of `queries`, in which it is every class's only image."""
    query_count = queries.loc.shape[1]
    support, keys = map_tensors(
        lambda tensor: repeat_interleave_static(tensor, query_count), (latents.support, latents.keys)
    )
    support = replace_images(support, Gaussians(*(values.flatten(0, 1)[:, None] for values in queries)))
    values = {name: repeat_interleave_static(value, query_count, 1) for name, value in latents.values.items()}
    return LatentSamples(values, support, keys, latents.draw_count)


class _ConditionMessenger(Messenger):
    """Conditions the model on the guide's samples. A query's own latents are sampled from their prior."""

    def __init__(self, structure: ModelStructure, latents: LatentSamples) -> None:
        super().__init__()
        self.structure, self.latents = structure, latents

    def _is_per_image_site(self, msg: Site) -> bool:
        return self.structure.has_any_axis(msg["name"], "shot", "image")

    def _pyro_sample(self, msg: Site) -> None:
        if msg["name"] in self.latents.values and not (msg["is_observed"] or self._is_per_image_site(msg)):
            msg["value"], msg["done"] = self.latents.values[msg["name"]], True

    def _pyro_post_sample(self, msg: Site) -> None:
        support_values = self.latents.values.get(msg["name"])
        if (
            support_values is None
            or msg["is_observed"]
            or not self._is_per_image_site(msg)
            or not _pads_queries(self.structure)
        ):
            return
        (offset, classes), sampled = msg["infer"]["padded"], msg["value"]
        axis = offset + 1 - support_values.dim()
        support_values, sampled = (
            values.unflatten(axis, (classes, -1)) for values in (support_values, sampled)
        )
        shots = support_values.shape[axis]
        query_values = sampled.narrow(axis, shots, sampled.shape[axis] - shots)
        support_values = support_values.expand_as(sampled.narrow(axis, 0, shots))
        msg["value"] = torch.cat([support_values, query_values], axis).flatten(axis - 1, axis)


def has_independent_dimensions(distribution: Distribution) -> bool:
    """Return whether `distribution` is a product of scalar distributions."""
    distribution = unwrap_masked(distribution)
    return isinstance(distribution, Independent) and not distribution.base_dist.event_shape


def create_factorized_reduction(structure: ModelStructure, draws: int) -> LogDensityReduction:
    """Return a reduction that averages each dimension's density over a group of the `draws`, then multiplies.

    A mean of products needs exponentially many draws. For the separable sites of `structure`, it equals this
    product of means.
    """
    group_size, axis = compute_draw_group_size(structure, draws), structure.task_dim - 2

    def reduce(log_densities: Tensor) -> Tensor:
        means = log_densities.unflatten(axis, (-1, group_size)).logsumexp(axis) - math.log(group_size)
        return repeat_interleave_static(means.sum(-1), group_size, means.dim() + axis)

    return reduce if group_size > 1 else sum_log_densities


def sum_log_densities(log_densities: Tensor) -> Tensor:
    return log_densities.sum(-1)


def reshape_by_class(values: Tensor, axes: tuple[AxisKind, ...], ways: int) -> Tensor:
    """Reshape the log-probabilities `values` of a site with these `axes` to [draw, task, class, shot]."""
    values = values.reshape(values.shape[-len(axes) - 2 :])
    fixed_dims = [dim for dim, axis in enumerate(axes, 2) if axis == "fixed"]
    values = values.sum(fixed_dims) if fixed_dims else values
    if "shot" in axes:
        return values if axes.index("class") < axes.index("shot") else values.mT
    return values.unflatten(-1, (ways, -1))


def compute_query_scores(
    program: Program,
    latents: LatentSamples,
    queries: Gaussians,
    reduce: LogDensityReduction = sum_log_densities,
) -> Tensor:
    """Return the log-density [draw, task, query, class] of each of `queries` as an image of each class.

    The model of `program` is conditioned on `latents`, and `reduce` combines the embedding's dimensions.
    """
    if program.structure.predictive_strategy == "alone":
        return compute_slot_scores(program, create_single_query_tasks(latents, queries), reduce)[
            ..., 0
        ].unflatten(1, queries.loc.shape[:2])
    if not program.structure.scores_read_support:
        replaced = latents._replace(support=replace_images(latents.support, queries))
        return compute_slot_scores(program, replaced, reduce).mT
    padded = latents._replace(support=_append_queries_as_padding(latents.support, queries))
    return compute_slot_scores(program, padded, reduce)[..., latents.support.shots :].mT


def trace_conditioned_model(program: Program, latents: LatentSamples) -> dict[str, Site]:
    """Return the sample sites of the model of `program`, run on `latents.support` and given `latents`."""
    _, support, keys, draws = latents
    sampling = LatinHypercubeMessenger(keys, program.structure, draws)
    condition = _ConditionMessenger(program.structure, latents)
    return get_sample_sites(get_model_trace(program, support, sampling, draws, condition))


def compute_slot_scores(
    program: Program, latents: LatentSamples, reduce: LogDensityReduction = sum_log_densities
) -> Tensor:
    """Return the log-density [draw, task, class, shot] of each image of `latents.support`, even padding."""
    structure, support, sites = program.structure, latents.support, trace_conditioned_model(program, latents)
    scoring_names = [name for name, site in sites.items() if is_query_scoring_site(structure, site)]
    factorized_names = [name for name in scoring_names if has_independent_dimensions(sites[name]["fn"])][-1:]
    query_factors, discrete_factors = [], []
    for name, site in sites.items():
        if name in scoring_names:
            reduced = _compute_unmasked_log_prob(site, reduce if name in factorized_names else None)
            query_factors.append(LogFactor.from_site(site, reduced, structure.site_axes[name]))
            if depends_on_enumerated(site) and _pads_queries(structure):
                log_prob = _compute_unmasked_log_prob(site, None)
                discrete_factors.append(
                    LogFactor.from_site(site, scale_and_mask(log_prob, 1.0, site["mask"]))
                )
        elif depends_on_enumerated(site) and not is_enumerated(site):
            discrete_factors.append(LogFactor.from_site(site, compute_site_log_prob(site)))
    parts = [
        reshape_by_class(factor.log_prob, factor.preserved_axes, support.ways)
        for factor in marginalize_discrete_latents(sites, discrete_factors, query_factors)[1]
    ]
    return sum(parts[1:], parts[0])


def is_query_scoring_site(structure: ModelStructure, site: Site) -> bool:
    """Return whether `site` contributes to a query's score under the strategy of `structure`."""
    axes: tuple[AxisKind, ...] = (
        ("class", "image") if structure.predictive_strategy == "alone" else ("shot", "image")
    )
    return is_likelihood_site(site) and structure.has_any_axis(site["name"], *axes)


def _compute_unmasked_log_prob(site: Site, reduce: LogDensityReduction | None) -> Tensor:
    """Return the log-probability of `site` without its mask. `reduce` combines its dimensions, if given."""
    distribution = unwrap_masked(site["fn"])
    if reduce is None or reduce is sum_log_densities:
        return scale_and_mask(compute_log_prob(distribution, site["value"]), site["scale"])
    elementwise = compute_log_prob(distribution.base_dist, site["value"])  # type: ignore[attr-defined]
    elementwise = sum_rightmost(elementwise.movedim(-1, 0), len(distribution.event_shape) - 1).movedim(0, -1)
    if isinstance(site["scale"], Tensor):
        return scale_and_mask(reduce(elementwise), site["scale"])
    return reduce(scale_and_mask(elementwise, site["scale"]))
