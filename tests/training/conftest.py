import shutil

import pytest

from ppl_meta import (
    meta_train,
)
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    create_tiny_learner,
    create_toy_dataset,
    invoke_cli,
)
from tests.training_process import SGD_TRAIN_ARGS, TRAIN_ARGS


@pytest.fixture(scope="session")
def run_template(tmp_path_factory):
    return meta_train(
        create_tiny_learner(),
        create_toy_dataset(),
        tmp_path_factory.mktemp("run"),
        iterations=2,
        **TINY_TRAINING_SETTINGS,
    ).path


@pytest.fixture
def run_directory(run_template, tmp_path):
    """A modifiable copy of a run of `tiny_learner` with two updates."""
    return shutil.copytree(run_template, tmp_path / "run")


def train_in_process(directory, args):
    assert invoke_cli("train", *args, "--out", directory).exit_code == 0
    return directory


@pytest.fixture(scope="session")
def reference_run(tmp_path_factory):
    """The directory of an uninterrupted run with `TRAIN_ARGS`."""
    return train_in_process(tmp_path_factory.mktemp("reference"), TRAIN_ARGS)


@pytest.fixture(scope="session")
def single_process_run(tmp_path_factory):
    """The directory of an uninterrupted run with `SGD_TRAIN_ARGS`."""
    return train_in_process(tmp_path_factory.mktemp("single-process"), SGD_TRAIN_ARGS)
