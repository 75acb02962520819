"""The presets of `bayes-prototypes` and `joint-prototypes`."""

import pytest

import ppl_meta as pm
from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from ppl_meta.training.specs import merge_settings


@pytest.mark.parametrize(
    ("method", "expected_embedding"),
    [("bayes-prototypes", pm.GaussianEmbedding), ("joint-prototypes", pm.DirectionEmbedding)],
)
def test_two_covariance_prior_keeps_the_image_embedding(method, expected_embedding):
    overrides = {"prior": "two-covariance"}
    settings = merge_settings(get_method_settings(method, "glyphs", overrides), overrides)
    learner = create_learner_from_settings(settings)[0].build((1, 28, 28))
    assert type(learner.head.embedding) is expected_embedding
    assert isinstance(learner.head.program.prior, pm.TwoCovariancePrior)
