import pytest

from tests.studies.helpers import limit_evidence_steps, limit_shared_embedding_updates


@pytest.fixture
def short_evidence_fit(monkeypatch):
    limit_evidence_steps(monkeypatch)


@pytest.fixture(autouse=True)
def short_shared_embedding_training(monkeypatch):
    limit_shared_embedding_updates(monkeypatch)
