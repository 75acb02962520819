"""Fixtures for the tests of models."""

import numpy as np
import pytest

from tests.models.attribute_data import sample_features


@pytest.fixture
def feature_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    features, attributes = sample_features()
    names = [f"class {index}" for index in range(len(features))]
    np.savez("data.npz", features=features.flatten(0, 1), labels=np.repeat(names, 12))
    np.savez("side.npz", **dict(zip(names, attributes, strict=True)))
    np.savez("three.npz", **dict(zip(names[:3], attributes[:3], strict=True)))
    np.savez("support.npz", features=features[:2, 0], labels=names[:2])
    np.savez("queries.npz", features=features[:3, 1:].flatten(0, 1))
