"""Custom image data sets, from files and from memory."""

import json

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import ppl_meta as pm
from ppl_meta.data.custom import load_dataset_from_files
from ppl_meta.evaluation.features import create_episode_sampler
from ppl_meta.training.preparation import prepare_dataset
from tests.data.image_files import SMOOTH_IMAGE, train_protonet
from tests.helpers import assert_identical, create_tiny_learner, disable_optimizer, write_class_directories


def test_arrays_and_torch_datasets_match_files(image_directory):
    files = pm.load_dataset(path=image_directory)
    source = ImageFolder(image_directory)
    arrays = np.stack([np.asarray(image) for image, _ in source])
    labels = [source.classes[label] for label in source.targets]
    for other in (
        pm.dataset_from_arrays(arrays, labels),
        pm.dataset_from_arrays(torch.from_numpy(arrays).permute(0, 3, 1, 2) / 255, labels),
        pm.dataset_from_torch(source),
        pm.dataset_from_torch(ImageFolder(image_directory, v2.PILToTensor())),
    ):
        assert other.test.classes == files.test.classes
        assert_identical(other.test.pixels.images, files.test.pixels.images)
    with pytest.raises(pm.InputError, match="Leave any normalisation"):
        pm.dataset_from_arrays(arrays / 100 - 1, labels)
    with pytest.raises(pm.InputError, match="height 1 and width 384 is not an image"):
        pm.dataset_from_arrays(torch.rand(len(labels), 1, 1, 384), labels)
    with pytest.raises(pm.InputError, match="label is missing"):
        pm.dataset_from_arrays(arrays, [*labels[1:], np.nan])


def test_format_1_run_resumes_on_custom_dataset(image_directory, tmp_path):
    """Format 1 had no `mirror`, accepted near-duplicate class names, and ignored files with no suffix."""
    config = train_protonet(image_directory, tmp_path / "run").config
    classes, path = config.data.classes, tmp_path / "run" / "config.json"
    near_duplicate_name = classes["train"][-1].upper() + " "
    (image_directory / classes["train"][0]).rename(image_directory / near_duplicate_name)
    classes["train"][0] = near_duplicate_name
    record = config.model_dump(mode="json")
    record["data"]["fingerprint"] = load_dataset_from_files(image_directory, earlier=classes).fingerprint
    del record["training"]["mirror"]
    path.write_text(json.dumps(record))
    SMOOTH_IMAGE.save(image_directory / near_duplicate_name / "download", "jpeg")
    resumed = train_protonet(image_directory, tmp_path / "run", resume=True, settings={"iterations": 2})
    assert resumed.dataset.train.augmentation.mirror and sum(resumed.dataset.train.counts) == 25
    SMOOTH_IMAGE.save(image_directory / near_duplicate_name / "another", "png")
    with pytest.raises(pm.InputError, match="not those that it was trained on"):
        train_protonet(image_directory, tmp_path / "run", resume=True, settings={"iterations": 3})


@pytest.mark.parametrize("distort", [False, True])
@pytest.mark.parametrize("mirror", [None, True])
def test_custom_images_are_flipped_only_if_mirror_is_set(mirror, distort):
    ramps = torch.linspace(0.2, 0.6, 16).expand(24, 1, 16, 16) + torch.arange(24).view(-1, 1, 1, 1) / 200
    learner, dataset = create_tiny_learner(), pm.dataset_from_arrays(ramps, np.arange(24) // 4)
    source = prepare_dataset(learner, dataset, pm.Training(mirror=mirror, distort=distort)).train
    images = (
        create_episode_sampler(learner, source, pm.EpisodeShape(2, 1, 3), augment=True)
        .sample_episode(torch.arange(40))
        .query
    )
    mirrored = (images[..., 0, 8, 0] > images[..., 0, 8, -1]).float().mean()
    assert mirrored == pytest.approx(0.5, abs=0.1) if mirror else mirrored == 0


def test_default_method_learns_on_custom_dataset(tmp_path):
    image_directory = write_class_directories(
        tmp_path / "photos", [f"class-{index}" for index in range(15)], size=32
    )
    settings = {"iterations": 10, "tasks": 1, "warm_up": 0, "validation_episodes": 4, "encoder": {"width": 8}}
    run = pm.train_method(None, None, tmp_path / "run", settings, data=image_directory, device="cpu")
    assert run.learner.side_head.scale != 10 and run.config.learner["classes"] == 5
    with disable_optimizer():
        untrained = pm.train_method(None, None, None, settings, data=image_directory, device="cpu")
    assert run.history[-1]["loss"] < 0.9 * untrained.history[-1]["loss"]  # any network scores 100% on these
    assert pm.evaluate(pm.load_run(tmp_path / "run").learner, run.dataset.test, 10).accuracy > 0.8
