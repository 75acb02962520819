"""Training subprocesses receive signals at chosen points, and resume without loss."""

import signal

import pytest

from ppl_meta.training.run_directory import LAST_CHECKPOINT_FILE, RunDirectory
from tests.helpers import (
    assert_identical,
    invoke_cli,
)
from tests.training_process import TRAIN_ARGS, read_results, start_training, wait_for_exit


@pytest.mark.parametrize(
    ("fault", "stored_iteration"),
    [
        ("SIGKILL:writing:1", None),  # half of config.json
        ("SIGKILL:writing:4", 1),  # half of a checkpoint
        ("SIGKILL:checkpoint:3", 3),  # between the last checkpoint and the best
        ("SIGKILL:update:6", 3),
        ("SIGTERM:update:5", 5),
        ("SIGINT:checkpoint:2", 3),
    ],
)
def test_killed_run_resumes_bit_for_bit(reference_run, tmp_path, fault, stored_iteration):
    expected_exit_code = 1 if "INT" in fault else -getattr(signal, fault.partition(":")[0])
    assert wait_for_exit(start_training(tmp_path, TRAIN_ARGS, fault)) == expected_exit_code
    directory = RunDirectory(tmp_path)
    assert (
        directory.read_checkpoint(LAST_CHECKPOINT_FILE).iteration
        if directory.has_file(LAST_CHECKPOINT_FILE)
        else None
    ) == stored_iteration
    assert invoke_cli("train", *TRAIN_ARGS, "--resume", "--out", tmp_path).exit_code == 0
    assert_identical(read_results(tmp_path), read_results(reference_run))
    assert not list(tmp_path.glob("*.tmp")) + list(tmp_path.glob(".*.tmp"))
