"""The pretraining presets."""

import pytest

import ppl_meta as pm
from ppl_meta.data.augmentation import PadCropFlipJitter
from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from ppl_meta.training.preparation import prepare_dataset
from ppl_meta.training.specs import merge_settings
from tests.helpers import create_toy_dataset


@pytest.mark.parametrize(
    ("dataset", "side", "size", "padding"), [("mini-imagenet", 84, 80, 8), ("fc100", 32, 32, 4)]
)
def test_sib_pretraining_uses_padded_crops(dataset, side, size, padding):
    changes = {"encoder": "wrn-28-10", "classes": 6}
    learner, training = create_learner_from_settings(
        merge_settings(get_method_settings("pretrain", dataset, changes), changes)
    )
    augmentation = prepare_dataset(
        learner, create_toy_dataset(), pm.Training.checked(training)
    ).train.augmentation
    assert augmentation == PadCropFlipJitter(jitter=0, mirror=False, side=side, padding=padding)


@pytest.mark.parametrize("shots", [1, 5])
@pytest.mark.parametrize(
    ("method", "batch", "epochs"), [("baseline-plus-plus", 16, 400), ("pretrain", 128, 100)]
)
def test_classifier_batch_size_is_independent_of_shots(method, batch, epochs, shots):
    changes = {"shots": shots, "classes": 64}
    training = pm.Training.checked(
        create_learner_from_settings(
            merge_settings(get_method_settings(method, "mini-imagenet", changes), changes)
        )[1]
    )
    ways, support, queries = training.episode_shape
    assert training.tasks * ways * (support + queries) == batch
    assert training.iterations * batch == epochs * 64 * 600 and training.validation_shape.shots == shots
