"""Sparsity under the horseshoe prior."""

import numpy as np

import ppl_meta as pm
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from tests.helpers import build_vector_learner


def test_local_scales_identify_the_nonzero_dimension_under_the_conjugate_guide():
    images = np.array([[8.0, 0.1], [7.5, -0.1], [0.1, 0.0], [-0.1, 0.1]])
    learner = build_vector_learner(
        2, 0.01, prior=pm.HorseshoePrior(), guide=pm.ConjugateGuide(), likelihood=pm.Generative()
    )
    scales = FrozenTasks.of(learner.adapt(images, [0, 0, 1, 1])).latents(500)["local_scales"].median(0).values
    assert scales[0, 0, 0] > 5 and scales.flatten()[1:].max() < 1
