"""The multivariate Student-t distribution with a diagonal scale matrix."""

import math
from typing import ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor


class DiagonalStudentT(dist.TorchDistribution):
    """A multivariate Student-t whose dimensions share one latent scale. It needs no matrix factorization.

    Args:
        df: The degrees of freedom, a scalar.
        loc: The location, [..., d].
        var: The diagonal of the scale matrix, [..., d].
    """

    arg_constraints: ClassVar[dict[str, object]] = {}
    support = dist.constraints.real_vector

    def __init__(self, df: Tensor, loc: Tensor, var: Tensor) -> None:
        self.df, self.loc, self.var = df, loc, var
        shape = torch.Size(dist.util.broadcast_shape(loc.shape, var.shape))
        super().__init__(shape[:-1], shape[-1:], validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "DiagonalStudentT":
        return DiagonalStudentT(self.df, self.loc.expand(*batch_shape, -1), self.var)

    def log_prob(self, value: Tensor) -> Tensor:
        power = (self.df + self.event_shape[0]) / 2
        mahalanobis = ((value - self.loc).square() / self.var).sum(-1)
        constant = power.lgamma() - (self.df / 2).lgamma() - (math.pi * self.df * self.var).log().sum(-1) / 2
        return constant - power * (mahalanobis / self.df).log1p()

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        chi_square = dist.Chi2(self.df.expand(*shape[:-1], 1)).sample()
        return self.loc + self.loc.new_empty(shape).normal_() * (self.var * self.df / chi_square).sqrt()
