"""The Gaussian approximation to the posterior of the log-scales."""

import numpy as np
import pytest
from torch.testing import assert_close

from ppl_meta.models.closed_form.scales import infer_log_scales
from ppl_meta.models.closed_form.statistics import ClassStatistics
from tests.models.two_covariance_reference import (
    as_double,
    create_hyperparameters,
    sample_support,
)


@pytest.mark.parametrize("factor", [1e-4, 1, 1e4])
@pytest.mark.parametrize("ratio", [0.2, 4])
def test_infer_log_scales_recovers_known_scales(factor, ratio):
    variance, expected = np.geomspace(0.3, 3, 200), np.log([factor, ratio, 2.0])
    support = sample_support([2, 9, 5, 1] * 4, variance, expected, task_count=8)
    prior = create_hyperparameters(variance, 1e6, np.zeros(3), (1.5, 0.6, 2.0))
    mode, _ = infer_log_scales(ClassStatistics.from_support(support), prior)
    assert_close(mode.mean(0), as_double(expected), atol=0.12, rtol=0)


@pytest.mark.parametrize("sizes", [(1,) * 5, (5,) * 5, (1, 6, 2, 1, 3)], ids=str)
def test_infer_log_scales_has_calibrated_uncertainty(sizes):
    """On tasks from the prior, the standardized errors have a root mean square of 1."""
    variance, std = np.ones(40), np.array([1.5, 0.6, 2.0])
    log_scales = std * np.random.default_rng(3).normal(size=(400, 3))
    statistics = ClassStatistics.from_support(sample_support(sizes, variance, log_scales, task_count=400))
    mode, covariance = infer_log_scales(statistics, create_hyperparameters(variance, 1e6, np.zeros(3), std))
    posterior_std = covariance.diagonal(0, 1, 2).sqrt()
    errors = (mode - as_double(log_scales)) / posterior_std
    assert errors.square().mean(0).sqrt().tolist() == pytest.approx([1, 1, 1], abs=0.25)
    ratio_std = posterior_std[:, 1].mean()
    assert ratio_std > 0.9 * std[1] if max(sizes) == 1 else ratio_std < 0.5 * std[1]
