"""End-to-end sweeps."""

import json

import ppl_meta as pm
from tests.helpers import invoke_cli
from tests.studies.helpers import SHORT_SWEEP_OPTIONS


def test_end_to_end_sweep_trains_encoders_and_reports_no_evidence(abpml_run_directory, tmp_path):
    options = "--end-to-end", "--vary", "encoder.width=2,3", *SHORT_SWEEP_OPTIONS, "--out", tmp_path, "--json"
    rows = json.loads(invoke_cli("sweep", abpml_run_directory, *options).stdout)
    assert all(row["log_evidence"] is None for row in rows)
    assert rows[0]["nll"] < rows[1]["nll"]
    for row in rows:
        settings = pm.load_run(row["runs"][0]).config.learner
        assert settings["encoder"]["width"] == row["settings"]["encoder.width"]
        assert settings["normalisation"] == "support"


def test_end_to_end_sweep_replaces_two_covariance_parts_together(two_covariance_run):
    result = pm.sweep(
        two_covariance_run, {"prior": ["two-covariance", "gaussian"]}, end_to_end=True, episodes=2
    )
    assert {row["label"]: row["settings"] for row in result.measured} == {
        "prior=two-covariance": {"prior": "two-covariance"},
        "prior=gaussian": {"prior": "gaussian", "guide": "conjugate", "likelihood": "generative"},
    }
