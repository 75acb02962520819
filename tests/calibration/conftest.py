"""Trained runs and data that several test modules share."""

import pytest

import ppl_meta as pm
from tests.calibration.helpers import TRAINING_SETTINGS


@pytest.fixture(scope="package")
def glyphs():
    return pm.load_dataset("glyphs").test


@pytest.fixture(scope="package")
def trained(tmp_path_factory):
    """A short run of the default `joint-prototypes` model."""
    output_directory = tmp_path_factory.mktemp("trained") / "run"
    return pm.train_method(
        "joint-prototypes", "glyphs", output_directory, TRAINING_SETTINGS, device="cpu", progress=False
    )
