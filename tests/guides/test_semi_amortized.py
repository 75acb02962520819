"""The semi-amortized guide against the closed-form posterior."""

import torch

import ppl_meta as pm
from ppl_meta import Gaussians
from ppl_meta.inference.params import LocalParamMessenger
from tests.guides.linear_gaussian import (
    LATENT_SIZE,
    compute_exact_posterior,
    compute_log_evidence,
    create_keys,
    create_program,
    estimate_bound,
    infer_posterior,
    sample_tasks,
)


def test_semi_amortized_guide_converges_to_the_exact_posterior():
    program, support = create_program(pm.SemiAmortizedGuide()), sample_tasks(2)

    def compute_loss(offsets, index):
        with LocalParamMessenger({}, offsets):
            return pm.Elbo(1000)(program, support, create_keys(support, index), 1.0), None

    initial = {
        name: torch.zeros(2, 3, LATENT_SIZE).double() for name in ("prototypes_loc", "prototypes_scale")
    }
    *_, final_state = pm.InnerLoop(steps=80, rate=0.5).iterate(compute_loss, initial, {}, False)
    with LocalParamMessenger({}, final_state.weights), torch.no_grad():
        fitted, elbo = (
            Gaussians.of(infer_posterior(program, support)),
            estimate_bound(pm.Elbo(10_000), program, support),
        )
    torch.testing.assert_close(fitted, compute_exact_posterior(support), rtol=0, atol=0.04)
    torch.testing.assert_close(elbo, compute_log_evidence(support), rtol=0, atol=0.1)
