"""A prior with heavy tails."""

import pyro.distributions as dist
import torch
from torch.distributions import Distribution

from ppl_meta.component.settings import PositiveFloat
from ppl_meta.models.priors.gaussian import GaussianPrior
from ppl_meta.structures.gaussians import Support


class StudentTPrior(GaussianPrior):
    """Independent Student-t dimensions, with a learned mean and scale.

    Args:
        df: The fixed degrees of freedom. A smaller value gives heavier tails.
        scale: The initial value of the learned scales.
    """

    def __init__(self, df: PositiveFloat = 4.0, scale: PositiveFloat = 1.0) -> None:
        super().__init__(scale)
        self.df = df

    def forward(self, support: Support) -> Distribution:
        return dist.StudentT(torch.full_like(self.loc, self.df), self.loc, self.log_scale.exp()).to_event(1)
