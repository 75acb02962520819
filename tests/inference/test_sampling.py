"""Counter-based sampling of Pyro's distributions against SciPy."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from ppl_meta.inference.sampling import StratifiedMessenger
from tests.inference.keyed_sampling import sample_with_keys


@pytest.mark.parametrize(
    ("distribution", "reference"),
    [
        (dist.Gamma(0.2, 1.0), stats.gamma(0.2)),
        (dist.Gamma(30.0, 2.0), stats.gamma(30, scale=0.5)),
        (dist.StudentT(3.0), stats.t(3)),
        (dist.Beta(0.7, 2.5), stats.beta(0.7, 2.5)),
        (dist.Dirichlet(torch.tensor([2.0, 1.0, 4.0])), stats.beta(2, 5)),
        (dist.Laplace(1.0, 2.0), stats.laplace(1, 2)),
        (dist.HalfCauchy(2.0), stats.halfcauchy(0, 2)),
        (dist.Exponential(4.0), stats.expon(scale=0.25)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_keyed_samples_match_scipy_and_are_independent_of_the_global_generator(distribution, reference):
    draws = sample_with_keys(distribution)
    assert stats.kstest(draws.reshape(len(draws), -1)[:, 0], reference.cdf).pvalue > 0.001
    np.testing.assert_array_equal(sample_with_keys(distribution), draws)


@pytest.mark.parametrize("draw_count", [2, 6, 8, 64])
def test_stratified_noise_has_exact_moments_and_is_orthogonal_at_8_draws(draw_count):
    with StratifiedMessenger(torch.arange(2)), pyro.plate_stack("batch", (draw_count, 2, 3)):
        first, second = (pyro.sample(name, dist.Normal(torch.zeros(50), 1.0).to_event(1)) for name in "ab")
    torch.testing.assert_close(first.mean(0), torch.zeros(2, 3, 50))
    torch.testing.assert_close(first.square().mean(0), torch.ones(2, 3, 50))
    assert abs(first[0].mean()) < 0.2
    assert ((first * second).mean(0).abs().max() < 1e-6) == (draw_count == 8)
