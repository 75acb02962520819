"""A prior with a task-level latent above the prototypes."""

import math

import pyro
import torch
from torch import nn
from torch.distributions import Distribution

from ppl_meta.component.settings import PositiveFloat
from ppl_meta.models.priors.gaussian import GaussianPrior
from ppl_meta.structures.gaussians import Gaussians, Support


class HierarchicalPrior(GaussianPrior):
    """center ~ N(loc, scale²) for each task, and prototype ~ N(center, spread²). All three are learned.

    Args:
        scale: The initial standard deviation of the task centers.
        spread: The initial standard deviation of the prototypes around their task's center.
    """

    def __init__(self, scale: PositiveFloat = 0.5, spread: PositiveFloat = 1.0) -> None:
        super().__init__(scale)
        self.spread = spread

    def build(self, latent: int) -> None:
        super().build(latent)
        self.log_spread = nn.Parameter(torch.full((latent,), math.log(self.spread)))

    def forward(self, support: Support) -> Distribution:
        return self._sample_conditional_prior(self.get_moments())

    def guide(self, support: Support) -> Distribution:
        """Sample the center given `support`, with the prototypes integrated out. Exact for `Generative`."""
        classes = support.product()
        precision = (classes.var + (2 * self.log_spread).exp()).reciprocal()
        var = precision.sum(-2, keepdim=True).reciprocal()
        evidence = Gaussians(var * (precision * classes.loc).sum(-2, keepdim=True), var)
        return self._sample_conditional_prior(self.get_moments().times(evidence))

    def _sample_conditional_prior(self, center_moments: Gaussians) -> Distribution:
        """Sample the center from `center_moments`, and return p(prototypes | center)."""
        center = pyro.sample("centre", center_moments.distribution())
        return Gaussians(center, (2 * self.log_spread).exp()).distribution()
