import json

from tests.helpers import get_cli_error, invoke_cli


def test_evaluate_prints_only_json(run_directory):
    result = json.loads(
        invoke_cli("evaluate", run_directory, "--json", "--episodes", 5, "--ways", 3, "--shots", 2).stdout
    )
    assert {"accuracy", "ci95", "nll", "brier", "ece", "mce"} <= result.keys()
    assert [result[key] for key in ("episodes", "ways", "shots", "transductive")] == [5, 3, 2, False]


def test_evaluate_reports_invalid_arguments(run_directory, tmp_path):
    assert "does not exist" in get_cli_error("evaluate", tmp_path / "absent")
    assert "no config.json" in get_cli_error("evaluate", tmp_path)
    assert "Unknown split" in get_cli_error("evaluate", run_directory, "--split", "dev")
    assert "episodes" in get_cli_error("evaluate", run_directory, "--episodes", 0)
