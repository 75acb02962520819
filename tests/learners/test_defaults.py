"""The default parts that complete a partly specified model."""

from dataclasses import replace

import pytest
import torch

import ppl_meta as pm
from tests.helpers import TOY_IMAGE_SHAPE, create_toy_split
from tests.learners.helpers import NAMES, create_small_learner


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind in ("prior", "guide", "likelihood") for name in NAMES[kind + "s"]],
)
def test_single_part_override_changes_the_model(kind, name):
    inner = {"damping": 1}  # otherwise the automatic damping alone would differ from the published model
    learner = create_small_learner(**{kind: name}, inner=inner).build(TOY_IMAGE_SHAPE)
    learner.check_trainable(pm.EpisodeShape(shots=1))
    actual, published = (
        pm.evaluate(source, replace(create_toy_split(), side=torch.eye(6, 8)), 2, ways=3, shots=2).log_probs
        for source in (learner, create_small_learner(inner=inner))
    )
    assert torch.equal(actual, published) == (name in ("support", "harmonic", "plug-in"))


@pytest.mark.parametrize(
    ("encoder", "expected_embedding"),
    [(None, pm.WhitenedEmbedding), (pm.Mlp(), pm.WhitenedEmbedding), (pm.Conv4(), pm.GaussianEmbedding)],
)
def test_two_covariance_model_does_not_whiten_a_random_encoder(encoder, expected_embedding):
    learner = pm.PrototypeLearner(encoder, prior=pm.TwoCovariancePrior())
    assert type(learner.head.embedding) is expected_embedding
