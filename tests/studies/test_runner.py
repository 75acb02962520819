"""Resuming jobs, and aggregating their results over seeds."""

import math

import pytest
from scipy import stats

from tests.studies.helpers import TWO_ROW_EXPERIMENT, interrupt_training, invoke_smoke_budget, read_results


def test_runs_are_resumed_then_reused(tmp_path, monkeypatch):
    def run_experiment(name):
        options = "--row", "proto*", "--set", "iterations=6", "--seeds", 2
        return invoke_smoke_budget(TWO_ROW_EXPERIMENT.main, tmp_path / name, *options).exit_code

    run_experiment("uninterrupted")
    iterations = interrupt_training(monkeypatch, call_number=4)
    assert [run_experiment("resumed") for _ in range(3)] == [1, 0, 0]
    assert iterations == [*range(6), *range(6)]
    (expected,), (actual,) = (read_results(tmp_path / name) for name in ("uninterrupted", "resumed"))
    assert (actual["nll"], actual["seeds"]) == (expected["nll"], 2)
    seed_ci95 = stats.t.ppf(0.975, 1) * expected["seed_sd"] / 2**0.5
    assert seed_ci95 > 0
    assert expected["ci95"] == pytest.approx(math.hypot(expected["episode_ci95"], seed_ci95), 1e-3)
