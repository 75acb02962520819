"""Run a program for many particles at once, with padding masked and discrete latents enumerated."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import pyro
from pyro import poutine
from pyro.distributions.util import broadcast_shape
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppl_meta.errors import InputError
from ppl_meta.inference.sampling import CounterRngMessenger
from ppl_meta.models.sites import EnumerationMessenger, Site, has_density
from ppl_meta.models.structure import AxisKind, ModelStructure, get_model_structure
from ppl_meta.structures.gaussians import Support

MAX_ENUMERATED_NUMEL = 2**28


class ModelAndGuide(Protocol):
    def model(self, data: Any, /) -> Any: ...

    def guide(self, data: Any, /) -> Any: ...


def reshape_to_site_axes(values: Tensor, axes: tuple[AxisKind, ...]) -> Tensor:
    """Reshape `values` [task, class, shot], or [task, image] if unlabelled, to a site's batch `axes`."""
    if "shot" in axes and axes.index("shot") < axes.index("class"):
        values = values.mT
    sizes = iter(values.shape[1:] if "shot" in axes else [-1])
    return values.reshape(len(values), *[1 if axis == "fixed" else next(sizes) for axis in axes])


class PaddingMaskMessenger(Messenger):
    """Masks the padding of `support`, and gives each task its own sample of a shared latent."""

    def __init__(self, structure: ModelStructure, support: Support) -> None:
        super().__init__()
        self.structure, self.support = structure, support

    def _pyro_sample(self, msg: Site) -> None:
        if not has_density(msg):
            return
        structure, support, name = self.structure, self.support, msg["name"]
        axes, infer = structure.site_axes.get(name, ()), msg["infer"]
        infer["task_dim"] = structure.task_dim
        if structure.discrete_sites:
            _check_enumerated_size(msg, support.tasks)
        if structure.shared_sites and all(
            frame.dim != structure.task_dim for frame in msg["cond_indep_stack"]
        ):
            tasks = support.tasks, *[1] * (-structure.task_dim - 1)
            infer["shared"], msg["fn"] = True, msg["fn"].expand(broadcast_shape(msg["fn"].batch_shape, tasks))
        for offset, axis in enumerate(axes, 1):
            if axis in ("shot", "image", "unlabelled"):
                images = support.unlabelled if axis == "unlabelled" else support
                assert images is not None
                mask = reshape_to_site_axes(images.mask, axes)
                msg["mask"] = mask if msg["mask"] is None else msg["mask"] & mask
                infer["padded"] = offset, support.ways if axis == "image" else 1


def _check_enumerated_size(site: Site, tasks: int) -> None:
    size = (site["fn"].batch_shape + site["fn"].event_shape).numel() // tasks
    if size > MAX_ENUMERATED_NUMEL:
        raise InputError(
            f"With the discrete latents enumerated, {site['name']!r} has {size:,} elements per task, "
            f"and the limit is {MAX_ENUMERATED_NUMEL:,}. Use fewer classes, images, dimensions or draws."
        )


@contextmanager
def vectorize_particles(
    program: ModelAndGuide,
    data: Any,
    sampling: CounterRngMessenger,
    draws: int,
    autoguide: AbstractContextManager[Any] | None = None,
) -> Iterator[None]:
    """Give every site in the block a dimension of `draws` particles, left of the task dimension.

    `sampling` supplies the noise, `autoguide` replaces unguided priors, and the padding of `data` is masked.
    """
    structure = get_model_structure(program)
    with (
        sampling,
        pyro.plate("draws", draws, dim=structure.task_dim - 1),
        autoguide or nullcontext(),
        PaddingMaskMessenger(structure, data) if structure.site_axes else nullcontext(),
    ):
        yield


@contextmanager
def trace_model(
    program: ModelAndGuide,
    data: Any,
    sampling: CounterRngMessenger,
    draws: int,
    given: AbstractContextManager[Any],
) -> Iterator[poutine.Trace]:
    """Yield the trace that records a call of `program.model(data)` for `draws` particles.

    The handler `given` sets latents. Other discrete latents are enumerated, and `sampling` samples the rest.
    """
    with (
        vectorize_particles(program, data, sampling, draws),
        poutine.trace() as tracer,
        EnumerationMessenger(get_model_structure(program).task_dim - 2),
        given,
    ):
        yield tracer.trace


def get_model_trace(
    program: ModelAndGuide,
    data: Any,
    sampling: CounterRngMessenger,
    draws: int,
    given: AbstractContextManager[Any],
) -> poutine.Trace:
    """Run `program.model(data)` under `trace_model` with the same arguments, and return its trace."""
    with trace_model(program, data, sampling, draws, given) as trace:
        program.model(data)
    return trace
