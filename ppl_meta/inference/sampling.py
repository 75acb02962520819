"""Pyro messengers that make each task's samples a function of that task's random key."""

import logging
import math
from collections.abc import Callable
from functools import cache
from statistics import NormalDist
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Beta, Dirichlet
from torch.overrides import TorchFunctionMode

from ppl_meta.inference.gamma import sample_log_standard_gamma
from ppl_meta.models.sites import Site, get_task_dim, unwrap_distribution
from ppl_meta.models.structure import ModelStructure
from ppl_meta.utils import torch_private
from ppl_meta.utils.random import convert_uniform_to_normal, derive_keys, sample_uniform

log = logging.getLogger("ppl_meta")


@cache
def _get_keyed_samplers() -> dict[Any, Callable[["_KeyedNoiseMode", Tensor], Tensor]]:
    """Return the keyed replacement for each PyTorch sampler that takes a single tensor."""
    samplers: dict[Any, Callable[[_KeyedNoiseMode, Tensor], Tensor]] = {
        Tensor.normal_: _KeyedNoiseMode.sample_normal_like,
        Tensor.exponential_: lambda noise, like: -noise.sample_uniform_like(like).log(),
        Tensor.cauchy_: lambda noise, like: (math.pi * (noise.sample_uniform_like(like) - 0.5)).tan(),
    }
    try:
        samplers[torch_private.standard_gamma] = lambda noise, alpha: noise.sample_log_gamma(alpha).exp()
    except torch_private.PrivateApiError as error:
        log.warning("Gamma samples use the global generator and have no second derivative: %s", error)
    return samplers


class _KeyedNoiseMode(TorchFunctionMode):
    """Replaces the noise of `torch.distributions` with keyed noise. Other samplers are left unchanged."""

    def __init__(self, sampling: "CounterRngMessenger", site: Site) -> None:
        super().__init__()
        self.messenger, self.site, self.call_count = sampling, site, 0
        self.keys = derive_keys(sampling.keys, site["name"])
        self.task_axis = len(site["fn"].batch_shape) + get_task_dim(site)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        kwargs = {name: value for name, value in kwargs.items() if name != "generator"}
        if func is torch.rand:
            like = torch.empty(*args, **kwargs)
            return self.sample_uniform_like(like) if self._has_task_axis(like) else func(*args, **kwargs)
        if func is Tensor.uniform_ and len(args) == 3 and self._has_task_axis(args[0]):
            return args[1] + (args[2] - args[1]) * self.sample_uniform_like(args[0])
        sampler = _get_keyed_samplers().get(func)
        if sampler and len(args) == 1 and not kwargs and self._has_task_axis(args[0]):
            return sampler(self, args[0])
        return func(*args, **kwargs)

    def _has_task_axis(self, like: Tensor) -> bool:
        return like.dim() > self.task_axis and like.shape[self.task_axis] == len(self.keys)

    def sample_keyed_uniform(self, shape: list[int]) -> Tensor:
        """Return new uniform noise of this `shape`. An image's noise does not depend on the padding."""
        self.call_count += 1
        keys = derive_keys(self.keys, self.call_count)
        task_shape = [*shape[: self.task_axis], *shape[self.task_axis + 1 :]]
        offset, classes = self.site["infer"].get("padded", (0, 0))
        axis = self.task_axis + offset
        if not offset or shape[axis] == 1:
            return sample_uniform(keys, task_shape).movedim(0, self.task_axis)
        task_shape[axis - 1] = classes
        by_shot = sample_uniform(keys, [shape[axis] // classes, *task_shape]).movedim(1, axis + 1)
        return by_shot.flatten(axis, axis + 1).movedim(0, self.task_axis)

    def sample_uniform_like(self, like: Tensor) -> Tensor:
        return self.messenger.sample_uniform_noise(self, list(like.shape)).to(like.dtype)

    def sample_normal_like(self, like: Tensor) -> Tensor:
        return self.messenger.sample_normal_noise(self, list(like.shape)).to(like.dtype)

    def sample_log_gamma(self, concentration: Tensor) -> Tensor:
        return sample_log_standard_gamma(
            concentration,
            self.sample_normal_like(concentration),
            lambda: self.sample_uniform_like(concentration),
        )

    def sample_site(self) -> Tensor:
        fn, base = self.site["fn"], unwrap_distribution(self.site["fn"])
        if isinstance(base, Beta | Dirichlet):  # their rsample has a wrong second derivative
            concentration = (base._dirichlet if isinstance(base, Beta) else base).concentration
            if self._has_task_axis(concentration):
                limits = torch.finfo(concentration.dtype)
                proportions = (
                    self.sample_log_gamma(concentration).softmax(-1).clamp(limits.tiny, 1 - limits.eps)
                )
                return proportions[..., 0] if isinstance(base, Beta) else proportions
        with self:
            return fn(*self.site["args"], **self.site["kwargs"])


class CounterRngMessenger(Messenger):
    """Samples each site from counter-based noise, given `keys` [task].

    Enter it outside every plate, so that it sees each distribution fully expanded.
    """

    def __init__(self, keys: Tensor) -> None:
        super().__init__()
        self.keys = keys

    def sample_uniform_noise(self, noise: _KeyedNoiseMode, shape: list[int]) -> Tensor:
        return noise.sample_keyed_uniform(shape)

    def sample_normal_noise(self, noise: _KeyedNoiseMode, shape: list[int]) -> Tensor:
        return convert_uniform_to_normal(self.sample_uniform_noise(noise, shape))

    def sample_site(self, site: Site) -> Tensor:
        return _KeyedNoiseMode(self, site).sample_site()

    def _pyro_sample(self, msg: Site) -> None:
        is_unsampled = msg["value"] is None and not site_is_subsample(msg)
        if is_unsampled and len(msg["fn"].batch_shape) >= -get_task_dim(msg):
            msg["value"] = self.sample_site(msg)


def resample_site(site: Site, keys: Tensor) -> Tensor:
    """Return a sample under `keys` [task] from the distribution of `site`, even if it is observed."""
    return CounterRngMessenger(keys).sample_site(site)


class AntitheticMessenger(CounterRngMessenger):
    """Samples an even number of normal draws with a mean of exactly 0 and a variance of exactly 1.

    A Gaussian posterior is then fitted without noise. For any other, the bias vanishes as the draws increase.
    """

    def sample_normal_noise(self, noise: _KeyedNoiseMode, shape: list[int]) -> Tensor:
        axis = noise.task_axis - 1
        shape[axis] //= 2
        half = super().sample_normal_noise(noise, shape).double()
        half = half * (half.square().mean(axis, keepdim=True) + 1e-30).rsqrt()
        return torch.cat([half, -half], axis)


class StratifiedMessenger(CounterRngMessenger):
    """Samples antithetic pairs of normal noise whose magnitudes are evenly spaced quantiles.

    Latents are mostly coupled within one dimension of the embedding. With 4 or 8 draws, successive sites
    therefore get orthogonal noise in each dimension, which cancels that coupling in the gradient's noise.
    The cost is a dependence between elements. Larger counts avoid it, so the bias vanishes as they grow.
    """

    def __init__(self, keys: Tensor) -> None:
        super().__init__(keys)
        self.next_noise_by_size: dict[int, Tensor] = {}

    def sample_normal_noise(self, noise: _KeyedNoiseMode, shape: list[int]) -> Tensor:
        axis, size = noise.task_axis - 1, shape[-1]
        pair_count = shape[axis] = shape[axis] // 2
        if pair_count not in (2, 4) or not noise.site["fn"].event_shape or len(shape) < axis + 3:
            half = _convert_to_stratified_normal(noise.sample_keyed_uniform(shape), axis)
            return torch.cat([half, -half], axis)
        if (shared := self.next_noise_by_size.get(size)) is None:
            uniforms = sample_uniform(derive_keys(self.keys, size), (pair_count, size))
            shared = _convert_to_stratified_normal(uniforms.movedim(1, 0), 0)
        first, second = shared.chunk(2)
        self.next_noise_by_size[size] = torch.cat([-second, first])  # a rotation by 90 degrees
        shape[axis] = 1
        shared = torch.cat([shared, -shared]).view(-1, len(self.keys), *[1] * (len(shape) - axis - 3), size)
        signs = (noise.sample_keyed_uniform(shape) - 0.5).sign()
        return shared * signs


def _convert_to_stratified_normal(uniforms: Tensor, axis: int) -> Tensor:
    """Map `uniforms` to half-normal quantiles along `axis`, in a random order and with random signs."""
    count, centered = uniforms.shape[axis], uniforms - 0.5
    magnitudes = convert_uniform_to_normal(
        0.5 + (centered.abs().argsort(axis) + 0.5).to(uniforms) / (2 * count)
    )
    return magnitudes * centered.sign() / _compute_quantile_std(2 * count)


def repeat_interleave_static(values: Tensor, repeats: int, dim: int = 0) -> Tensor:
    """Return `values.repeat_interleave(repeats, dim)`, without reading the count on the host."""
    return (
        values.unsqueeze(dim + 1)
        .expand(*values.shape[: dim + 1], repeats, *values.shape[dim + 1 :])
        .flatten(dim, dim + 1)
    )


def compute_draw_group_size(structure: ModelStructure, draws: int) -> int:
    """Return how many consecutive `draws` share the latents of `structure` that are not separable."""
    if structure.is_fully_separable or not structure.separable_sites:
        return draws if structure.is_fully_separable else 1
    return next(size for size in range(math.isqrt(draws - 1) + 1, draws + 1) if draws % size == 0)


@cache
def _compute_quantile_std(stratum_count: int) -> float:
    quantiles = [NormalDist().inv_cdf((index + 0.5) / stratum_count) for index in range(stratum_count)]
    return math.sqrt(sum(value**2 for value in quantiles) / stratum_count) or 1.0


class LatinHypercubeMessenger(CounterRngMessenger):
    """Latin hypercube sampling: each element's draws are evenly spaced quantiles, in a random order.

    Only the separable sites vary within a group of draws. Per-image latents get the same noise for all
    images, so a query's score does not depend on its index.
    """

    def __init__(self, keys: Tensor, structure: ModelStructure, draws: int) -> None:
        super().__init__(keys)
        self.structure = structure
        self.draw_count = draws
        self.group_size = compute_draw_group_size(structure, draws)

    def _get_repeat_count(self, site: Site) -> int:
        varies_in_group = site["name"] in self.structure.separable_sites or isinstance(site["fn"], dist.Delta)
        return 1 if varies_in_group else self.group_size

    def _get_stratum_count(self, site: Site) -> int:
        repeats = self._get_repeat_count(site)
        return self.group_size if repeats == 1 and self.group_size > 1 else self.draw_count // repeats

    def sample_uniform_noise(self, noise: _KeyedNoiseMode, shape: list[int]) -> Tensor:
        axis = noise.task_axis - 1
        noise_shape = list(shape)
        stratum_count = self._get_stratum_count(noise.site)
        noise_shape[noise.task_axis + noise.site["infer"].get("padded", (-1,))[0]] = 1
        noise_shape[axis] = self.draw_count // self._get_repeat_count(noise.site)
        strata = (
            noise.sample_keyed_uniform(noise_shape)
            .unflatten(axis, (-1, stratum_count))
            .argsort(axis + 1)
            .flatten(axis, axis + 1)
        )
        return repeat_interleave_static(
            (strata + 0.5) / stratum_count, self._get_repeat_count(noise.site), axis
        ).expand(shape)

    def sample_normal_noise(self, noise: _KeyedNoiseMode, shape: list[int]) -> Tensor:
        return super().sample_normal_noise(noise, shape) / _compute_quantile_std(
            self._get_stratum_count(noise.site)
        )

    def sample_site(self, site: Site) -> Tensor:
        value, repeats = super().sample_site(site), self._get_repeat_count(site)
        if repeats == 1:
            return value
        # Noise from the global generator would still vary within a group.
        axis = len(site["fn"].batch_shape) + get_task_dim(site) - 1
        return repeat_interleave_static(
            value.unflatten(axis, (-1, repeats)).select(axis + 1, 0), repeats, axis
        )


def mark_per_step_sites() -> Messenger:
    """Return a handler that marks its sites as recurring at every inner step, for `StepSuffixMessenger`."""
    return poutine.infer_config(config_fn=lambda site: {"unnumbered": site["name"]})


class StepSuffixMessenger(Messenger):
    """Appends `step` to the names of marked sites, as in "rate_1", in any trace outside this handler."""

    def __init__(self, step: int) -> None:
        super().__init__()
        self.step = step

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        if "unnumbered" in msg["infer"]:
            msg["name"] = f"{msg['name']}_{self.step}"

    def _pyro_post_sample(self, msg: dict[str, Any]) -> None:
        msg["name"] = msg["infer"].get("unnumbered", msg["name"])  # for the traces inside
