import signal
import socket
import subprocess
import sys

import pytest

from ppl_meta import (
    DivergenceError,
    InnerLoop,
    meta_train,
)
from ppl_meta.training.run_directory import LAST_CHECKPOINT_FILE, RunDirectory
from ppl_meta.training.step import TrainingStep
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    create_tiny_learner,
    create_toy_dataset,
    invoke_cli,
)
from tests.training_process import SGD_TRAIN_ARGS, assert_results_close, start_training, wait_for_exit

DATASET = create_toy_dataset()


def test_training_raises_when_all_updates_diverge():
    with pytest.raises(DivergenceError, match="25 of the last 25 updates"):
        meta_train(
            create_tiny_learner(inner=InnerLoop(steps=3, rate=1e20)),
            DATASET,
            iterations=100,
            **TINY_TRAINING_SETTINGS,
        )


def test_isolated_non_finite_updates_are_skipped_and_counted(monkeypatch):
    update = TrainingStep.__call__

    def update_with_faults(step):
        pixel_std = step.learner.backbone.encoder.pixel_std
        pixel_std.fill_(0 if step.completed_iterations in (3, 25) else 0.25)
        update(step)
        pixel_std.fill_(0.25)

    monkeypatch.setattr(TrainingStep, "__call__", update_with_faults)
    run = meta_train(create_tiny_learner(), DATASET, iterations=26, **TINY_TRAINING_SETTINGS)
    assert [record["skipped"] for record in run.history] == [1, 1] and run.learner.updates == 24


TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


@pytest.mark.slow
def test_torchrun_resumes_and_matches_single_process(single_process_run, tmp_path):
    assert wait_for_exit(start_training(tmp_path, SGD_TRAIN_ARGS, "SIGTERM:update:2")) == -signal.SIGTERM
    launcher = [sys.executable, *TORCHRUN, "--master-port", find_free_port()]
    command = [*launcher, "-m", "ppl_meta", "train", *SGD_TRAIN_ARGS, "--resume", "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Stored") == result.stderr.count("2 processes") == 1
    assert_results_close(tmp_path, single_process_run)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["SIGKILL:update:5", "SIGTERM:update:4"])
def test_surviving_process_saves_checkpoint_when_peer_exits(single_process_run, tmp_path, fault):
    # Started without torchrun, as on two nodes, because torchrun would terminate the surviving process.
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": find_free_port(),
        "WORLD_SIZE": "2",
        "TORCHELASTIC_RUN_ID": "test",
    }
    stderr_path = tmp_path / "stderr"
    survivor = start_training(
        tmp_path, SGD_TRAIN_ARGS, environment=environment | {"RANK": "0"}, stderr_path=stderr_path
    )
    wait_for_exit(start_training(tmp_path, SGD_TRAIN_ARGS, fault, environment=environment | {"RANK": "1"}))
    assert wait_for_exit(survivor) == 1
    stderr = stderr_path.read_text()
    assert "Another training process" in stderr and "Traceback" not in stderr
    assert RunDirectory(tmp_path).read_checkpoint(LAST_CHECKPOINT_FILE).iteration == 4
    assert invoke_cli("train", "--resume", "--device", "cpu", "--out", tmp_path).exit_code == 0
    assert_results_close(tmp_path, single_process_run)
