"""A learner stored without an `inference_version` keeps the predictions of the release that stored it."""

import pytest
import torch

import ppl_meta as pm
from ppl_meta.component.user_code import UserCode
from ppl_meta.training.serialization.loading import restore_learner
from ppl_meta.training.specs import serialize_setting

IMAGES = 3 * torch.arange(32.0).view(8, 4).sin()
# The log-probabilities are those of commit 6c659d7. Only the second learner's settings describe its guide.
CASES = {
    "horseshoe": (
        {"prior": pm.HorseshoePrior(), "guide": pm.ConjugateGuide(), "likelihood": pm.Generative()},
        {},
        [[-1.11961, -0.90367, -1.31484], [-1.05389, -1.11713, -1.12638]],
    ),
    "normal-gamma": (
        {"likelihood": pm.NormalGamma()},
        {"steps": 4, "test_steps": 24, "rate": 0.5},
        [[-1.24835, -0.60157, -1.80137], [-1.03258, -1.23184, -1.04368]],
    ),
}


@pytest.mark.parametrize("is_learner_given", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_stored_learner_keeps_version_1_inference(case, is_learner_given):
    parts, stored_guide_settings, expected = CASES[case]
    learner = pm.PrototypeLearner(
        embedding=pm.IdentityEmbedding(4.0, learn=False), inner=pm.InnerLoop(0), **parts
    )
    learner.take_features()
    spec = serialize_setting(learner, UserCode())
    spec["guide"] |= stored_guide_settings
    assert spec.pop("inference_version") == 2
    restored = restore_learner(learner if is_learner_given else None, spec, {}, UserCode())
    assert serialize_setting(restored, UserCode()) == spec  # so a run can be resumed and stored again
    actual = restored.adapt(IMAGES[:6], [0, 0, 0, 1, 1, 2]).raw().log_predict(IMAGES[6:])
    torch.testing.assert_close(actual, torch.tensor(expected), rtol=0, atol=1e-4)
