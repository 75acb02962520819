"""Duplicate images are dropped from validation and test."""

import shutil

import numpy as np
import pytest
from PIL import Image

import ppl_meta as pm
from tests.data.image_files import train_protonet
from tests.helpers import assert_identical, create_tiny_learner


def test_duplicates_are_logged_and_dropped_from_validation_and_test(image_directory, tmp_path, caplog):
    expected = pm.load_dataset(path=image_directory)
    train_classes, val_classes, test_classes = (
        [image_directory / name for name in split.classes]
        for split in (expected.train, expected.val, expected.test)
    )
    Image.open(train_classes[0] / "0.png").save(test_classes[0] / "from training.bmp")
    shutil.copy(test_classes[1] / "0.png", test_classes[1] / "twice.png")
    shutil.copy(train_classes[1] / "0.png", train_classes[2] / "two labels.png")
    shutil.copy(val_classes[0] / "3.png", test_classes[2] / "from validation.png")
    dataset = pm.load_dataset(path=image_directory)
    assert_identical(dataset.test.pixels.images, expected.test.pixels.images)
    assert_identical(dataset.val.pixels.images, expected.val.pixels.images[[0, 1, 2, *range(4, 20)]])
    assert dataset.val.counts == (3, 4, 4, 4, 4) and sum(dataset.train.counts) == 25
    assert all(
        name in caplog.text for name in ("training.bmp", "twice", "two labels", "validation.png", "3.png")
    )

    assert dataset.val.fitted(pm.EpisodeShape(4, 1, 3))[0].classes == expected.val.classes[1:]
    assert dataset.val.fitted(pm.EpisodeShape(5, 1, 3))[1] == (5, 1, 2)
    assert train_protonet(image_directory, tmp_path / "run").best_validation["iteration"] == 1


def test_error_for_empty_split_mentions_dropped_duplicates():
    images = np.random.default_rng(0).integers(256, size=(16, 16, 16), dtype=np.uint8)
    splits = np.repeat(["train", "val", "test"], 8)
    dataset = pm.dataset_from_arrays(np.concatenate([images, images[:8]]), np.arange(24) // 4, splits)
    with pytest.raises(pm.InputError, match="has 0 after dropping identical images"):
        pm.evaluate(create_tiny_learner(), dataset.test, ways=2)
