"""Evaluation and calibration retry with smaller batches when they run out of memory."""

import torch

import ppl_meta as pm
from ppl_meta.calibration.temperature import Calibration
from ppl_meta.utils import memory
from tests.helpers import (
    TINY_CLI_OPTIONS,
    TINY_TRAINING_SETTINGS,
    build_float64_learner,
    create_tiny_learner,
    create_toy_dataset,
    create_toy_split,
    invoke_cli,
)

GIB = 2**30


def limit_task_count(max_tasks, learner_class, monkeypatch):
    """Make `fit` run out of memory above `max_tasks` tasks. Return a list that records each batch size."""
    fit, batch_sizes = learner_class.fit, []

    def fit_or_raise(self, weights, support, *args):
        batch_sizes.append(len(support.images))
        if batch_sizes[-1] > max_tasks:
            raise torch.OutOfMemoryError
        return fit(self, weights, support, *args)

    monkeypatch.setattr(learner_class, "fit", fit_or_raise)
    return batch_sizes


def test_evaluation_halves_batch_size_with_equal_result(monkeypatch):
    def compute_log_probs():
        return pm.evaluate(build_float64_learner(), create_toy_split(), 12, ways=3, queries=2).log_probs

    expected, batch_sizes = compute_log_probs(), limit_task_count(3, pm.PrototypeLearner, monkeypatch)
    torch.testing.assert_close(compute_log_probs(), expected)
    assert batch_sizes[:6] == [12, 6, 3, 3, 3, 3]


def test_max_batch_pixels_decreases_with_free_memory(monkeypatch):
    cuda, sizes = torch.device("cuda"), []
    for free in (80 * GIB, 5 * GIB, 0):
        monkeypatch.setattr(memory, "get_free_memory", lambda device, free=free: free)
        sizes.append(memory.get_max_batch_pixels(cuda))
    assert sizes == [2**24, 2**21, 1]


def test_training_skips_validation_that_runs_out_of_memory(monkeypatch, caplog):
    limit_task_count(0, pm.PrototypeLearner, monkeypatch)
    run = pm.meta_train(
        create_tiny_learner(), create_toy_dataset(), iterations=4, validate_every=2, **TINY_TRAINING_SETTINGS
    )
    assert run.learner.updates == 4 and [record["val_skipped"] for record in run.history] == [True, True]
    assert "not one episode fits" in caplog.text


def test_unvalidated_run_saves_and_loads(monkeypatch, tmp_path):
    limit_task_count(0, pm.PrototypeLearner, monkeypatch)
    result = invoke_cli("train", *TINY_CLI_OPTIONS, "--iterations", 2, "--out", tmp_path)
    assert result.exit_code == 0 and "last weights" in result.stdout
    assert pm.load_run(tmp_path).learner.updates == 2


def test_calibration_halves_batch_size_or_is_deferred_until_load(monkeypatch, tmp_path, caplog):
    settings, fit = (
        TINY_TRAINING_SETTINGS | {"iterations": 1, "validation_episodes": 8},
        pm.PrototypeLearner.fit,
    )

    def fit_few_shots_only(self, weights, support, *args):
        if support.slots.shape[2] > 2:
            raise torch.OutOfMemoryError
        return fit(self, weights, support, *args)

    with monkeypatch.context() as patch:
        patch.setattr(pm.PrototypeLearner, "fit", fit_few_shots_only)
        run = pm.meta_train(
            create_tiny_learner(inner=pm.InnerLoop(1)), pm.load_dataset("glyphs"), tmp_path, **settings
        )
    assert "default calibration" in caplog.text and run.learner.calibration == Calibration()
    batch_sizes = limit_task_count(1, pm.PrototypeLearner, monkeypatch)
    assert len(pm.load_run(tmp_path).learner.calibration.by_shots) > 1 and max(batch_sizes) > 1
