"""A local directory that replaces the model hubs, and functions that publish tiny models to it."""

import json
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from torchvision import models

from tests.helpers import assert_identical, create_generator

VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8}


def publish_transformers(directory, revision):
    """Revision 1 has tensors of the same shapes, but other values, attention heads and preprocessing."""
    import transformers

    config = transformers.ViTConfig(**VIT, num_attention_heads=2 + 2 * revision, initializer_range=0.5)
    transformers.ViTModel(config).save_pretrained(directory)
    processor = transformers.ViTImageProcessor(
        size={"height": 32, "width": 32}, image_mean=[0.5 - 0.3 * revision] * 3, resample=2 + revision
    )
    processor.save_pretrained(directory)
    return f"hf:{directory}"


def publish_timm(directory, revision):
    """Revision 1 has other weights, another activation function and another image size."""
    import timm

    arguments = {"act_layer": ["silu", "relu"][revision]}
    network = timm.create_model("test_resnet", **arguments)
    preprocessing = {"input_size": [3, *[32 + 32 * revision] * 2], "mean": [0.5 - 0.3 * revision] * 3}
    published = preprocessing | {"classifier": "fc"}
    config = {"architecture": "test_resnet", "model_args": arguments, "pretrained_cfg": published}
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(network.state_dict(), directory / "model.safetensors")
    return f"timm:local-dir:{directory}"


def publish_torchvision(directory, revision):
    """MNASNet also checks the version in a state dict's metadata."""
    path = directory / "hub" / "checkpoints" / Path(models.MNASNet0_5_Weights.DEFAULT.url).name
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(models.mnasnet0_5().state_dict(), path)
    return "torchvision:mnasnet0_5"


@pytest.fixture
def hub_directory(tmp_path, monkeypatch):
    def refuse_download(url, *args, **kwargs):
        raise OSError(f"unexpected download of {url}")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "hub"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", refuse_download)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield tmp_path / "hub"


def make_images(learner):
    return torch.rand(3, *learner.framing.shape, generator=create_generator(0))


def assert_same_encoder(actual, expected):
    images = make_images(expected)
    assert actual.framing == expected.framing
    assert_identical(actual.features(images), expected.features(images))
