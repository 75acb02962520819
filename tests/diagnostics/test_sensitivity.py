import numpy as np
import pytest
import torch
from scipy import integrate, stats

import ppl_meta as pm
from ppl_meta import diagnostics
from ppl_meta.diagnostics.sensitivity import find_top_level_priors
from tests.diagnostics.factories import adapt_two_covariance, create_synthetic_tasks, sample_normal_features
from tests.helpers import build_vector_learner


def compute_normal_sensitivity(mean_slope, log_std_slope):
    """Return the cumulative Jensen-Shannon distance per log₂ power, as N(0, 1) changes at these slopes."""
    step, points = 1e-3, np.linspace(-3.5, 3.5, 2001)  # the range of 2,000 draws
    distances = []
    for sign in (1, -1):
        base, scaled = (
            stats.norm.cdf(points),
            stats.norm(sign * step * mean_slope, 1 + step * log_std_slope).cdf(points),
        )
        divergence = sum(cdf * np.log2(2 * cdf / (base + scaled)) for cdf in (base, scaled))
        distances.append(
            (integrate.trapezoid(divergence, points) / integrate.trapezoid(base + scaled, points)) ** 0.5
        )
    return max(distances) / np.log2(1 + step)


@pytest.mark.parametrize(
    ("size", "value", "noise_variance", "verdict"),
    [
        (2, 0.5, 0.01, "insensitive to the prior"),
        (2, 4.0, 1.0, "potential prior-data conflict"),
        (2, 0.0, 100.0, "potential strong prior / weak likelihood"),
        (40, 0.5, 0.01, "insensitive to the prior"),
    ],
)
def test_sensitivity_matches_the_power_scaled_conjugate_posterior(size, value, noise_variance, verdict):
    parts = {"prior": pm.StandardNormalPrior(), "guide": pm.ConjugateGuide(), "likelihood": pm.Generative()}
    learner = build_vector_learner(size, noise_variance, **parts)
    features = value * torch.tensor([[1.0], [-1.0]]).expand(2, size)
    result = diagnostics.prior_sensitivity(diagnostics.FrozenTasks.of(learner.adapt(features, [0, 1])))
    variance = 1 / (1 + 1 / noise_variance)
    mean_slope = value * variance**1.5 / noise_variance
    actual = result["latents"]["prototypes"]
    actual["prior"] = actual["priors"]["prototypes"]
    assert actual["verdict"] == verdict
    for component, slopes in (
        ("prior", (-mean_slope, -variance / 2)),
        ("likelihood", (mean_slope, (variance - 1) / 2)),
    ):
        assert actual[component]["value"] == pytest.approx(
            compute_normal_sensitivity(*slopes), rel=0.2, abs=0.005
        )


def test_only_top_level_priors_are_scaled():
    two_covariance = diagnostics.FrozenTasks.of(adapt_two_covariance(sample_normal_features(2)))
    assert find_top_level_priors(two_covariance) == ["log_scales"]
    assert find_top_level_priors(create_synthetic_tasks(pm.HierarchicalPrior())) == ["centre"]
