"""Fixtures for the acceleration tests."""

import pytest

from ppl_meta.acceleration import inductor


@pytest.fixture
def isolate_caches(tmp_path, monkeypatch):
    """Use empty caches of recordings and of compiled artifacts."""
    monkeypatch.setenv("PPL_META_CACHE", str(tmp_path / "cache"))
    get_artifact_path = inductor.get_artifact_path
    monkeypatch.setattr(
        inductor, "get_artifact_path", lambda graph: tmp_path / "fused" / get_artifact_path(graph).name
    )
