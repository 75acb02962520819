import pytest
import torch

from ppl_meta import (
    Conv4,
    InputError,
    load_run,
    meta_train,
)
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    clone_state,
    create_tiny_learner,
    create_toy_dataset,
)

DATASET = create_toy_dataset()


def test_init_loads_encoder_of_another_run(run_directory):
    run = meta_train(
        create_tiny_learner(),
        DATASET,
        init=run_directory,
        iterations=1,
        learning_rate=1e-12,
        seed=5,
        **TINY_TRAINING_SETTINGS,
    )
    torch.testing.assert_close(
        *(
            clone_state(source.learner.backbone.encoder)
            for source in (run, load_run(run_directory, device="cpu"))
        )
    )
    with pytest.raises(InputError, match="Shape mismatch"):
        meta_train(
            create_tiny_learner(Conv4(5)), DATASET, init=run_directory, iterations=1, **TINY_TRAINING_SETTINGS
        )
