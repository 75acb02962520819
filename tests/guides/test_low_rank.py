"""The low-rank guide against the closed-form posterior and a dense Gaussian."""

import torch
from torch.distributions import kl_divergence

import ppl_meta as pm
from tests.guides.linear_gaussian import (
    assert_training_recovers_posterior,
    create_program,
    infer_posterior,
    sample_tasks,
)


def test_low_rank_guide_learns_the_posterior():
    assert_training_recovers_posterior(pm.LowRankGuide(pm.AttentionGuide(16), 1))


def test_low_rank_kl_equals_dense_kl():
    program, support = create_program(pm.LowRankGuide(rank=1)), sample_tasks(0)
    guide, prior = infer_posterior(program, support), program.prior(support)
    dense = torch.distributions.MultivariateNormal
    expected = kl_divergence(
        dense(guide.mean, guide.covariance_matrix), dense(prior.mean, prior.variance.diag())
    )
    torch.testing.assert_close(kl_divergence(guide, prior), expected)
