"""Gaussian vectors that share an unknown covariance, with that covariance integrated out."""

import math
from typing import NamedTuple

import torch
from pyro.distributions.util import broadcast_shape
from torch import Tensor
from torch.distributions import Chi2

from ppl_meta.models.distributions.base import BroadcastingDistribution
from ppl_meta.structures.gaussians import Gaussians
from ppl_meta.utils.linalg import compute_cholesky_or_nan


def _concatenate_rows(first: Tensor, second: Tensor) -> Tensor:
    """Concatenate `first` [..., m, d] and `second` [..., n, d], broadcasting their batch dimensions."""
    shape = broadcast_shape(first.shape[:-2], second.shape[:-2])
    return torch.cat([rows.expand(*shape, -1, -1) for rows in (first, second)], -2)


class InverseWishart(NamedTuple):
    """The posterior of Ω ~ InverseWishart(df + d + 1, df · I) after `draw_count` draws from N(0, Ω)."""

    df: Tensor
    scatter_rows: Tensor
    """[..., row, d]: any rows with the same scatter matrix as those draws."""
    draw_count: Tensor | int = 0
    """[..., 1]"""

    def condition_on_rows(self, rows: Tensor, count: Tensor | int) -> "InverseWishart":
        """Return the posterior after `count` more draws with the scatter of `rows` [..., row, d]."""
        return InverseWishart(self.df, _concatenate_rows(self.scatter_rows, rows), self.draw_count + count)

    def correlate_noise(self, noise: Tensor) -> Tensor:
        """Map standard normal `noise` [..., n, d] to the covariance df · I + rowsᵀ rows.

        The map is I + Rᵀ (I + Lᵀ)⁻¹ R times √df, where R = rows / √df and L Lᵀ = I + R Rᵀ. Rows of zeros do
        not change it, so a draw does not depend on padding.
        """
        if self.scatter_rows.shape[-2]:
            rows = self.scatter_rows * self.df.rsqrt()
            identity = torch.eye(rows.shape[-2], dtype=rows.dtype, device=rows.device)
            factor = identity + compute_cholesky_or_nan(identity + rows @ rows.mT)
            noise = noise + torch.linalg.solve_triangular(factor, rows @ noise.mT, upper=False).mT @ rows
        return self.df.sqrt() * noise


class MatrixStudentT(BroadcastingDistribution):
    """Rows `loc + sqrt(var) · noise`, where each row's noise is N(0, Ω) for one shared Ω.

    The rows are the last batch dimension. With Ω integrated out they are dependent, so `log_prob` returns
    each row's density conditioned on the preceding rows. Its sum over the rows is the joint density.

    Args:
        moments: `loc` and `var`, which broadcast to [..., row, d].
        covariance: The distribution of Ω.
        mask: [..., row]: False for padding, on which no other row is conditioned.
    """

    has_rsample = True

    def __init__(self, moments: Gaussians, covariance: InverseWishart, mask: Tensor | None = None) -> None:
        self.loc, self.scale = moments.loc, moments.var.sqrt()
        self.covariance, self.row_mask = covariance, mask
        shape = torch.Size(broadcast_shape(self.loc.shape, self.scale.shape))
        super().__init__(shape[:-1], shape[-1:], validate_args=False)

    def condition_covariance(self, value: Tensor) -> InverseWishart:
        """Return the posterior of Ω given the rows `value` [..., row, d]."""
        return self.covariance.condition_on_rows((value - self.loc) / self.scale, value.shape[-2])

    def log_prob(self, value: Tensor) -> Tensor:
        noise, (df, rows, count), size = (value - self.loc) / self.scale, self.covariance, value.shape[-1]
        is_present = torch.ones_like(noise[..., 0]) if self.row_mask is None else self.row_mask.to(noise)
        stacked = _concatenate_rows(rows, noise * is_present[..., None])
        identity = torch.eye(stacked.shape[-2], dtype=noise.dtype, device=noise.device)
        cholesky = compute_cholesky_or_nan(identity + stacked @ stacked.mT / df)
        log_pivots = 2 * cholesky.diagonal(0, -2, -1).log()
        preceding_log_det = (log_pivots.cumsum(-1) - log_pivots)[..., rows.shape[-2] :]
        half_df = (df + 1 + count + is_present.cumsum(-1)) / 2
        log_constant = (half_df + size / 2).lgamma() - half_df.lgamma() - size / 2 * (math.pi * df).log()
        log_kernel = (half_df + size / 2) * log_pivots[..., rows.shape[-2] :]
        return log_constant - size * self.scale.log().mean(-1) - preceding_log_det / 2 - log_kernel

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        """Sample the rows, using Bartlett's decomposition of their Wishart-distributed inverse covariance."""
        (df, _, count), shape = self.covariance, self.shape(torch.Size(sample_shape))
        row_count = shape[-2]
        normal = self.loc.new_empty(*shape[:-1], shape[-1] + row_count).normal_()
        feature_noise, off_diagonal = normal.split([shape[-1], row_count], -1)
        row_df = df + count + torch.arange(row_count + 1, 1, -1, device=normal.device)
        diagonal = Chi2(row_df.expand(shape[:-1]), validate_args=False).rsample().sqrt()
        factor = off_diagonal.triu(1) + diagonal.diag_embed()
        noise = torch.linalg.solve_triangular(
            factor, self.covariance.correlate_noise(feature_noise), upper=True
        )
        return self.loc + self.scale * noise
