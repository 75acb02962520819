import json

import numpy as np
import pytest

import ppl_meta as pm
from tests.helpers import invoke_cli
from tests.local_hub import hub_directory as hub_directory
from tests.studies.helpers import (
    SHORT_SWEEP_OPTIONS,
    SHORT_TRAINING,
    create_feature_dataset,
    limit_evidence_steps,
    limit_shared_embedding_updates,
)


@pytest.fixture(scope="session")
def feature_dataset():
    return create_feature_dataset(np.random.default_rng(0).normal(size=(40, 4)))


@pytest.fixture(scope="session")
def two_covariance_run(feature_dataset):
    return pm.train_method(None, None, None, SHORT_TRAINING | {"ways": 3}, data=feature_dataset)


@pytest.fixture(scope="session")
def abpml_run_directory(tmp_path_factory):
    """The hardest run to freeze: it adapts its network, and has no running batch-norm statistics."""
    settings = SHORT_TRAINING | {
        "encoder": {"width": 4},
        "normalisation": "support",
        "tasks": 1,
        "queries": 1,
    }
    return pm.train_method("abpml", "glyphs", tmp_path_factory.mktemp("sweep") / "run", settings).path


@pytest.fixture(scope="session")
def grid_sweep(abpml_run_directory):
    """The rows and the output directory of a 2 × 2 sweep with two seeds, run from the command line."""
    directory = abpml_run_directory.with_name("out")
    grid = "--vary", "prior=gaussian,student-t", "--vary", "guide=conjugate,attention"
    options = *SHORT_SWEEP_OPTIONS, "--seeds", 2, "--out", directory, "--json"
    with pytest.MonkeyPatch.context() as monkeypatch:
        limit_evidence_steps(monkeypatch)
        limit_shared_embedding_updates(monkeypatch)
        return json.loads(invoke_cli("sweep", abpml_run_directory, *grid, *options).stdout), directory
