"""Images, commands and assertions that the tests of custom image data sets share."""

import io
import shlex

import numpy as np
import pillow_heif
from PIL import Image

import ppl_meta as pm

CLASS_NAMES = [f"class {letter}" for letter in "abcdefghijklmnoé"]
TRAIN_COMMAND = shlex.split(
    "train --method bayes-prototypes --iterations 1 --queries 2 --tasks 1 --set validation_episodes=2 "
    "--set encoder.width=4"
)
SMOOTH_IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)).resize(
    (120, 90), 3
)


def encode_heic(image, **options):
    """Encode without registering the Pillow plugin, which decoding must not depend on."""
    pillow_heif.from_pillow(image).save(buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def load_fingerprint(path):
    return pm.load_dataset(path=path).fingerprint


def train_protonet(data, output_directory, **options):
    settings = {"iterations": 1, "queries": 3, "tasks": 1, "validation_episodes": 2, "encoder": {"width": 4}}
    settings |= options.pop("settings", {})
    return pm.train_method(
        "protonet", None, output_directory, settings, data=data, device="cpu", progress=False, **options
    )
