"""The matrix Student-t distribution against SciPy."""

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

import ppl_meta as pm
from ppl_meta.inference.sampling import CounterRngMessenger
from ppl_meta.models.distributions.matrix_student_t import InverseWishart, MatrixStudentT
from ppl_meta.utils.random import derive_keys, fork_seeded_rng
from tests.helpers import CPU
from tests.models.two_covariance_reference import (
    as_double,
)


def get_row_distribution(df, rows, count):
    """Return SciPy's distribution of one more draw from N(0, Ω), after `count` with the scatter of `rows`."""
    row_df = df + count + 2
    return stats.multivariate_t(shape=(df * np.eye(rows.shape[1]) + rows.T @ rows) / row_df, df=row_df)


@given(
    feature_count=st.integers(1, 7),
    conditioning_count=st.integers(0, 9),
    mask=st.lists(st.booleans(), min_size=1, max_size=9),
    df=st.floats(0.1, 300),
)
def test_log_prob_matches_sequential_multivariate_t(feature_count, conditioning_count, mask, df):
    rng = np.random.default_rng(0)
    rows, count = rng.normal(size=(conditioning_count, feature_count)), conditioning_count // 2
    loc, value, log_scale = rng.normal(size=(3, len(mask), feature_count))
    moments = pm.Gaussians(as_double(loc), as_double(np.exp(2 * log_scale)))
    distribution = MatrixStudentT(
        moments, InverseWishart(as_double(df), as_double(rows), count), torch.tensor(mask)
    )
    actual = distribution.log_prob(as_double(value))
    for index in np.flatnonzero(mask):
        noise = (value[index] - loc[index]) / np.exp(log_scale[index])
        expected = get_row_distribution(df, rows, count).logpdf(noise) - log_scale[index].sum()
        assert float(actual[index]) == pytest.approx(expected, abs=1e-8)
        rows, count = np.vstack([rows, noise]), count + 1


def test_log_prob_matches_inverse_wishart_monte_carlo():
    df, value = 3.0, np.array([[0.5, -1.0], [1.5, -0.8], [-0.2, 0.4]])
    covariances = stats.invwishart(df + 3, df * np.eye(2)).rvs(40_000, random_state=0)
    squares = np.einsum("nij,ri,rj->n", np.linalg.inv(covariances), value, value)
    log_densities = -(squares + 3 * np.linalg.slogdet(2 * np.pi * covariances)[1]) / 2
    moments = pm.Gaussians(torch.zeros(3, 2).double(), torch.ones(1, 2).double())
    distribution = MatrixStudentT(moments, InverseWishart(as_double(df), torch.zeros(0, 2).double()))
    expected = np.log(np.exp(log_densities).mean())
    assert float(distribution.log_prob(as_double(value)).sum()) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("is_keyed", [False, True])
def test_rsample_follows_the_sequential_student_t(is_keyed):
    """Given the earlier rows, each row's squared Mahalanobis distance has an F distribution."""
    df, count, draw_count, rng = 1.5, 1, 20_000, np.random.default_rng(0)
    rows, loc, scale = 2 * rng.normal(size=(2, 3)), rng.normal(size=(4, 3)), rng.uniform(0.5, 2, (4, 3))
    moments = pm.Gaussians(as_double(loc), as_double(scale**2))
    distribution = MatrixStudentT(moments, InverseWishart(as_double(df), as_double(rows), count))

    def sample_with_keys(task_count, global_seed):
        keys = derive_keys(torch.arange(task_count), "task")
        with (
            fork_seeded_rng(global_seed, CPU),
            CounterRngMessenger(keys),
            pyro.plate("tasks", task_count, dim=-2),
        ):
            return pyro.sample("rows", distribution)

    if is_keyed:
        draws = sample_with_keys(draw_count, 0)
        assert_close(sample_with_keys(5, 1), draws[:5])
    else:
        with fork_seeded_rng(0, CPU):
            draws = distribution.rsample((draw_count,))
    scatter = df * np.eye(3) + rows.T @ rows
    for index, noise in enumerate(((draws.numpy() - loc) / scale).swapaxes(0, 1)):
        row_df = df + count + index + 2
        squares = (noise * np.linalg.solve(scatter, noise[..., None])[..., 0]).sum(-1)
        assert stats.kstest(squares * row_df / 3, stats.f(3, row_df).cdf).pvalue > 0.002
        scatter = scatter + noise[:, :, None] * noise[:, None]
