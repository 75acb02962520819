"""Infer a program's `ModelStructure`: its plates, its latents, and which latents have no guide."""

from dataclasses import replace
from typing import NamedTuple

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppl_meta.errors import IncompatibleError
from ppl_meta.inference.autoguide import AutoGuideMessenger, trace_guide
from ppl_meta.inference.sampling import CounterRngMessenger
from ppl_meta.models.moments import get_support_bijection
from ppl_meta.models.program import Program
from ppl_meta.models.sites import (
    Site,
    get_sample_sites,
    has_density,
    is_discrete_latent,
    is_likelihood_site,
    unwrap_distribution,
)
from ppl_meta.models.structure import AxisKind, ModelStructure
from ppl_meta.structures.gaussians import Support, Unlabelled
from ppl_meta.utils.random import create_root_key, derive_keys, sample_normal, split_keys


class ExampleSizes(NamedTuple):
    tasks: int
    ways: int
    shots: int
    unlabeled_count: int = 3


# The pair of sizes that a dimension has in these two examples identifies its axis.
_SMALL_SIZES, _LARGE_SIZES = ExampleSizes(2, 3, 2, 4), ExampleSizes(3, 4, 5, 7)
_AXIS_KIND_BY_SIZES: dict[tuple[int, int], AxisKind] = {
    (3, 4): "class",
    (2, 5): "shot",
    (6, 20): "image",
    (4, 7): "unlabelled",
}


def create_example_support(
    tasks: int,
    ways: int,
    shots: int,
    latent: int,
    like: Tensor,
    seed: int = 0,
    side: int = 0,
    unlabelled: int = 3,
) -> Support:
    """Return a support set of random embeddings, for inspecting a program.

    Args:
        tasks: The number of tasks.
        ways: The number of classes.
        shots: The number of images per class.
        latent: The embedding dimension.
        like: A tensor with the dtype and device to use.
        seed: The random seed.
        side: The dimension of each class's side information, or 0 for none.
        unlabelled: The number of unlabelled images.
    """
    key = create_root_key(seed, "example", like.device)

    def sample_embeddings(key: Tensor, *shape: int) -> tuple[Tensor, Tensor, Tensor]:
        loc, log_var = sample_normal(key, (2, tasks, *shape, latent)).to(like)
        return loc, (log_var / 4).exp(), torch.ones_like(loc[..., 0], dtype=torch.bool)

    support = Support(*sample_embeddings(key, ways, shots))
    return support._replace(
        unadapted=support,
        unlabelled=Unlabelled(*sample_embeddings(derive_keys(key, "unlabelled"), unlabelled)),
        side=sample_normal(derive_keys(key, "side"), (tasks, ways, side)).to(like) if side else None,
    )


def create_example_inputs(
    program: Program, sizes: ExampleSizes, latent: int, like: Tensor
) -> tuple[Support, Tensor]:
    """Return `create_example_support` with these `sizes` and all that `program` reads, and keys [task]."""
    support = create_example_support(
        *sizes[:3], latent, like, side=program.side_size, unlabelled=sizes.unlabeled_count
    )
    return support, split_keys(create_root_key(0, "example", like.device), (sizes.tasks,))


class _ExampleValueMessenger(Messenger):
    """Sets each continuous latent to distinct, moderate values, as samples from a prior could overflow."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.template_tensor = like

    def _pyro_sample(self, msg: Site) -> None:
        if msg["value"] is not None or not has_density(msg) or is_discrete_latent(msg):
            return
        shape = msg["fn"].batch_shape + msg["fn"].event_shape
        try:
            bijection = get_support_bijection(msg["fn"])
        except NotImplementedError:
            return
        shape = bijection.inverse_shape(shape) if bijection else shape
        unconstrained = sample_normal(create_root_key(0, msg["name"], self.template_tensor.device), shape).to(
            self.template_tensor
        )
        msg["value"] = bijection(unconstrained) if bijection else unconstrained


def _trace_model_sites(program: Program, support: Support, keys: Tensor) -> dict[str, Site]:
    with CounterRngMessenger(keys), _ExampleValueMessenger(support.loc):
        return get_sample_sites(poutine.trace(program.model).get_trace(support))


def _infer_task_dim(small: dict[str, Site], large: dict[str, Site]) -> int:
    """Return the task plate's dimension, from the sites of the `small` and the `large` example."""
    dims = {
        frame.dim
        for name in small
        for frame, large_frame in zip(
            small[name]["cond_indep_stack"], large[name]["cond_indep_stack"], strict=True
        )
        if (frame.size, large_frame.size) == (_SMALL_SIZES.tasks, _LARGE_SIZES.tasks)
    }
    if len(dims) != 1 or None in dims:
        raise IncompatibleError(
            "The model's sites must lie in one task plate: pyro.plate('tasks', support.tasks, dim=-2)."
        )
    return dims.pop()


def _infer_site_axes(
    name: str, sites: tuple[Site, Site], task_dim: int, is_shared: bool
) -> tuple[AxisKind, ...]:
    """Return the axes right of `task_dim` of the site `name`, from its small and large example `sites`."""
    shapes = [site["fn"].log_prob(site["value"]).shape for site in sites]
    padded = [(1,) * (-task_dim - len(shape)) + tuple(shape) for shape in shapes]
    tasks, *inner_sizes = zip(*padded, strict=True)
    axes = tuple(_AXIS_KIND_BY_SIZES.get(sizes, "fixed") for sizes in inner_sizes)
    if is_shared and (tasks != (1, 1) or set(axes) - {"fixed"} or is_likelihood_site(sites[0])):
        raise IncompatibleError(
            f"The model's site {name!r} is about a task, so it must lie in "
            f"pyro.plate('tasks', support.tasks, dim={task_dim})."
        )
    if len(inner_sizes) != -task_dim - 1:
        raise IncompatibleError(
            f"The model's site {name!r} has batch shape {list(shapes[0])}, with a dimension left of the task "
            f"plate's at dim={task_dim}. Give the task plate the leftmost dim, and vectors .to_event(1)."
        )
    return axes


def _is_location_site(name: str, sites: dict[str, Site], axes: tuple[AxisKind, ...], latent: int) -> bool:
    """Return whether the latent `name` is a real vector per class that is the mean of an observed site."""
    site = sites[name]
    if [axis for axis in axes if axis != "fixed"] != ["class"] or site["value"].shape[-1:] != (latent,):
        return False
    if not site["value"].is_floating_point() or site["fn"].support.is_discrete or _is_constrained(site):
        return False
    locs = [
        getattr(unwrap_distribution(other["fn"]), "loc", None)
        for other in sites.values()
        if is_likelihood_site(other)
    ]
    return name == "prototypes" or any(
        loc is not None and bool(torch.isin(loc, site["value"]).all()) for loc in locs
    )


def _is_constrained(site: Site) -> bool:
    try:
        return get_support_bijection(site["fn"]) is not None
    except NotImplementedError:
        return True


def _infer_structure_without_guide(
    program: Program, latent: int, like: Tensor
) -> tuple[ModelStructure, dict[str, Site]]:
    small, large = (
        _trace_model_sites(program, *create_example_inputs(program, sizes, latent, like))
        for sizes in (_SMALL_SIZES, _LARGE_SIZES)
    )
    if small.keys() != large.keys():
        raise IncompatibleError(
            f"The model's site {min(small.keys() ^ large.keys())!r} exists for some support sets only. "
            "Use `with pyro.plate(...)` in place of a loop over tasks, classes or images."
        )
    dim = _infer_task_dim(small, large)
    shared = {
        name for name, site in small.items() if all(frame.dim != dim for frame in site["cond_indep_stack"])
    }
    axes = {name: _infer_site_axes(name, (small[name], large[name]), dim, name in shared) for name in small}
    latents = {name: site for name, site in small.items() if not site["is_observed"]}
    discrete = {name for name, site in latents.items() if is_discrete_latent(site)}
    if name := next(iter(discrete & shared), None):
        raise IncompatibleError(
            f"The discrete latent {name!r} is shared by all tasks, so no task can sum it out. "
            "Move it into the task plate."
        )
    locations = {name for name in latents if _is_location_site(name, small, axes[name], latent)}
    return ModelStructure(
        dim, axes, tuple(latents), frozenset(discrete), frozenset(shared), frozenset(locations)
    ), latents


def infer_model_structure(program: Program, latent: int, like: Tensor) -> None:
    """Set `program.structure`, except for its predictive strategy.

    `latent` is the embedding dimension, and `like` has the dtype and device to use.
    """
    program.structure, latents = _infer_structure_without_guide(program, latent, like)
    support, keys = create_example_inputs(program, _SMALL_SIZES, latent, like)
    with trace_guide(
        program, support, CounterRngMessenger(keys), 2, AutoGuideMessenger(program, support, None)
    ) as trace:
        program.guide(support)
    guide_sites = get_sample_sites(trace)
    unguided = latents.keys() - guide_sites.keys() - program.structure.discrete_sites
    for name, site in guide_sites.items():
        if name in program.structure.discrete_sites:
            raise IncompatibleError(
                f"The guide's site {name!r} has no rsample, so its gradient would be wrong. Leave a discrete "
                "latent out of the guide, and it is summed out exactly."
            )
        is_unknown = name not in latents and not (site["is_observed"] or site["infer"].get("is_auxiliary"))
        if is_unknown and unguided:  # probably a misspelt latent
            raise IncompatibleError(
                f"The guide draws {name!r}, which is not one of the model's latents: {', '.join(latents)}. "
                "If it is an auxiliary variable, give it infer={'is_auxiliary': True}."
            )
    autoguide_sites = unguided | {name for name, site in guide_sites.items() if "proposal" in site["infer"]}
    program.structure = replace(
        program.structure, autoguide_sites=frozenset(autoguide_sites), has_unguided_latents=bool(unguided)
    )
