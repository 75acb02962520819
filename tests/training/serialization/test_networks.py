"""Stored runs and posteriors keep their pretrained encoder when the model hub changes."""

import json
import shutil

import pytest
import safetensors
import safetensors.torch
import torch

import ppl_meta as pm
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    assert_identical,
    create_toy_dataset,
    write_class_directories,
)
from tests.local_hub import (
    assert_same_encoder,
    make_images,
    publish_timm,
    publish_torchvision,
    publish_transformers,
)
from tests.local_hub import hub_directory as hub_directory


@pytest.mark.parametrize("publish", [publish_transformers, publish_timm, publish_torchvision])
def test_posterior_ignores_changed_or_removed_hub_model(publish, hub_directory, tmp_path):
    model = publish(hub_directory, 0)
    learner = pm.ProtoNet(pm.Pretrained(model))
    images = make_images(learner)
    posterior = learner.adapt(images[:2], [0, 1])
    pm.save_posterior(posterior, tmp_path / "posterior")
    publish(hub_directory, 1)
    rebuilt = pm.load_posterior(
        tmp_path / "posterior", device="cpu", learner=pm.ProtoNet(pm.Pretrained(model))
    )
    assert_same_encoder(rebuilt.learner, learner)
    shutil.rmtree(hub_directory)
    loaded = pm.load_posterior(tmp_path / "posterior", device="cpu")
    assert_same_encoder(loaded.learner, learner)
    assert_identical(loaded.predict(images), posterior.predict(images))


def test_run_resume_and_init_ignore_changed_hub_model(hub_directory, tmp_path):
    model, data = (
        publish_timm(hub_directory, 0),
        write_class_directories(tmp_path / "data", list("abcdefghi")),
    )
    settings = {"encoder": model, "iterations": 1, "ways": 3, "queries": 2, "validation_episodes": 2}
    options = {"data": data, "device": "cpu", "progress": False}
    run = pm.train_method("abpml", None, tmp_path / "run", settings, **options)
    publish_timm(hub_directory, 1)
    child = pm.train_method("abpml", None, None, settings, init=run.path, **options)
    assert_same_encoder(child.learner, run.learner)
    shutil.rmtree(hub_directory)
    assert_same_encoder(pm.load_run(run.path, device="cpu").learner, run.learner)
    for changes in ({"iterations": 2}, settings | {"iterations": 3}):
        resumed = pm.train_method(None, None, run.path, changes, resume=True, **options)
        assert_same_encoder(resumed.learner, run.learner)


def test_resume_without_checkpoint_loads_published_weights(hub_directory, tmp_path):
    learner = pm.PrototypeLearner(pm.Pretrained(publish_timm(hub_directory, 0)))
    dataset = pm.load_dataset(path=write_class_directories(tmp_path / "data", list("abcdefghi")))
    pm.meta_train(learner, dataset, tmp_path / "run", iterations=1, **TINY_TRAINING_SETTINGS)
    for path in (tmp_path / "run").glob("*.safetensors"):
        path.unlink()
    resumed = pm.train_method(None, None, tmp_path / "run", resume=True, device="cpu", progress=False)
    assert_same_encoder(resumed.learner, learner)


def test_feature_cache_distinguishes_architectures_with_equal_weights(hub_directory):
    model, split = publish_timm(hub_directory, 0), create_toy_dataset().test
    first = pm.evaluate(pm.ProtoNet(pm.Pretrained(model)), split, 2)
    config = hub_directory / "config.json"
    config.write_text(config.read_text().replace("silu", "relu"))
    assert not torch.equal(
        pm.evaluate(pm.ProtoNet(pm.Pretrained(model)), split, 2).log_probs, first.log_probs
    )


def test_format_2_posterior_opens_with_its_stored_weights(hub_directory, tmp_path):
    learner, path = pm.ProtoNet(pm.Pretrained(publish_timm(hub_directory, 0))), tmp_path / "posterior"
    pm.save_posterior(learner.adapt(make_images(learner)[:2], [0, 1]), path)
    with safetensors.safe_open(path, "pt") as file:
        ((key, text),) = file.metadata().items()
    header = json.loads(text) | {"format": 2}
    del header["pretrained"], header["feature_names"]
    safetensors.torch.save_file(
        safetensors.torch.load_file(path), tmp_path / "old", {key: json.dumps(header)}
    )
    publish_timm(hub_directory, 0)  # new random weights
    assert_same_encoder(pm.load_posterior(tmp_path / "old", device="cpu").learner, learner)
