"""A Gaussian approximation to the posterior of a task's three log-scales, by Fisher scoring."""

import torch
from torch import Tensor

from ppl_meta.models.closed_form.statistics import ClassStatistics, Hyperparameters

_FISHER_SCORING_ITERATIONS, _MAX_STEP, _MIN_VARIANCE = 6, 1.5, 1e-8


def _invert_3x3(matrix: Tensor) -> Tensor:
    """Invert a batch of symmetric `matrix` with elementwise operations, which fuse and need no host sync."""
    cofactors = torch.linalg.cross(matrix.roll(-1, -2), matrix.roll(-2, -2))
    return cofactors / (cofactors * matrix).sum(-1, keepdim=True)


def _compute_mean_squares(statistics: ClassStatistics, prior: Hyperparameters) -> tuple[Tensor, ...]:
    """Return the analysis of variance of each feature: within classes, between them, and of their center.

    Returns:
        The mean squares [task, 3, n]; their expectations [task, 3, n, 3] per unit of the scales of W, B and
        the center; and their degrees of freedom [task, 3, 1]. n is the last size of `prior.variance`.
    """
    means, counts, residuals = statistics
    is_present = counts.clamp(max=1)
    class_count = is_present.sum(1, keepdim=True)
    within_df, between_df = counts.sum(1, keepdim=True) - class_count, class_count - 1
    center = means.sum(1, keepdim=True) / class_count
    squares = [
        residuals.square().sum(1, keepdim=True) / within_df.clamp(min=1),
        (is_present * (means - center).square()).sum(1, keepdim=True) / between_df.clamp(min=1),
        center.square(),
    ]
    mean_squares = torch.cat(squares, 1)
    if prior.variance.shape[-1] == 1:  # the features share their expectations, so their mean is sufficient
        mean_squares = mean_squares.mean(-1, keepdim=True)
    zero = torch.zeros_like(mean_squares[:, :1])
    within = prior.variance.expand_as(zero)
    noise = within * (is_present / counts.clamp(min=1)).sum(1, keepdim=True) / class_count
    expectations = [
        torch.stack([within, zero, zero], -1),
        torch.stack([noise, zero + 1, zero], -1),
        torch.stack([noise / class_count, zero + 1 / class_count, zero + 1], -1),
    ]
    center_df = torch.full_like(class_count, not prior.is_centred)
    return mean_squares, torch.cat(expectations, 1), torch.cat([within_df, between_df, center_df], 1)


def infer_log_scales(statistics: ClassStatistics, prior: Hyperparameters) -> tuple[Tensor, Tensor]:
    """Return a Gaussian approximation to the posterior of the log-scales.

    The likelihood is that of the mean squares, tempered to `prior.dimensions` dimensions. With one image per
    class it identifies little but the sum of W and B, so their ratio keeps most of its prior variance.

    Args:
        statistics: The statistics of the support sets.
        prior: The hyperparameters.

    Returns:
        The mode [task, 3] and the covariance [task, 3, 3].
    """
    squares, expectations, df = _compute_mean_squares(statistics, prior)
    feature_count = statistics.means.shape[-1]
    power = prior.compute_likelihood_power(feature_count) * prior.df / (prior.df + feature_count)
    weights = (power * df * (feature_count / squares.shape[-1] / 2)).expand_as(squares)
    identity = torch.eye(3, dtype=squares.dtype, device=squares.device)
    to_absolute, precision = identity.maximum(identity[0]), prior.log_scale_std**-2

    # Initialize at the empirical overall scale, which may be many orders of magnitude from the prior's.
    ratios = squares / (expectations @ (to_absolute @ prior.log_scale_loc).exp())
    ratios = ratios.mean(-1, keepdim=True) + _MIN_VARIANCE
    log_ratio = ((ratios * df)[:, :2].sum(1) / df[:, :2].sum(1).clamp(min=1) + _MIN_VARIANCE).log()
    log_center_ratio = ratios[:, 2].log() - log_ratio
    mode = prior.log_scale_loc + log_ratio * identity[0] + log_center_ratio.relu() * identity[2]

    squares, weights = squares.flatten(1)[:, None], weights.flatten(1)[:, None]
    expectations = expectations.flatten(1, 2).mT.contiguous()
    to_absolute_t, precision_matrix = to_absolute.T, identity * precision
    for _ in range(_FISHER_SCORING_ITERATIONS):
        components = expectations * (mode @ to_absolute_t).exp()[..., None]
        variances = components.sum(1, keepdim=True)
        jacobian = to_absolute_t @ (components / variances)
        weighted = jacobian * weights
        covariance = _invert_3x3(weighted @ jacobian.mT + precision_matrix)
        gradient = (weighted * (squares / variances - 1)).sum(-1) - precision * (mode - prior.log_scale_loc)
        mode = mode + (covariance * gradient[:, None]).sum(-1).clamp(-_MAX_STEP, _MAX_STEP)
    return mode, covariance
