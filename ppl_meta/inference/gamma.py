"""Gamma samples as smooth functions of the concentration and of noise, so that all derivatives are exact.

PyTorch uses rejection sampling, which has no second derivative and cannot take keyed noise.
"""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

# From this concentration up, the series below has an error under 10⁻⁵ in cumulative probability.
_SHAPE_AUGMENTATION_STEPS = 8


def sample_log_standard_gamma(
    concentration: Tensor, normal: Tensor, sample_uniform: Callable[[], Tensor]
) -> Tensor:
    """Return the log of a Gamma(`concentration`, 1) sample, from `normal` noise and `sample_uniform()`.

    Gamma(a) = Gamma(a + 1) · U^(1/a) raises the concentration until the Cornish-Fisher series is accurate.
    """
    z, z2, sqrt_concentration = normal, normal.square(), (concentration + _SHAPE_AUGMENTATION_STEPS).sqrt()
    series = (
        torch.ones_like(z),
        z,
        (z2 - 1) / 3,
        z * (z2 - 7) / 36,
        -(z2 * (3 * z2 + 7) - 16) / 810,
        z * (z2 * (9 * z2 + 256) - 433) / 38880,
        (z2 * (z2 * (12 * z2 - 243) - 923) + 1472) / 204120,
    )
    boosted = reduce(
        torch.add, (term * sqrt_concentration ** (2 - power) for power, term in enumerate(series))
    )
    return torch.stack(
        [
            boosted.log(),
            *(sample_uniform().log() / (concentration + step) for step in range(_SHAPE_AUGMENTATION_STEPS)),
        ]
    ).sum(0)
