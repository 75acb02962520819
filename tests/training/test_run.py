import pytest
from torch import nn

from ppl_meta import (
    InputError,
    load_run,
    meta_train,
)
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    assert_identical,
    clone_state,
    create_tiny_learner,
    create_toy_dataset,
)

DATASET = create_toy_dataset()


def test_load_run_requires_learner_for_in_memory_module(tmp_path):
    def create_learner():
        return create_tiny_learner(nn.Sequential(nn.Flatten(), nn.LazyLinear(5)))

    run = meta_train(create_learner(), DATASET, tmp_path, iterations=2, **TINY_TRAINING_SETTINGS)
    with pytest.raises(InputError, match="learner=learner"):
        load_run(tmp_path)
    assert_identical(
        clone_state(load_run(tmp_path, learner=create_learner(), device="cpu").learner),
        clone_state(run.learner),
    )
