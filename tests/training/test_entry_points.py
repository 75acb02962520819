"""`train_method`."""

import ppl_meta as pm
from tests.helpers import create_toy_dataset


def test_keyword_arguments_override_the_preset_and_the_settings():
    settings = {"iterations": 5, "ways": 2, "queries": 1, "validation_episodes": 2, "encoder": {"width": 4}}
    run = pm.train_method("protonet", create_toy_dataset(), settings=settings, iterations=1, progress=False)
    assert int(run.learner.updates) == 1
