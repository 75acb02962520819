import json
import shutil

import filelock
import pytest

from ppl_meta import (
    InputError,
    load_run,
    meta_train,
)
from ppl_meta.training.run_directory import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    assert_identical,
    create_tiny_learner,
    create_toy_dataset,
    get_cli_error,
    invoke_cli,
)
from tests.training_process import read_results, start_training, wait_for_exit

DATASET = create_toy_dataset()


def test_write_lock_rejects_second_writer(run_directory):
    with filelock.FileLock(run_directory / ".lock"), pytest.raises(InputError, match="Another process"):
        meta_train(create_tiny_learner(), DATASET, run_directory, resume=True, **TINY_TRAINING_SETTINGS)


@pytest.mark.parametrize("name", ["config.json", BEST_CHECKPOINT_FILE])
def test_load_error_names_truncated_file(run_directory, name):
    (run_directory / name).write_bytes((run_directory / name).read_bytes()[:100])
    with pytest.raises(InputError, match=f"{name} is missing or damaged"):
        load_run(run_directory)


def test_load_rejects_newer_format(run_directory):
    config = json.loads((run_directory / "config.json").read_text())
    (run_directory / "config.json").write_text(json.dumps(config | {"format": 99}))
    with pytest.raises(InputError, match="format version 99"):
        load_run(run_directory)


def test_full_disk_preserves_last_checkpoint(reference_run, tmp_path):
    directory = shutil.copytree(reference_run, tmp_path / "run")
    max_file_size, stderr_path = (directory / LAST_CHECKPOINT_FILE).stat().st_size // 2, tmp_path / "stderr"
    process = start_training(
        directory, ["--iterations", 12], stderr_path=stderr_path, max_file_size=max_file_size
    )
    assert wait_for_exit(process) == 1
    stderr = stderr_path.read_text()
    assert f"no room to write {directory / LAST_CHECKPOINT_FILE}" in stderr and "Traceback" not in stderr
    assert_identical(read_results(directory), read_results(reference_run))


def test_checksum_detects_flipped_bit(reference_run, tmp_path):
    directory = shutil.copytree(reference_run, tmp_path / "run")
    corrupted = bytearray((directory / LAST_CHECKPOINT_FILE).read_bytes())
    corrupted[-5] ^= 1
    (directory / LAST_CHECKPOINT_FILE).write_bytes(corrupted)
    assert f"{LAST_CHECKPOINT_FILE} is missing or damaged" in get_cli_error(
        "train", "--resume", "--iterations", 12, "--out", directory
    )
    assert (directory / LAST_CHECKPOINT_FILE).read_bytes() == corrupted
    assert invoke_cli("evaluate", directory, "--episodes", 2).exit_code == 0
