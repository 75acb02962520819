"""Trained runs and data that several test modules share."""

import pytest

from tests.helpers import invoke_cli
from tests.learners.helpers import SMALL_RESNET_OPTIONS


@pytest.fixture(scope="session")
def pretrained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretrained")
    assert (
        invoke_cli(
            "pretrain", *SMALL_RESNET_OPTIONS, "--iterations", 40, "--set", "tasks=8", "--out", directory
        ).exit_code
        == 0
    )
    return directory
