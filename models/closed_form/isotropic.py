"""The two-covariance model without meta-training: an isotropic prior on standardized features."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ppl_meta.models.closed_form.predictive import TaskPredictive
from ppl_meta.models.closed_form.scaling import FeatureScaling
from ppl_meta.models.closed_form.statistics import ClassStatistics, Hyperparameters
from ppl_meta.structures.episode import SupportImages

BETWEEN_CLASS_FRACTION, EFFECTIVE_DIMENSIONS = 0.33, 35.0
LOG_SCALE_STD = 1.5, 0.6, 2.0
_CENTER_VARIANCE_RATIO = 100.0  # nearly a flat prior
_DF_PER_FEATURE = 1.25
_MAX_WITHIN_DIMENSIONS = 25.0  # real features have heavier tails than their covariance implies
_FEATURES_PER_DIMENSION = 2.0
_BETWEEN_WEIGHT, _WITHIN_WEIGHT = (0.8, 1.0), (0.4, 2.0)  # each estimate's maximum weight and pseudo-count


def get_isotropic_prior(like: Tensor, class_share: float, dimensions: float) -> Hyperparameters:
    """Return the hyperparameters for features with a total variance of 1.

    Args:
        like: A tensor [..., feature] with the size, dtype and device of the features.
        class_share: The expected fraction of the variance that is between classes.
        dimensions: The effective dimensionality of the features.
    """
    return Hyperparameters(
        like.new_full((1, 1, 1), 1 / class_share - 1),
        like.new_tensor([math.log(class_share), 0.0, math.log(_CENTER_VARIANCE_RATIO)]),
        like.new_tensor(LOG_SCALE_STD),
        like.new_tensor(_DF_PER_FEATURE * like.shape[-1]),
        like.new_tensor(dimensions),
        is_centred=True,
    )


def _estimate_concentration(rows: Tensor, df: Tensor) -> Tensor:
    """Estimate tr(Σ²) / tr(Σ)² [task, 1, 1] from `rows` whose scatter has `df` > 1 degrees of freedom."""
    gram = rows @ rows.mT if rows.shape[1] < rows.shape[2] else rows.mT @ rows
    trace = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    concentration = (gram / trace.where(trace > 0, 1)).square().sum((1, 2), keepdim=True)
    # A sample covariance's eigenvalues are more concentrated than Σ's, by about 1 / df.
    return (df * concentration - 1) / (df - 1).clamp(min=1)


def _compute_estimate_weight(df: Tensor, max_weight: float, pseudo_count: float) -> Tensor:
    """Return a weight that rises from 0 at `df` = 1 to `max_weight`, halfway at `df` = 1 + `pseudo_count`."""
    extra_df = (df - 1).relu()
    return max_weight * extra_df / (extra_df + pseudo_count)


def estimate_dimensions(statistics: ClassStatistics, dimensions: float) -> Tensor:
    """Estimate the effective dimensionality of each task's features.

    The initial estimate is `dimensions`, reduced if few features vary. It increases if the class means span
    more dimensions, which is the only evidence at one shot, and is then shrunk toward the dimensionality of
    the residuals.

    Args:
        statistics: The statistics of the scaled features.
        dimensions: The prior estimate.

    Returns:
        A tensor of shape [task, 1, 1].
    """
    means, counts, residuals = statistics
    is_varying = means.any(1, keepdim=True) | residuals.any(1, keepdim=True)
    column_count = is_varying.sum(-1, keepdim=True).clamp(min=1).to(means)
    estimate = (1 / dimensions + _FEATURES_PER_DIMENSION / column_count).reciprocal()

    is_present = counts.clamp(max=1)
    class_count = is_present.sum(1, keepdim=True)
    offsets = is_present * (means - means.sum(1, keepdim=True) / class_count)
    concentration = _estimate_concentration(offsets, class_count - 1)
    concentration = concentration.maximum(_FEATURES_PER_DIMENSION / column_count)
    weight = _compute_estimate_weight(class_count - 1, *_BETWEEN_WEIGHT)
    estimate = estimate * (estimate * concentration).clamp(max=1) ** -weight
    if not residuals.shape[1]:
        return estimate

    within_df = counts.sum(1, keepdim=True) - class_count
    concentration = _estimate_concentration(residuals, within_df)
    concentration = concentration.maximum(1 / column_count.clamp(max=_MAX_WITHIN_DIMENSIONS))
    return estimate * (estimate * concentration) ** -_compute_estimate_weight(within_df, *_WITHIN_WEIGHT)


class IsotropicPredictive(NamedTuple):
    """A feature scaling, and the posterior predictive of the scaled features."""

    scaling: FeatureScaling
    predictive: TaskPredictive

    def classify_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Scale `features` [task, query, feature], and apply `TaskPredictive.classify_features`."""
        return self.predictive.classify_features(self.scaling(features))


class FeatureSummary(NamedTuple):
    """The feature scaling and the sufficient statistics of a batch of support sets."""

    scaling: FeatureScaling
    statistics: ClassStatistics
    """The statistics of the scaled features."""

    @classmethod
    def from_support(cls, support: SupportImages, is_embedding: bool) -> Self:
        """Summarize `support`, whose `images` are network features if `is_embedding`, or else tabular."""
        scaling = FeatureScaling.from_support(support, is_embedding)
        return cls(scaling, ClassStatistics.from_features(support._replace(images=scaling(support.images))))

    def get_hyperparameters(
        self, class_share: float = BETWEEN_CLASS_FRACTION, dimensions: float = EFFECTIVE_DIMENSIONS
    ) -> Hyperparameters:
        """Return `get_isotropic_prior` for `class_share`, with `dimensions` updated by the statistics."""
        prior = get_isotropic_prior(self.statistics.means, class_share, dimensions)
        return prior._replace(dimensions=estimate_dimensions(self.statistics, dimensions))

    @torch.no_grad()
    def infer_predictive(
        self, class_share: float = BETWEEN_CLASS_FRACTION, dimensions: float = EFFECTIVE_DIMENSIONS
    ) -> IsotropicPredictive:
        """Return the posterior predictive under `get_isotropic_prior` with `class_share` and `dimensions`."""
        prior = self.get_hyperparameters(class_share, dimensions)
        return IsotropicPredictive(self.scaling, TaskPredictive.from_statistics(self.statistics, prior))
