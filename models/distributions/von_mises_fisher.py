"""The von Mises-Fisher distribution on the unit sphere."""

import math
from typing import ClassVar

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_DEBYE_ORDER = 12  # from this order up, Debye's series is accurate to seven digits
_ANGLE_GRID_SIZE = 1024


def _compute_log_bessel_debye(order: float, x: Tensor) -> Tensor:
    """Return log(I(x) / x^order) by Debye's series, for the modified Bessel function I of a high `order`."""
    root = (order**2 + x.square()).sqrt()
    t2 = (order / root).square()
    series = (3 - 5 * t2) / 24 + (
        (81 - t2 * (462 - 385 * t2)) / 1152
        + (30375 - t2 * (369603 - t2 * (765765 - 425425 * t2))) / 414720 / root
    ) / root
    return root - order * (order + root).log() - (2 * math.pi * root).log() / 2 + (series / root).log1p()


def compute_log_normalizer(dimensions: int, concentration: Tensor) -> Tensor:
    """Return the log normalizer for each `concentration`, for unit vectors of size `dimensions`.

    PyTorch has Bessel functions of orders 0 and 1 only. Debye's series gives the high orders, and downward
    recurrence gives the low ones.
    """
    order = dimensions / 2 - 1
    steps = max(0, math.ceil(_MIN_DEBYE_ORDER - order))
    current = _compute_log_bessel_debye(order + steps, concentration)
    higher = _compute_log_bessel_debye(order + steps + 1, concentration)
    for step in range(steps, 0, -1):
        log_ratio = (2 * (order + step) + concentration.square() * (higher - current).exp()).log()
        current, higher = current + log_ratio, current
    return current + dimensions / 2 * math.log(2 * math.pi)


class VonMisesFisherDistribution(dist.TorchDistribution):
    """The von Mises-Fisher distribution over unit vectors.

    Args:
        direction: The mean direction, a unit vector [..., d].
        concentration: The concentration κ, [...].
    """

    arg_constraints: ClassVar[dict[str, object]] = {}
    support = dist.constraints.sphere

    def __init__(self, direction: Tensor, concentration: Tensor) -> None:
        self.direction, self.concentration = direction, concentration
        batch_shape = dist.util.broadcast_shape(direction.shape[:-1], concentration.shape)
        super().__init__(torch.Size(batch_shape), direction.shape[-1:], validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "VonMisesFisherDistribution":
        return VonMisesFisherDistribution(self.direction.expand(*batch_shape, -1), self.concentration)

    def log_prob(self, value: Tensor) -> Tensor:
        cosines = (self.direction * value).sum(-1)
        return self.concentration * cosines - compute_log_normalizer(self.event_shape[0], self.concentration)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        """Sample the angle to the mean direction by inverse CDF on a grid, and the tangent uniformly."""
        shape, kappa = self.shape(torch.Size(sample_shape)), self.concentration[..., None]
        max_angle = ((math.sqrt(shape[-1]) + 8) * kappa.rsqrt()).clamp(max=math.pi)
        half_cell = 0.5 / _ANGLE_GRID_SIZE
        angles = max_angle * torch.linspace(half_cell, 1 - half_cell, _ANGLE_GRID_SIZE).to(kappa)
        cdf = (kappa * angles.cos() + (shape[-1] - 2) * angles.sin().log()).softmax(-1).cumsum(-1)
        uniform = torch.rand(*shape[:-1], 1, dtype=kappa.dtype, device=kappa.device)
        angle = max_angle * ((cdf < uniform).sum(-1, keepdim=True) + 0.5) / _ANGLE_GRID_SIZE
        noise = kappa.new_empty(shape).normal_()
        tangent = F.normalize(noise - (noise * self.direction).sum(-1, keepdim=True) * self.direction, dim=-1)
        return angle.cos() * self.direction + angle.sin() * tangent
