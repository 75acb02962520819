"""Training on a split that does not fit on the device."""

from dataclasses import replace

import pytest

from ppl_meta import InnerLoop, meta_train
from ppl_meta.data.augmentation import CropFlipJitter
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    assert_identical,
    clone_state,
    create_tiny_learner,
    create_toy_dataset,
)


@pytest.mark.parametrize("execution", ["eager", "traced"])
def test_prefetched_training_matches_on_device_training(monkeypatch, execution):
    def train_weights():
        data = create_toy_dataset()
        data = replace(data, train=replace(data.train, augmentation=CropFlipJitter()))
        learner = create_tiny_learner(inner=InnerLoop(0))
        return clone_state(
            meta_train(learner, data, iterations=4, execution=execution, **TINY_TRAINING_SETTINGS).learner
        )

    resident = train_weights()
    monkeypatch.setattr("ppl_meta.data.sampler._fits_on_device", lambda *_: False)
    assert_identical(train_weights(), resident)
