"""The benchmarks' class lists and preprocessing, and their real files."""

import json
import shlex
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from ppl_meta import load_dataset, train_method
from tests.data.benchmark_files import SPLITS, encode_png, load_class_lists, write_file
from tests.helpers import assert_identical, invoke_cli


def test_split_sizes_match_published_sizes():
    sizes = {
        "mini-imagenet": [64, 16, 20],
        "tiered-imagenet": [351, 97, 160],
        "fc100": [60, 20, 20],
        "cifar-fs": [64, 16, 20],
    }
    sizes |= {"cub": [100, 50, 50], "stanford-dogs": [60, 30, 30], "stanford-dogs-dn4": [70, 20, 30]}
    for name, expected in sizes.items():
        assert [len(load_class_lists(name)[split]) for split in SPLITS] == expected
        assert len({label for split in SPLITS for label in load_class_lists(name)[split]}) == sum(expected)


def test_evaluation_matches_torchvision_and_training_images_are_oversampled(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(15, 20, 3), dtype=np.uint8)).resize(
        (200, 150)
    )
    for label in (label for split in SPLITS for label in load_class_lists("stanford-dogs")[split]):
        write_file(tmp_path / label / "0.jpg", encode_png(np.asarray(image)))
    dogs = load_dataset("stanford-dogs", tmp_path)
    expected = v2.Compose([v2.Resize((96, 96)), v2.CenterCrop(84), v2.PILToTensor()])(image) / 255
    assert_identical(dogs.test.images([0])[0], expected)
    assert dogs.train.pixels.images.shape[-1] == 200  # limited by the source's size
    assert float(dogs.train.pixels.aspect_ratios[0]) == pytest.approx(4 / 3)


def test_real_omniglot_loads_from_archives_and_directories(real_data, tmp_path):
    omniglot = load_dataset("omniglot", real_data / "omniglot")
    splits = omniglot.train, omniglot.val, omniglot.test
    assert [len(split.classes) for split in splits] == [4112, 688, 1692]
    assert {count for split in splits for count in split.counts} == {20}
    val = omniglot.val
    upright, rotated = val.images([0, 20 * val.classes.index(val.classes[0].replace("rot000", "rot090"))])
    assert_identical(rotated, upright.rot90(1, (1, 2)))
    assert len(torch.unique(upright)) > 10  # smoothed, though the files have one bit per pixel

    characters = set(load_class_lists("omniglot")["val"])
    for archive in (real_data / "omniglot").glob("*.zip"):
        with zipfile.ZipFile(archive) as zip_file:
            required_names = [  # the other splits' classes only have to be present
                name
                for name in zip_file.namelist()
                if name.endswith("_01.png") or "/".join(name.split("/")[1:3]) in characters
            ]
            zip_file.extractall(tmp_path / "omniglot-py", required_names)
    assert load_dataset("omniglot", tmp_path).val.fingerprint == val.fingerprint


def test_abpml_trains_and_evaluates_on_real_fc100(real_data, tmp_path):
    options = shlex.split(
        "--method abpml --dataset fc100 --iterations 2 --tasks 1 --queries 2 --inner-steps 1 "
        "--set validation_episodes=2 --set validation_queries=2"
    )
    assert (
        invoke_cli("train", *options, "--data", real_data / "fc100_sample.zip", "--out", tmp_path).exit_code
        == 0
    )
    assert json.loads(invoke_cli("evaluate", tmp_path, "--episodes", 4, "--json").stdout)["episodes"] == 4


def test_abpml_natural_image_preset_does_not_diverge(real_data):
    settings = {
        "iterations": 10,
        "tasks": 1,
        "queries": 1,
        "image_size": 84,
        "validation_episodes": 2,
        "schedule": "constant",
    }
    data = real_data / "fc100_sample.zip"
    (record,) = train_method("abpml", "fc100", None, settings, data=data, calibrate=False).history
    assert record["skipped"] == 0 and record["val_nll"] < 3
