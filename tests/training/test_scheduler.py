"""Interleaving several training loops. On the CPU, recording contexts stand in for CUDA streams."""

import signal
from contextlib import AbstractContextManager

import pytest
import torch

from ppl_meta import DivergenceError, InnerLoop
from ppl_meta.training.meta_training import create_training_coroutine
from ppl_meta.training.run_directory import LAST_CHECKPOINT_FILE, RunDirectory
from ppl_meta.training.scheduler import run_training_coroutines
from ppl_meta.training.step import TrainingStep
from tests.helpers import create_tiny_learner, create_toy_dataset

ITERATION_COUNTS = 3, 5, 2


class FakeStream(AbstractContextManager):
    current = None

    def __enter__(self):
        FakeStream.current = self

    def __exit__(self, *_):
        FakeStream.current = None


def train_seed(directory, seed):
    """Return a coroutine whose result is the run's final weights, or its `DivergenceError`."""
    settings = {
        "ways": 3,
        "queries": 2,
        "validation_episodes": 2,
        "seed": seed,
        "iterations": ITERATION_COUNTS[seed],
    }
    options = {"resume": True, "init": None, "device": "cpu", "method": None, "calibrate": False}
    learner = create_tiny_learner(inner=InnerLoop(0))
    try:
        run = yield from create_training_coroutine(
            learner, create_toy_dataset(), directory / str(seed), settings, **options
        )
    except DivergenceError as error:
        return error
    return run.learner.state_dict()


def train_seeds(directory, stream_count, **options):
    coroutines = [train_seed(directory, seed) for seed in range(len(ITERATION_COUNTS))]
    return run_training_coroutines(coroutines, [FakeStream() for _ in range(stream_count)], **options)


@pytest.fixture(scope="module")
def sequential_weights(tmp_path_factory):
    return train_seeds(tmp_path_factory.mktemp("sequential"), 1)


def record_updates(monkeypatch, before_update=lambda seed, iteration: None):
    """Return a list that receives the seed and the current stream of each update."""
    updates, run_step = [], TrainingStep.__call__

    def record_and_run_step(step):
        updates.append((step.training.seed, FakeStream.current))
        before_update(step.training.seed, step.completed_iterations + 1)
        run_step(step)

    monkeypatch.setattr(TrainingStep, "__call__", record_and_run_step)
    return updates


def test_interleaved_runs_equal_sequential_runs(sequential_weights, tmp_path, monkeypatch):
    updates = record_updates(monkeypatch)
    torch.testing.assert_close(train_seeds(tmp_path, 2), sequential_weights, rtol=0, atol=0)
    assert [seed for seed, _ in updates] == [0, 1, 1, 0, 1, 0, 2, 2, 1, 1]
    streams = dict(updates)
    assert len(set(updates)) == 3 and streams[0] is streams[2] is not streams[1]


@pytest.mark.parametrize("limit", ["memory", "step"])
def test_runs_stay_sequential_if_they_cannot_overlap(limit, tmp_path, monkeypatch):
    updates = record_updates(monkeypatch)
    monkeypatch.setattr(TrainingStep, "can_overlap", limit != "step")
    train_seeds(tmp_path, 2, has_free_memory=lambda: limit != "memory")
    assert [seed for seed, _ in updates] == [0] * 3 + [1] * 5 + [2] * 2


def test_sigint_checkpoints_every_active_run(sequential_weights, tmp_path, monkeypatch):
    record_updates(monkeypatch, lambda *update: update == (1, 3) and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train_seeds(tmp_path, 2)
    checkpoints = [RunDirectory(tmp_path / name).read_checkpoint(LAST_CHECKPOINT_FILE) for name in "01"]
    assert [checkpoint.iteration for checkpoint in checkpoints] == [2, 3]
    torch.testing.assert_close(train_seeds(tmp_path, 2), sequential_weights, rtol=0, atol=0)


def test_error_reaches_only_the_failed_run(sequential_weights, tmp_path, monkeypatch):
    def fail_second_run(seed, iteration):
        if (seed, iteration) == (1, 3):
            raise DivergenceError

    record_updates(monkeypatch, fail_second_run)
    results = train_seeds(tmp_path, 3)
    assert isinstance(results[1], DivergenceError)
    torch.testing.assert_close(results[::2], sequential_weights[::2], rtol=0, atol=0)
