"""Gaussian approximations of arbitrary priors, which initialize guides."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Cauchy, Distribution, StudentT, Transform, biject_to, constraints

from ppl_meta.models.sites import unwrap_distribution
from ppl_meta.structures.gaussians import Gaussians

_HEAVY_TAIL_VARIANCE_FACTOR = 2.0  # times the squared scale, replaces a variance that may be infinite
_CONSTRAINED_VARIANCE = 0.5  # of a log or a logit; samples with a larger variance could overflow
_MAX_VARIANCE = 1e12


def get_support_bijection(prior: Distribution) -> Transform | None:
    """Return the bijection from the reals to an element of the support of `prior`, or None if it is real."""
    support: Any = prior.support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return None if support is constraints.real else biject_to(support)


def _call_first_implemented(*functions: Callable[[], Tensor]) -> Tensor | None:
    """Return the result of the first of `functions` that does not raise `NotImplementedError`, or None."""
    for function in functions:
        with suppress(NotImplementedError):
            return function()
    return None


def approximate_moments(prior: Distribution, like: Tensor, batch_dims: int = 3) -> Gaussians:
    """Return the approximate mean and variance of `prior` in unconstrained space.

    Args:
        prior: Any distribution. `get_support_bijection` defines its unconstrained space.
        like: A tensor with the dtype and device of the result.
        batch_dims: The number of rightmost batch dimensions to keep. The others index a uniform mixture.

    Returns:
        Gaussians with the retained batch shape and the unconstrained event shape of `prior`.
    """
    base, to_support, half = unwrap_distribution(prior), get_support_bijection(prior), like.new_full((), 0.5)
    shape = prior.shape() if hasattr(prior, "shape") else prior.batch_shape + prior.event_shape
    if to_support is not None:
        shape = to_support.inverse_shape(shape)
        constrained_loc = _call_first_implemented(lambda: base.icdf(half), lambda: base.mean)
        loc = None if constrained_loc is None else to_support.inv(constrained_loc)
        var: Tensor | None = like.new_full((), _CONSTRAINED_VARIANCE)
    elif isinstance(base, Cauchy | StudentT):
        loc, var = base.loc, _HEAVY_TAIL_VARIANCE_FACTOR * base.scale.square()
    else:
        loc = _call_first_implemented(lambda: base.mean, lambda: base.icdf(half))
        var = _call_first_implemented(
            lambda: base.variance, lambda: (base.icdf(half + 0.34) - base.icdf(half)).square()
        )
    loc = (0 * half if loc is None else loc.to(like)).expand(shape)
    var = (2 * half if var is None else var.to(like).clamp(max=_MAX_VARIANCE)).expand(shape)
    if enumerated_dims := tuple(range(len(prior.batch_shape) - batch_dims)):
        loc_var, loc = torch.var_mean(loc, enumerated_dims, correction=0)
        var = var.mean(enumerated_dims) + loc_var
    return Gaussians(loc, var)


def collapse_enumerated_dims(prior: Distribution, like: Tensor) -> Distribution:
    """Replace a `prior` that has enumerated dimensions by a moment-matched Gaussian, and return any other.

    A guide cannot depend on a latent that is summed out. `like` gives the dtype and device.
    """
    return approximate_moments(prior, like).distribution() if len(prior.batch_shape) > 3 else prior
