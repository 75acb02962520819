"""Empirical-Bayes training of the Gaussian prior."""

import pytest
import torch

import ppl_meta as pm
from tests.guides.linear_gaussian import (
    LATENT_SIZE,
    PRIOR_SCALE,
    create_keys,
    create_program,
    sample_tasks,
)


def test_support_elbo_recovers_the_prior_scale():
    program = create_program(pm.ConjugateGuide(), pm.GaussianPrior(scale=0.3))
    optimizer, outer = torch.optim.Adam(program.parameters(), 0.05), pm.OuterObjective(support_elbo=100)
    for step in range(120):
        support = sample_tasks(step, tasks=64)
        optimizer.zero_grad()
        outer.support_term(program, support, create_keys(support, step)).mean().backward()
        optimizer.step()
    assert program.prior.log_scale.exp().tolist() == pytest.approx([PRIOR_SCALE] * LATENT_SIZE, rel=0.1)
