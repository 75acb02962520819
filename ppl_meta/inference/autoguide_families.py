"""The variational distributions of the automatic guide."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_meta.utils.linalg import compute_cholesky_or_nan


def create_transformed_normal(loc: Tensor, scale: Tensor, bijection: Any, event_dim: int) -> Distribution:
    """Return Normal(`loc`, `scale`) with `event_dim` event dimensions, transformed by `bijection` if any."""
    if not bijection:
        return dist.Normal(loc, scale).to_event(event_dim)
    base_dist = dist.Normal(loc, scale).to_event(bijection.domain.event_dim)
    return dist.TransformedDistribution(base_dist, bijection).to_event(
        event_dim - bijection.codomain.event_dim
    )


def compute_matvec(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Multiply `matrices` [..., m, n] by `vectors` [..., n], without `matmul`'s copy for each draw."""
    return torch.einsum("...ij,...j->...i", matrices, vectors)


class IdentityPlusLowRankNormal(dist.TorchDistribution):
    """N(0, I + W Wᵀ), where W is `factor` [..., dimension, rank]."""

    has_rsample = True

    def __init__(self, factor: Tensor, batch_shape: torch.Size | None = None) -> None:
        self.cov_factor = factor
        super().__init__(batch_shape or factor.shape[:-2], factor.shape[-2:-1], validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "IdentityPlusLowRankNormal":
        return IdentityPlusLowRankNormal(self.cov_factor, torch.Size(batch_shape))

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        diagonal_noise, factor_noise = (
            self.cov_factor.new_empty(*sample_shape, *self.batch_shape, size).normal_()
            for size in self.cov_factor.shape[-2:]
        )
        return diagonal_noise + compute_matvec(self.cov_factor, factor_noise)

    def log_prob(self, value: Tensor) -> Tensor:
        dimension, rank = self.cov_factor.shape[-2:]
        capacitance_tril = compute_cholesky_or_nan(
            self.cov_factor.mT @ self.cov_factor + self.cov_factor.new_ones(rank).diag()
        )
        projection = compute_matvec(
            torch.linalg.solve_triangular(capacitance_tril, self.cov_factor.mT, upper=False), value
        )
        mahalanobis = value.square().sum(-1) - projection.square().sum(-1)
        return -(mahalanobis + dimension * math.log(2 * math.pi)) / 2 - capacitance_tril.diagonal(
            0, -2, -1
        ).log().sum(-1)


class ConstantDensityDistribution(dist.TorchDistribution):
    """Samples from `sampling_dist`, but has a constant `log_density`, so the ELBO has no Jacobian term."""

    has_rsample = True

    def __init__(self, sampling_dist: Any, log_density: Tensor) -> None:
        self.sampling_dist, self.constant_log_density = sampling_dist, log_density
        super().__init__(sampling_dist.batch_shape, sampling_dist.event_shape, validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "ConstantDensityDistribution":
        return ConstantDensityDistribution(self.sampling_dist.expand(batch_shape), self.constant_log_density)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.sampling_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.constant_log_density.expand(self.batch_shape)
