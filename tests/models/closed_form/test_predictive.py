"""The posterior predictive against dense computations."""

import numpy as np
import pytest
from scipy import stats
from torch.testing import assert_close

from ppl_meta.models.closed_form.predictive import TaskPredictive
from ppl_meta.models.closed_form.statistics import ClassStatistics
from tests.models.two_covariance_reference import (
    LOG_SCALES,
    as_double,
    compute_log_evidence,
    create_hyperparameters,
    get_labelled_rows,
    get_row_covariance,
    sample_support,
)


def assert_predictive_matches(support, prior, queries, log_densities, tolerance):
    """Compare the predictive of `queries` with `log_densities` [query, class + 1], a new class last."""
    predictive = TaskPredictive.from_statistics(ClassStatistics.from_support(support), prior)
    log_probs, log_odds = predictive.classify_features(as_double(queries)[None])
    known_classes = as_double(log_densities)[:, :-1]
    assert_close(log_probs[0], known_classes.log_softmax(-1), atol=tolerance, rtol=0)
    assert_close(
        log_odds[0], as_double(log_densities)[:, -1] - known_classes.logsumexp(-1), atol=tolerance, rtol=0
    )
    return predictive


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 4, 2), (3, 0, 2)], ids=str)
@pytest.mark.parametrize("is_variance_scalar", [False, True])
@pytest.mark.parametrize("feature_count", [3, 30], ids=["full rank", "low rank"])
def test_predictive_equals_the_evidence_ratio(feature_count, is_variance_scalar, sizes):
    support = sample_support(sizes, np.full(feature_count, 0.6))
    features, labels = get_labelled_rows(support)
    queries = features + np.random.default_rng(2).normal(size=features.shape)
    expected = [
        [
            compute_log_evidence(np.vstack([features, query]), np.append(labels, label), LOG_SCALES, 0.6, 5.0)
            for label in range(4)
        ]
        for query in queries
    ]
    prior = create_hyperparameters(np.full(1 if is_variance_scalar else feature_count, 0.6), df=5.0)
    predictive = assert_predictive_matches(support, prior, queries, expected, tolerance=1e-5)
    assert (predictive.projection.shape[-2] < feature_count) == (feature_count == 30)


@pytest.mark.parametrize("feature_count", [3, 30], ids=["full rank", "low rank"])
def test_predictive_is_the_gaussian_conditional_for_known_anisotropic_covariances(feature_count):
    variance = np.geomspace(0.1, 10, feature_count)
    support = sample_support((1, 4, 2), variance)
    features, labels = get_labelled_rows(support)
    queries = features + np.random.default_rng(2).normal(size=features.shape)

    def compute_log_density(query, label):
        columns = np.vstack([features, query]).T
        covariances = (get_row_covariance(np.append(labels, label), LOG_SCALES, value) for value in variance)
        return sum(map(stats.multivariate_normal.logpdf, columns, [None] * feature_count, covariances))

    expected = [[compute_log_density(query, label) for label in range(4)] for query in queries[:2]]
    assert_predictive_matches(
        support, create_hyperparameters(variance, df=1e8), queries[:2], expected, tolerance=1e-3
    )
