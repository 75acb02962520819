"""A fixed Gaussian prior."""

import torch
from torch.distributions import Distribution

from ppl_meta.component.settings import PositiveFloat
from ppl_meta.models.priors.base import Prior
from ppl_meta.structures.gaussians import Gaussians, Support


class StandardNormalPrior(Prior):
    """An isotropic zero-mean Gaussian without learned parameters.

    Args:
        scale: The standard deviation of every dimension.
    """

    def __init__(self, scale: PositiveFloat = 1.0) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, support: Support) -> Distribution:
        zeros = torch.zeros_like(support.loc[0, 0, 0])
        return Gaussians(zeros, zeros + self.scale**2).distribution()
