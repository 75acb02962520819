"""A learned Gaussian prior that all tasks share."""

import math

import torch
from torch import nn
from torch.distributions import Distribution

from ppl_meta.component.settings import PositiveFloat
from ppl_meta.models.priors.base import Prior
from ppl_meta.structures.gaussians import Gaussians, Support


class GaussianPrior(Prior):
    """A diagonal Gaussian with a learned mean and scale. The mean is initialized to zero.

    Args:
        scale: The initial value of the learned standard deviations.
    """

    def __init__(self, scale: PositiveFloat = 1.0) -> None:
        super().__init__()
        self.scale = scale

    def build(self, latent: int) -> None:
        self.loc = nn.Parameter(torch.zeros(latent))
        self.log_scale = nn.Parameter(torch.full((latent,), math.log(self.scale)))

    def get_moments(self) -> Gaussians:
        """Return the learned mean and variance, each [latent]."""
        return Gaussians(self.loc, (2 * self.log_scale).exp())

    def forward(self, support: Support) -> Distribution:
        return self.get_moments().distribution()
