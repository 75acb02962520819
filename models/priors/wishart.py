"""A prior over each class's mean and covariance (MetaQDA, Zhang et al. 2021)."""

import math
from typing import ClassVar

import torch
from torch import nn
from torch.distributions import Distribution

from ppl_meta.component.settings import PositiveFloat
from ppl_meta.models.distributions.normal_inverse_wishart import NormalInverseWishart
from ppl_meta.models.priors.gaussian import GaussianPrior
from ppl_meta.structures.gaussians import Support


class DiagonalWishartPrior(GaussianPrior):
    """A Normal-inverse-gamma prior for each dimension. The arguments initialize learned parameters.

    Args:
        scale: The initial within-class standard deviation.
        strength: The initial pseudo-count of the mean, in images.
        df: The initial pseudo-count of the covariance, in images.
    """

    partners: ClassVar = {"guide": "conjugate", "likelihood": "class-covariance"}

    def __init__(
        self, scale: PositiveFloat = 0.7, strength: PositiveFloat = 0.5, df: PositiveFloat = 32.0
    ) -> None:
        super().__init__(scale)
        self.strength, self.df = strength, df

    def build(self, latent: int) -> None:
        super().build(latent)
        self.log_strength = nn.Parameter(torch.full((1,), math.log(self.strength)))
        self.log_df = nn.Parameter(torch.full((1,), math.log(self.df)))

    def forward(self, support: Support) -> Distribution:
        df = self.log_df.exp()
        return NormalInverseWishart(
            self.loc, self.log_strength.exp(), df, df * self.get_moments().var, full=False
        )


class WishartPrior(DiagonalWishartPrior):
    """A Normal-inverse-Wishart prior with a full covariance: Bayesian quadratic discriminant analysis.

    Args:
        scale: The initial within-class standard deviation.
        strength: The initial pseudo-count of the mean, in images.
        df: The initial pseudo-count of the covariance, in images.
    """

    def build(self, latent: int) -> None:
        super().build(latent)
        self.lower = nn.Parameter(torch.zeros(latent, latent))

    def forward(self, support: Support) -> Distribution:
        df, factor = self.log_df.exp(), self.lower.tril(-1) + self.log_scale.exp().diag_embed()
        return NormalInverseWishart(self.loc, self.log_strength.exp(), df, df * factor @ factor.mT, full=True)
