"""Conditionals of a `MatrixStudentT` site, whose rows are dependent through their shared covariance."""

import copy
import math

import torch
from torch import Tensor

from ppl_meta.models.closed_form.predictive import compute_scatter_rows, infer_center, infer_prototypes
from ppl_meta.models.closed_form.statistics import ClassStatistics, Hyperparameters, Variances
from ppl_meta.models.distributions.matrix_student_t import MatrixStudentT
from ppl_meta.structures.gaussians import Support
from ppl_meta.utils.linalg import compute_cholesky_or_nan


def _standardize_rows(distribution: MatrixStudentT, value: Tensor) -> tuple[Tensor, Tensor]:
    """Return the noise [..., row, d], which is zero at padding, and the mask [..., row] as 0 or 1."""
    noise, mask = (value - distribution.loc) / distribution.scale, distribution.row_mask
    is_present = torch.ones_like(noise[..., 0]) if mask is None else mask.to(noise)
    return noise * is_present[..., None], is_present


def _compute_student_t_log_probs(
    df: Tensor, half_df: Tensor, size: int, log_det: Tensor, log_pivots: Tensor
) -> Tensor:
    """Return the density of standardized rows of `size` dimensions, with 2 · `half_df` degrees of freedom.

    With the scatter matrix `df` · S, `log_det` is log |S|, and `log_pivots` is log(1 + rowᵀ S⁻¹ row / `df`).
    """
    log_constant = (half_df + size / 2).lgamma() - half_df.lgamma() - size / 2 * (math.pi * df).log()
    return log_constant - log_det / 2 - (half_df + size / 2) * log_pivots


def compute_leave_one_out_log_probs(distribution: MatrixStudentT, value: Tensor) -> Tensor:
    """Return log p(row | all other rows) [..., row], and 0 for padding.

    With K = I + rows rowsᵀ / df, the Cholesky pivot that row i would have as the last row is 1 / (K⁻¹)ᵢᵢ.
    """
    noise, is_present = _standardize_rows(distribution, value)
    df, rows, count = distribution.covariance.condition_on_rows(noise, is_present.sum(-1, keepdim=True))
    row_count, size = noise.shape[-2:]
    factor = compute_cholesky_or_nan(torch.eye(rows.shape[-2]).to(rows) + rows @ rows.mT / df)
    log_det = 2 * factor.diagonal(0, -2, -1).log().sum(-1, keepdim=True)
    trailing = factor[..., -row_count:, -row_count:]
    inverse = torch.linalg.solve_triangular(trailing, torch.eye(row_count).to(rows), upper=False)
    log_pivots = -inverse.square().sum(-2).log()
    log_probs = _compute_student_t_log_probs(df, (df + 1 + count) / 2, size, log_det - log_pivots, log_pivots)
    return (log_probs - size * distribution.scale.log().mean(-1)) * is_present


def compute_predictive_log_densities(
    support: Support, prior: Hyperparameters, log_scales: Tensor, features: Tensor, labels: Tensor
) -> Tensor:
    """Return the two-covariance model's predictive log-densities [task, image], untempered and normalized.

    Given the scales, the center, the prototypes and the covariance are integrated out in closed form.

    Args:
        support: The support sets.
        prior: The model's hyperparameters.
        log_scales: The draws [draw, task, 1, 3] to average over.
        features: New embeddings, [task, image, d].
        labels: Their class indices, [task, image].
    """
    statistics, size = ClassStatistics.from_support(support), features.shape[-1]
    variances = Variances.from_log_scales(log_scales, prior.variance)
    center = infer_center(statistics, variances)
    loc, var = (
        values.take_along_dim(labels[None, ..., None], -2)
        for values in infer_prototypes(statistics, center, variances)
    )
    scale = (var + variances.within).sqrt()
    noise = (features - loc) / (scale * prior.df.sqrt())
    rows = compute_scatter_rows(statistics, center.loc, variances) * prior.df.rsqrt()
    factor = compute_cholesky_or_nan(torch.eye(rows.shape[-2]).to(rows) + rows @ rows.mT)
    projected = torch.linalg.solve_triangular(factor, rows @ noise.mT, upper=False)
    log_pivots = (noise.square().sum(-1) - projected.square().sum(-2)).log1p()
    log_det = 2 * factor.diagonal(0, -2, -1).log().sum(-1, keepdim=True)
    half_df = (prior.df + 2 + support.counts.sum(1)) / 2
    log_probs = _compute_student_t_log_probs(prior.df, half_df, size, log_det, log_pivots)
    return (log_probs - size * scale.log().mean(-1)).logsumexp(0) - math.log(len(log_scales))


def condition_on_rows(distribution: MatrixStudentT, value: Tensor) -> MatrixStudentT:
    """Return the distribution of new rows that share their covariance with the observed rows `value`."""
    noise, is_present = _standardize_rows(distribution, value)
    conditioned = copy.copy(distribution)
    conditioned.covariance = distribution.covariance.condition_on_rows(
        noise, is_present.sum(-1, keepdim=True)
    )
    return conditioned
