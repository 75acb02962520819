"""The von Mises-Fisher distribution against SciPy."""

import numpy as np
import pytest
import torch
from scipy import special, stats

from ppl_meta.models.distributions.von_mises_fisher import VonMisesFisherDistribution, compute_log_normalizer
from tests.inference.keyed_sampling import sample_with_keys


@pytest.mark.parametrize("dimensions", [2, 3, 16, 27, 512])
def test_vmf_log_normalizer_matches_scipy(dimensions):
    kappa, order = np.array([20.0, 300, 5000, *[0.01, 1] * (dimensions < 100)]), dimensions / 2 - 1
    expected = (
        np.log(special.ive(order, kappa)) + kappa - order * np.log(kappa) + dimensions / 2 * np.log(2 * np.pi)
    )
    np.testing.assert_allclose(compute_log_normalizer(dimensions, torch.tensor(kappa)), expected, atol=1e-5)


def test_vmf_samples_match_scipy():
    actual = sample_with_keys(
        VonMisesFisherDistribution(torch.eye(5)[0].double(), torch.tensor(7.0).double()), 3000
    )
    expected = stats.vonmises_fisher(np.eye(5)[0], 7).rvs(3000, random_state=0)
    assert min(stats.ks_2samp(actual[:, axis], expected[:, axis]).pvalue for axis in (0, 1)) > 0.001
