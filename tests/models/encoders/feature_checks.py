"""Helpers that compare the features of pretrained encoders."""

import json

import numpy as np
import safetensors
import safetensors.torch
import torch
from PIL import Image

import ppl_meta as pm
from ppl_meta.data.files import create_image_source
from ppl_meta.data.images.decode import decode_images

PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)).resize(
    (400, 300), 3
)


def extract_features(model, tmp_path, image=PHOTO):
    learner = pm.EmpiricalBayes(pm.Pretrained(model))
    image.save(tmp_path / "photo.png")
    pixels = torch.from_numpy(
        decode_images([create_image_source(str(tmp_path / "photo.png"))], learner.framing)
    )
    return learner.build(learner.framing.shape).features(learner.framing.view(pixels / 255))


def assert_close_in_norm(actual, expected, tolerance=0.02):
    assert actual.shape == expected.shape and (actual - expected).norm() < tolerance * expected.norm()


def round_trip_format_1(learner, images, path, overrides):
    """Return a posterior, and a copy loaded from a format 1 file with the tensors in `overrides`."""
    posterior = learner.adapt(images[:2], [0, 1])
    pm.save_posterior(posterior, path)
    with safetensors.safe_open(path, "pt") as file:
        (key, header), tensors = *file.metadata().items(), safetensors.torch.load_file(path)
    tensors = {name: value for name, value in tensors.items() if "own_pooling" not in name} | overrides
    safetensors.torch.save_file(
        tensors, path.with_name("old"), {key: json.dumps(json.loads(header) | {"format": 1})}
    )
    return posterior, pm.load_posterior(path.with_name("old"), device="cpu")


def sample_images(size):
    return torch.rand(3, 3, size, size, generator=torch.Generator().manual_seed(0))
