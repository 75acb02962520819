"""The conjugate guide against the closed-form posterior and evidence."""

import pytest
import torch

import ppl_meta as pm
from ppl_meta import Gaussians
from tests.guides.linear_gaussian import (
    PRIOR_SCALE,
    compute_exact_posterior,
    compute_log_evidence,
    compute_log_ratios,
    create_program,
    estimate_bound,
    infer_posterior,
    sample_tasks,
)


def test_conjugate_guide_is_exact_and_its_elbo_equals_the_evidence():
    program, support = create_program(pm.ConjugateGuide()), sample_tasks(0)
    torch.testing.assert_close(
        Gaussians.of(infer_posterior(program, support)), compute_exact_posterior(support)
    )
    torch.testing.assert_close(
        compute_log_ratios(program, support), compute_log_evidence(support).expand(5, -1)
    )
    torch.testing.assert_close(
        estimate_bound(pm.Elbo(10_000), program, support), compute_log_evidence(support), rtol=0, atol=0.1
    )


def test_conjugate_posterior_matches_the_closed_form_under_a_shifted_prior():
    program, support = create_program(pm.ConjugateGuide(), pm.GaussianPrior(scale=0.5)), sample_tasks(1)
    program.prior.loc.data.fill_(3)
    torch.testing.assert_close(
        Gaussians.of(infer_posterior(program, support)), compute_exact_posterior(support, 3, 0.5)
    )


def test_conjugate_variance_decreases_with_shots_unlike_harmonic_variance():
    def compute_variances(guide):
        tasks = (sample_tasks(0, shots=shots, ragged=False) for shots in (1, 4, 16))
        return [
            float(infer_posterior(create_program(guide), task._replace(var=task.var**0)).variance.mean())
            for task in tasks
        ]

    assert compute_variances(pm.ConjugateGuide()) == pytest.approx(
        [1 / (PRIOR_SCALE**-2 + shots) for shots in (1, 4, 16)]
    )
    assert compute_variances(pm.HarmonicGuide()) == pytest.approx([1, 1, 1])
