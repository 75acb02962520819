"""The time estimate of `--estimate`."""

import pytest

from ppl_meta.training.step import TrainingStep
from tests.studies.helpers import TWO_ROW_EXPERIMENT, invoke_smoke_budget


@pytest.mark.parametrize(("iterations", "expected_update_count"), [(2, 0), (30, 4)])
def test_estimate_times_few_updates_and_writes_no_files(
    iterations, expected_update_count, tmp_path, monkeypatch
):
    steps = []
    monkeypatch.setattr(TrainingStep, "__call__", lambda step: steps.append(step))
    options = "--estimate", "--seeds", 3, "--set", f"iterations={iterations}"
    stderr = invoke_smoke_budget(TWO_ROW_EXPERIMENT.main, tmp_path, *options).stderr
    assert "6 of 6 runs are pending" in stderr
    assert ("takes about" in stderr) == bool(expected_update_count)
    assert len(steps) == expected_update_count
    assert not list(tmp_path.iterdir())
