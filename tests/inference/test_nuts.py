import numpy as np
import pytest
import torch
from scipy import special

from ppl_meta.inference.nuts import run_nuts

INITIAL_POINTS = torch.linspace(-2, 2, 24, dtype=torch.float64).view(8, 3)


def test_nuts_matches_the_moments_of_a_correlated_and_skewed_density():
    """Two coordinates are normal with correlation 0.9, and the third is the log of a Gamma(2, 1)."""

    def compute_log_density(points):
        x, y, log_gamma = points.T
        return -(x.square() + (y - 0.9 * x).square() / 0.19) / 2 + 2 * log_gamma - log_gamma.exp()

    points, statistics = run_nuts(compute_log_density, INITIAL_POINTS, 40, 300, seed=0)
    samples = points.flatten(0, 1).numpy()
    np.testing.assert_allclose(samples.mean(0), [0, 0, special.digamma(2)], atol=0.1)
    expected_covariance = [[1, 0.9, 0], [0.9, 1, 0], [0, 0, special.polygamma(1, 2)]]
    np.testing.assert_allclose(np.cov(samples.T), expected_covariance, atol=0.12)
    torch.testing.assert_close(statistics["lp"].flatten(), compute_log_density(points.flatten(0, 1)))
    kinetic_energy = statistics["energy"] + statistics["lp"]
    assert float(kinetic_energy.mean()) == pytest.approx(3 / 2, abs=0.1)
    assert float(statistics["acceptance_rate"].mean()) == pytest.approx(0.8, abs=0.1)
    assert (statistics["n_steps"] < 2 ** statistics["tree_depth"]).all() and not statistics["diverging"].any()


def test_nuts_records_a_non_finite_density_as_a_divergence():
    def compute_log_density(points):
        return (-points.square().sum(1) / 2).where(points[:, 0] < 2.1, torch.nan)

    points, statistics = run_nuts(compute_log_density, INITIAL_POINTS, 10, 40, seed=0)
    assert statistics["diverging"].any() and points[..., 0].max() < 2.1
