"""The augmentations that the presets select."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import ppl_meta as pm
from ppl_meta.data import Dataset, Split
from ppl_meta.data.augmentation import (
    CropFlipJitter,
    PadCropFlipJitter,
    ShiftFlipJitter,
    compute_crop_oversampling,
)
from ppl_meta.data.framing import Framing
from ppl_meta.data.images.decode import ImageSource
from ppl_meta.data.store import compute_stored_size
from tests.helpers import create_generator


def create_benchmark(image_size):
    """Return a data set whose source images have `image_size` pixels and are framed at 20."""
    rng, crop = np.random.default_rng(0), CropFlipJitter()

    def create_split(name):
        pixels = rng.integers(256, size=(2, 2, image_size, image_size, 3), dtype=np.uint8)
        classes = {
            f"{name}{label}": [ImageSource("", None, Image.fromarray(array).copy) for array in images]
            for label, images in enumerate(pixels)
        }
        return Split.of_pictures(name, classes, Framing(3, 20, 23), crop if name == "train" else None, None)

    return Dataset("toy", *map(create_split, ("train", "val", "test")))


def train_and_get_data_record(dataset, out=None, iterations=1, **settings):
    small_run = {"ways": 2, "queries": 1, "tasks": 1, "validation_episodes": 2, "progress": False}
    learner = pm.ProtoNet(pm.Conv4(2))
    return pm.meta_train(learner, dataset, out, iterations=iterations, **small_run, **settings).config.data


@pytest.mark.parametrize("size", [6, 4])
def test_shift_samples_every_nearby_window_and_its_mirror_image(size):
    image, count = torch.rand(1, 3, 6, 6, generator=create_generator(0)), 800
    shift = ShiftFlipJitter(jitter=0, side=6, shift=2)
    actual = shift(image.expand(count, -1, -1, -1), torch.arange(count), torch.ones(count), size)
    padded, offsets = F.pad(image, (2,) * 4, mode="reflect")[0], range((6 - size) // 2, (6 - size) // 2 + 5)
    windows = torch.stack([padded[:, y : y + size, x : x + size] for y in offsets for x in offsets])
    matches = (actual[:, None] - torch.cat([windows, windows.flip(-1)])).abs().amax((2, 3, 4)) < 1e-5
    assert matches.any(0).all() and matches.any(1).all()


def test_wide_crop_of_large_image_does_not_alias():
    stripes = (torch.arange(224) % 2).float().expand(1, 3, 224, 224)
    cropped = CropFlipJitter(smallest_area=1, jitter=0)(stripes, torch.arange(1), torch.ones(1), 84)
    assert cropped.std() < 0.6 * F.interpolate(stripes, 84, mode="bilinear").std()


def test_stored_size_suffices_for_most_crops():
    crop, framing = CropFlipJitter(), Framing(3, 84, 96)
    _, _, width, height = crop.sample_crop_boxes(torch.arange(5000), torch.full((5000,), 4 / 3))
    side = compute_stored_size(38_400, framing, compute_crop_oversampling(crop))
    assert ((width * height).sqrt() * side >= 84).float().mean() > 0.85
    # At full oversampling, tieredImageNet would take 67 GB.
    assert compute_stored_size(448_695, framing, compute_crop_oversampling(crop)) == 126
    assert (
        compute_stored_size(100, framing, compute_crop_oversampling(CropFlipJitter(smallest_area=0.5))) == 126
    )
    assert compute_stored_size(100, framing, compute_crop_oversampling(None)) == 96


@pytest.mark.parametrize(
    ("side", "settings", "name", "resize"),
    [
        (20, {}, "ShiftFlipJitter", 20),
        (64, {}, "CropFlipJitter", 23),
        (20, {"smallest_crop": 0.08}, "CropFlipJitter", 23),
        (20, {"image_resize": 22}, "ShiftFlipJitter", 22),
        (64, {"shift": 1}, "ShiftFlipJitter", 20),
    ],
)
def test_source_resolution_selects_the_default_augmentation(side, settings, name, resize):
    record = train_and_get_data_record(create_benchmark(side), **settings)
    assert (record.augmentation["name"], record.framing.resize) == (name, resize)


def test_conflicting_crop_settings_raise():
    with pytest.raises(pm.InputError, match="shift and smallest_crop"):
        train_and_get_data_record(create_benchmark(20), shift=1, smallest_crop=0.5)


def test_resume_keeps_the_original_augmentation(tmp_path):
    dataset = create_benchmark(20)
    first = train_and_get_data_record(dataset, tmp_path / "new")
    assert train_and_get_data_record(dataset, tmp_path / "new", 2, resume=True) == first

    train_and_get_data_record(
        replace(dataset, train=replace(dataset.train, source_side=lambda: None)), tmp_path / "old"
    )
    config = json.loads((tmp_path / "old/config.json").read_text())
    del config["data"]["augmentation"], config["training"]["shift"]  # as format 1 has it
    (tmp_path / "old/config.json").write_text(json.dumps(config))
    for iterations in (2, 3):
        resumed = train_and_get_data_record(dataset, tmp_path / "old", iterations, resume=True)
        assert (resumed.augmentation["name"], resumed.framing.resize) == ("CropFlipJitter", 23)


@pytest.mark.parametrize(("name", "expected"), [("cub", 0.35), ("stanford-dogs", 0.08)])
def test_default_smallest_crop_depends_on_the_dataset(name, expected):
    record = train_and_get_data_record(replace(create_benchmark(64), name=name))
    assert record.augmentation["smallest_area"] == expected


def test_resume_keeps_the_recorded_smallest_crop(tmp_path):
    dataset = replace(create_benchmark(64), name="cub")
    with mock.patch.dict("ppl_meta.training.preparation._DEFAULT_SMALLEST_CROPS", clear=True):
        train_and_get_data_record(dataset, tmp_path)
    assert train_and_get_data_record(dataset, tmp_path, 2, resume=True).augmentation["smallest_area"] == 0.08


def test_padded_crop_samples_every_window_and_its_mirror_image():
    image, count = torch.rand(3, 6, 6, generator=create_generator(0)), 600
    windows = F.pad(image, [2] * 4).unfold(1, 5, 1).unfold(2, 5, 1).permute(1, 2, 0, 3, 4).flatten(0, 1)
    crop = PadCropFlipJitter(jitter=0, side=6, padding=2)
    crops = crop(image.expand(count, -1, -1, -1), torch.arange(count), torch.ones(count), 5)
    distances, nearest = (
        (crops[:, None] - torch.cat([windows, windows.flip(-1)])).flatten(2).abs().amax(-1).min(1)
    )
    assert distances.max() < 1e-5 and len(nearest.unique()) == 2 * len(windows) == 72
