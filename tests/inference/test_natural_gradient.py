"""The default steps reach at least the ELBO of the 24 steps of version 1."""

import pytest
import torch

import ppl_meta as pm
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from ppl_meta.inference.traces import estimate_elbo_terms
from tests.helpers import build_vector_learner
from tests.inference.helpers import NOISE_VARIANCE, create_task


@pytest.mark.parametrize("parts", [{"prior": pm.HorseshoePrior()}, {"likelihood": pm.NormalGamma()}])
def test_default_fit_reaches_elbo_of_longer_version_1_fit(parts):
    images, labels, _ = create_task(48)
    learner = build_vector_learner(48, NOISE_VARIANCE, guide=pm.AutomaticGuide(), **parts)
    posterior = learner.adapt(torch.stack([images, 4 * images]), [labels, labels])

    def estimate_elbo():
        tasks = FrozenTasks.of(posterior)
        terms = tasks.guided(
            lambda: estimate_elbo_terms(tasks.program, tasks.support, tasks.keys, 500, False)
        )
        return (terms.log_likelihood - terms.divergence).mean(0)

    actual = estimate_elbo()
    learner.set_inference_version(1)
    learner.head.program.automatic.test_steps, learner.head.program.automatic.rate = 24, 0.5
    assert (actual - estimate_elbo()).min() > -0.1
