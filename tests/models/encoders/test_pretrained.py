"""Pretrained encoders: training, caching, and agreement with the features of their libraries."""

import json
import re
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision import models

import ppl_meta as pm
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    clone_state,
    create_toy_dataset,
    invoke_cli,
    write_class_directories,
)
from tests.models.encoders.feature_checks import (
    PHOTO,
    assert_close_in_norm,
    extract_features,
    round_trip_format_1,
    sample_images,
)


def test_frozen_encoder_encodes_each_image_once_and_matches_uncached_predictions(small_model):
    model, batches = small_model
    learner, data = pm.PrototypeLearner(pm.Pretrained(model)), create_toy_dataset(seed=40)
    pm.meta_train(learner, data, iterations=5, **TINY_TRAINING_SETTINGS)
    assert sum(batches) == 1 + 2 * 48
    cached = pm.evaluate(learner, data.val, 4)
    assert sum(batches) == 1 + 2 * 48
    direct = pm.diagnostics.collect_predictions(learner, data.val, cached.shape, 4)["clean"]
    torch.testing.assert_close(direct.log_probs, cached.log_probs, rtol=0, atol=1e-4)


def test_only_matching_layers_train_and_the_run_reloads(small_model, tmp_path):
    data = write_class_directories(tmp_path / "data", list("abcdefghi"))
    options = "--method abpml --ways 2 --queries 2 --iterations 2 --set validation_episodes=2"
    options += " --set encoder.train=4.*"
    invoke_cli(
        "train", *options.split(), "--encoder", small_model[0], "--data", data, "--out", tmp_path / "run"
    )
    trained, pretrained = (
        clone_state(pm.load_run(tmp_path / "run").learner.backbone.encoder),
        clone_state(pm.Pretrained(small_model[0])),
    )
    changed = {name for name, value in pretrained.items() if not torch.equal(value, trained[name])}
    assert "module.network.4.weight" in changed and all(".4." in name for name in changed)
    assert json.loads(invoke_cli("evaluate", tmp_path / "run", "--episodes", 2, "--json").stdout)["ways"] == 2
    with pytest.raises(pm.InputError, match="matches no weight"):
        pm.Pretrained(small_model[0], train="layer9.*")


@torch.no_grad()
def test_timm_features_and_preprocessing_match_the_library(hub, tmp_path):
    import timm

    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(
        **timm.data.resolve_model_data_config(network) | {"crop_pct": 1, "crop_mode": "squash"}
    )
    assert_close_in_norm(extract_features("timm/resnet18.a1_in1k", tmp_path), network(transform(PHOTO)[None]))


@torch.no_grad()
def test_dinov2_features_and_preprocessing_match_the_library(hub, tmp_path):
    from transformers import AutoImageProcessor, AutoModel

    name = "facebook/dinov2-small"
    expected = AutoModel.from_pretrained(name)(
        **AutoImageProcessor.from_pretrained(name)(
            PHOTO, size={"height": 224, "width": 224}, return_tensors="pt"
        )
    )
    assert_close_in_norm(extract_features(name, tmp_path), expected.pooler_output)


@pytest.mark.parametrize("mode", ["squash", "border"])
@torch.no_grad()
def test_timm_crop_mode_is_applied(mode, tmp_path, monkeypatch):
    import timm

    overlay = {"crop_mode": mode, "crop_pct": 1.0}
    network = timm.create_model("test_resnet", num_classes=0, pretrained_cfg_overlay=overlay).eval()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    image = Image.new("RGB", (800, 300), "white")  # a wide image, so that the modes differ
    image.paste(PHOTO)
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(image)[None]
    assert_close_in_norm(extract_features("timm:test_resnet", tmp_path, image), network(expected), 0.005)


@pytest.fixture
def cache_checkpoint(tmp_path, monkeypatch):
    """A function that writes a checkpoint to torchvision's download cache."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)

    def write_checkpoint(name, content):
        weights = models.get_model_weights(name).DEFAULT
        torch.save(content, tmp_path / "hub" / "checkpoints" / Path(weights.url).name)
        return weights

    return write_checkpoint


@pytest.mark.parametrize(
    ("name", "head", "options"),
    [("resnet18", "fc", {}), ("googlenet", "fc", {"init_weights": False}), ("densenet121", "classifier", {})],
)
@torch.no_grad()
def test_torchvision_features_match_get_model(name, head, options, cache_checkpoint, tmp_path):
    state = models.get_model(name, **options).state_dict()
    # DenseNet's published files have dots inside their layers' names.
    state = {
        re.sub(r"(denselayer\d+\.[a-z]+)(\d)(?!.*tracked)", r"\1.\2", key): value
        for key, value in state.items()
    }
    weights = cache_checkpoint(name, state)
    network = models.get_model(name, weights=weights).eval()
    network.set_submodule(head, torch.nn.Identity())
    pixels = weights.transforms(resize_size=224)(PHOTO.resize((224, 224), Image.Resampling.BILINEAR))
    assert_close_in_norm(extract_features(f"torchvision:{name}", tmp_path), network(pixels[None]), 0.005)


def test_torchvision_checkpoint_cannot_execute_code(cache_checkpoint, tmp_path):
    class FileCreatingPickle:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    cache_checkpoint("resnet18", FileCreatingPickle())
    with pytest.raises(pm.InputError, match="Cannot load"):
        pm.Pretrained("torchvision:resnet18")
    assert not (tmp_path / "executed").exists()


@torch.no_grad()
def test_format_1_googlenet_posterior_keeps_its_features(cache_checkpoint, tmp_path):
    network, images = models.googlenet(init_weights=False).eval(), sample_images(224)
    preprocessing = cache_checkpoint("googlenet", network.state_dict()).transforms(resize_size=224)
    stored_weights = {
        f"network.{name}": value for name, value in network.state_dict().items() if "aux" in name
    }
    stored_weights |= {
        f"standardise.{name}": torch.tensor(getattr(preprocessing, name)).view(3, 1, 1)
        for name in ("mean", "std")
    }
    stored_weights = {
        f"state.weights.backbone.encoder.module.{name}": value for name, value in stored_weights.items()
    }
    _, loaded = round_trip_format_1(
        pm.ProtoNet(pm.Pretrained("torchvision:googlenet")), images, tmp_path / "posterior", stored_weights
    )
    network.fc = torch.nn.Identity()
    assert_close_in_norm(loaded.learner.features(images[:1]), network(preprocessing(images[:1])), 1e-3)
