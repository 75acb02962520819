import pytest

from tests.helpers import TINY_CLI_OPTIONS, invoke_cli


@pytest.fixture(scope="session")
def run_directory(tmp_path_factory):
    """A run of four updates at a constant learning rate. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("cli") / "run"
    assert (
        invoke_cli(
            "train", *TINY_CLI_OPTIONS, "--set", "schedule=constant", "--iterations", 4, "--out", directory
        ).exit_code
        == 0
    )
    return directory
