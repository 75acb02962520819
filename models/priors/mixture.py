"""A Gaussian mixture prior."""

import math

import pyro.distributions as dist
import torch
from torch import nn
from torch.distributions import Distribution

from ppl_meta.component.settings import LayerWidth, PositiveFloat
from ppl_meta.models.priors.base import Prior
from ppl_meta.structures.gaussians import Gaussians, Support


class MixturePrior(Prior):
    """A learned mixture of diagonal Gaussians. Each class's component is summed out.

    Args:
        components: The number of mixture components.
        scale: The initial value of the learned standard deviations.
    """

    def __init__(self, components: LayerWidth = 4, scale: PositiveFloat = 1.0) -> None:
        super().__init__()
        self.components, self.scale = components, scale

    def build(self, latent: int) -> None:
        self.logits = nn.Parameter(torch.zeros(self.components))
        # The means start about one standard deviation apart, so that every component receives gradient.
        self.loc = nn.Parameter(torch.randn(self.components, latent) * self.scale / math.sqrt(latent))
        self.log_scale = nn.Parameter(torch.full((self.components, latent), math.log(self.scale)))

    def forward(self, support: Support) -> Distribution:
        components = Gaussians(self.loc, (2 * self.log_scale).exp()).distribution()
        return dist.MixtureSameFamily(dist.Categorical(logits=self.logits), components)
