"""The conjugate family for a Gaussian of unknown mean and covariance."""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Chi2

from ppl_meta.models.distributions.base import BroadcastingDistribution
from ppl_meta.structures.gaussians import Support
from ppl_meta.utils.linalg import compute_cholesky_or_nan


class NormalInverseWishart(BroadcastingDistribution):
    """The marginal of z under Σ ~ InverseWishart(df + d - 1, scatter) and z ~ N(loc, Σ / strength).

    It is a Student-t with `df` degrees of freedom.

    Args:
        loc: The mean, [..., latent].
        strength: The pseudo-count of the mean, [..., 1].
        df: The degrees of freedom, [..., 1].
        scatter: The scale matrix [..., latent, latent] if `full`, and otherwise its diagonal [..., latent].
        full: If True, d is the latent size. If False, the dimensions are independent, each with d = 1.
    """

    def __init__(self, loc: Tensor, strength: Tensor, df: Tensor, scatter: Tensor, full: bool) -> None:
        self.loc, self.mean_pseudo_count, self.df = loc, strength, df
        self.scatter, self.is_full_covariance = scatter, full
        self.block_size = loc.shape[-1] if full else 1
        self._scatter_cholesky = compute_cholesky_or_nan(scatter) if full else scatter.sqrt()
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    @cached_property
    def _inverse_cholesky(self) -> Tensor:
        identity = torch.eye(self.block_size, dtype=self.loc.dtype, device=self.loc.device)
        return torch.linalg.solve_triangular(self._scatter_cholesky, identity, upper=False)

    @cached_property
    def _half_log_det(self) -> Tensor:
        """Half the log-determinant of each block of `scatter`: [..., 1] or [..., latent]."""
        return (
            self._scatter_cholesky.diagonal(0, -2, -1).log().sum(-1, keepdim=True)
            if self.is_full_covariance
            else self._scatter_cholesky.log()
        )

    def _compute_student_t_log_prob(self, value: Tensor, scale_factor: Tensor) -> Tensor:
        """Return the log-density of `value` under N(loc, `scale_factor` · Σ), with Σ integrated out."""
        offset = value - self.loc
        if self.is_full_covariance:
            whitened = torch.einsum("...ij,...j->...i", self._inverse_cholesky, offset)
            mahalanobis = whitened.square().sum(-1, keepdim=True)
        else:
            mahalanobis = offset.square() / self.scatter
        power = (self.df + self.block_size) / 2
        constant = (
            power.lgamma() - (self.df / 2).lgamma() - self.block_size / 2 * (math.pi * scale_factor).log()
        )
        return (constant - self._half_log_det - power * (mahalanobis / scale_factor).log1p()).sum(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._compute_student_t_log_prob(value, self.mean_pseudo_count.reciprocal())

    def compute_log_predictive(self, value: Tensor) -> Tensor:
        """Return the predictive log-density [...] of a new observation `value` [..., latent]."""
        return self._compute_student_t_log_prob(value, 1 + self.mean_pseudo_count.reciprocal())

    @torch.no_grad()
    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        noise = self.loc.new_empty(shape).normal_()
        noise = (
            torch.einsum("...ij,...j->...i", self._scatter_cholesky, noise)
            if self.is_full_covariance
            else self._scatter_cholesky * noise
        )
        chi_square = Chi2(
            self.df.expand(*shape[:-1], shape[-1] // self.block_size), validate_args=False
        ).sample()
        return self.loc + noise * (self.mean_pseudo_count * chi_square).rsqrt()

    def condition_on_support(self, support: Support) -> "NormalInverseWishart":
        """Return the exact posterior of each class of `support`, with batch shape [task, class]."""
        counts = support.counts
        sample_mean = support.class_sum(support.loc) / counts.clamp(min=1)  # an empty class keeps its prior
        strength = self.mean_pseudo_count + counts
        mean_deviation = (sample_mean - self.loc) * (self.mean_pseudo_count / strength).sqrt() * counts.sqrt()
        residuals = (support.loc - sample_mean.unsqueeze(-2)).where(support.mask[..., None], 0)
        rows = torch.cat([residuals, mean_deviation.unsqueeze(-2)], -2)
        scatter = self.scatter + (rows.mT @ rows if self.is_full_covariance else rows.square().sum(-2))
        loc = self.loc + counts / strength * (sample_mean - self.loc)
        return NormalInverseWishart(loc, strength, self.df + counts, scatter, self.is_full_covariance)

    def compute_log_evidence(self, posterior: "NormalInverseWishart", counts: Tensor) -> Tensor:
        """Return the log marginal likelihood [task, class] of each class's images.

        Args:
            posterior: The result of `condition_on_support` for those images.
            counts: The number of images in each class, [task, class, 1].
        """
        constant = counts * self.block_size / 2 * math.log(math.pi)
        return (posterior._log_normalizer - self._log_normalizer - constant).sum(-1)

    @property
    def _log_normalizer(self) -> Tensor:
        half_dfs = (self.df + torch.arange(self.block_size, device=self.df.device)) / 2
        log_gamma = half_dfs.lgamma().sum(-1, keepdim=True)
        return (
            log_gamma
            - (self.df + self.block_size - 1) * self._half_log_det
            - self.block_size / 2 * self.mean_pseudo_count.log()
        )
