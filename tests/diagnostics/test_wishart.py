import math

import numpy as np
import pytest
import torch
from scipy import stats

from ppl_meta.diagnostics.wishart import sample_niw_embeddings
from ppl_meta.models.distributions.normal_inverse_wishart import NormalInverseWishart


@pytest.mark.parametrize("full", [True, False])
def test_niw_embeddings_match_scipy_inverse_wishart(full):
    scatter = torch.tensor([[4.0, 1.5], [1.5, 1.0]]) if full else torch.tensor([4.0, 1.0])
    classes = NormalInverseWishart(torch.ones(2), torch.tensor([0.5]), torch.tensor([5.0]), scatter, full)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        images = sample_niw_embeddings(classes, torch.Size([20_000, 3, 2])).numpy()
    rng = np.random.default_rng(0)
    if full:
        factors = np.linalg.cholesky(stats.invwishart(5 + 1, scatter).rvs(20_000, rng))
    else:
        factors = np.eye(2) * np.sqrt(scatter.numpy() / rng.chisquare(5, (20_000, 1, 2)))
    noise = rng.normal(size=(20_000, 4, 2)) @ factors.swapaxes(1, 2)
    expected = 1 + noise[:, :3] + noise[:, 3:] / math.sqrt(0.5)
    for statistic in (lambda x: x[:, 0] @ [1, -2], lambda x: x.var(1).prod(-1), lambda x: x.var(1)[:, 0]):
        assert stats.ks_2samp(statistic(images), statistic(expected)).statistic < 0.02
