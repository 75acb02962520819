"""Standardization of features by their support set, so that an isotropic prior fits them.

The constants were fitted on validation data, both tabular and network embeddings.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ppl_meta.structures.episode import SupportImages

# Logistic regressions: an intercept, and slopes for the disparity and for log(columns / 32).
_STANDARDIZATION_COEFFICIENTS = -2.0, 4.0, -1.0
_NORMALIZATION_COEFFICIENTS = 2.2, -2.0, 3.0
_REFERENCE_COLUMN_COUNT = 32
_VARIANCE_FLOOR_PER_COLUMN = 1 / 128
_MAX_LOG_CORRECTION, _MAX_LOG_STD = 1.5, math.log(8)


def _estimate_log_stds(features: Tensor, weights: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's centered log standard deviation, and a 0/1 indicator of whether it varies.

    `weights` [task, 1, row] averages over the `count` labelled rows of `features` [task, row, feature]. Each
    result is [task, 1, feature].
    """
    origin = features.take_along_dim(weights.argmax(-1, keepdim=True), 1)
    offsets = features - origin  # exactly 0 in a constant column
    mean_offsets = weights @ offsets
    variances = (weights @ offsets.square() - mean_offsets.square()).relu()
    is_varying = variances.sign()
    column_weights = is_varying.mT / is_varying.sum(-1, keepdim=True).clamp(min=1)
    variances = variances + (1 - is_varying)
    # With few rows a variance can be tiny by chance, so shrink the coefficients of variation to their mean.
    log_ratios = (variances / (variances + (origin + mean_offsets).square())).log() / 2
    corrections = (log_ratios @ column_weights - log_ratios).clamp(-_MAX_LOG_CORRECTION, _MAX_LOG_CORRECTION)
    log_stds = variances.log() / 2 + corrections * (2 / (count + 1))
    return (log_stds - log_stds @ column_weights) * is_varying, is_varying


def _fit_columns(features: Tensor, weights: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `gain` and `length_power` for tabular `features`, whose columns may have different units.

    The arguments are those of `_estimate_log_stds`.
    """
    log_stds, is_varying = _estimate_log_stds(features, weights, count)
    column_count = is_varying.sum(-1, keepdim=True).clamp(min=1)
    total_variance = log_stds.square().sum(-1, keepdim=True) / column_count
    sampling_variance = torch.polygamma(1, (count - 1).clamp(min=1) / 2) / 4
    disparity = (total_variance - sampling_variance).relu().sqrt()  # the std of the columns' true log stds
    log_width = (column_count / _REFERENCE_COLUMN_COUNT).log()
    power, length_power = (
        torch.sigmoid(intercept + disparity_slope * disparity + width_slope * log_width)
        for intercept, disparity_slope, width_slope in (
            _STANDARDIZATION_COEFFICIENTS,
            _NORMALIZATION_COEFFICIENTS,
        )
    )
    # The floor keeps a nearly constant column from being amplified, and the cap keeps one from dominating.
    log_gains = -power / 2 * torch.logaddexp(2 * log_stds, (_VARIANCE_FLOOR_PER_COLUMN * column_count).log())
    log_gains = log_gains.minimum((2 * total_variance.sqrt()).clamp(min=_MAX_LOG_STD) - log_stds)
    return log_gains.exp() * is_varying, length_power


def _normalize_lengths(features: Tensor, power: Tensor) -> Tensor:
    """Divide each row of `features` by its norm raised to `power`."""
    lengths = features.norm(dim=-1, keepdim=True).clamp(min=torch.finfo(features.dtype).tiny ** 0.5)
    return features * lengths**-power


class FeatureScaling(NamedTuple):
    """Maps x to (y / ‖y‖^length_power − centre) / unit, where y = gain · x. Each field is [task, 1, n]."""

    gain: Tensor
    """0 for a constant column of a table."""
    length_power: Tensor
    centre: Tensor
    unit: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return (_normalize_lengths(features * self.gain, self.length_power) - self.centre) / self.unit

    @classmethod
    def from_support(cls, support: SupportImages, is_embedding: bool) -> Self:
        """Return the scaling under which the labelled features have mean 0 and an average variance of 1.

        Args:
            support: Support sets whose `images` are features, [task, row, feature].
            is_embedding: Whether a network computed the features. If not, each column has its own gain.
        """
        features, is_labelled = support.images, (support.get_labels() >= 0)[:, None].to(support.images)
        count = is_labelled.sum(-1, keepdim=True)
        weights = is_labelled / count
        max_magnitude = (features.abs().amax(-1, keepdim=True) * is_labelled.mT).amax(1, keepdim=True)
        gain, length_power = max_magnitude.where(max_magnitude > 0, 1).reciprocal(), torch.ones_like(count)
        if not is_embedding:
            column_gains, length_power = _fit_columns(features * gain, weights, count)
            gain = gain * column_gains
        scaled = _normalize_lengths(features * gain, length_power)
        center = weights @ scaled
        variance = weights @ (scaled - center).square().mean(-1, keepdim=True)
        return cls(gain, length_power, center, variance.sqrt().where(variance > 0, 1))
