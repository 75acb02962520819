"""The isotropic two-covariance model that calibration fits to features."""

import pytest
import torch

from ppl_meta.models.closed_form.isotropic import BETWEEN_CLASS_FRACTION, EFFECTIVE_DIMENSIONS, FeatureSummary
from ppl_meta.structures.episode import SupportImages
from ppl_meta.utils import metrics
from tests.calibration.helpers import sample_gaussian_classes


def fit_isotropic_model(features, sizes, class_share=BETWEEN_CLASS_FRACTION, dimensions=EFFECTIVE_DIMENSIONS):
    support = SupportImages.from_class_major(features).truncate_classes(sizes)
    return FeatureSummary.from_support(support, is_embedding=True).infer_predictive(class_share, dimensions)


def test_isotropic_model_recovers_variances_and_is_calibrated():
    features, sizes = sample_gaussian_classes(1, 60, 40, between_fraction=0.5), [1, 2, 4, 12] * 15
    model = fit_isotropic_model(features[:, :, :12], sizes, class_share=0.1)
    scale, ratio, _ = model.predictive.log_scales[0].exp().tolist()
    prior_within = 1 / 0.1 - 1
    assert ratio / prior_within == pytest.approx(1, rel=0.1)
    assert 41 * scale * prior_within * float(300 * model.scaling.unit) ** 2 == pytest.approx(
        40 * 0.5, rel=0.05
    )
    log_probs, _ = model.classify_features(features[:, :, 12:].flatten(1, 2))
    assert metrics.compute_reliability_bins(log_probs[0], torch.arange(60).repeat_interleave(28)).ece < 0.03


@pytest.mark.parametrize("between_fraction", [0.04, 0.15, 0.5])
def test_small_class_keeps_recall_at_any_class_separation(between_fraction):
    features = sample_gaussian_classes(300, 5, 20, between_fraction)

    def compute_recalls(sizes):
        log_probs, _ = fit_isotropic_model(features[:, :, :10], sizes).classify_features(
            features[:, :, 10:].flatten(1, 2)
        )
        return (
            metrics.compute_correctness(log_probs, torch.arange(5).repeat_interleave(10))
            .view(-1, 5, 10)
            .mean((0, 2))
        )

    one_shot_recall, unequal_recall = compute_recalls([1] * 5), compute_recalls([1, 10, 10, 10, 10])
    assert (
        unequal_recall[0] > one_shot_recall[0] - 0.05
        and unequal_recall[1:].mean() > one_shot_recall[1:].mean()
    )
