"""The command line that the experiment scripts share."""

import pytest

from tests.helpers import write_class_directories
from tests.studies.helpers import TWO_ROW_EXPERIMENT, invoke_smoke_budget, read_results


def test_variant_adds_row_with_escaped_label(tmp_path):
    options = "--row", "protonet", "--variant", "=1|<b>$", "method=imp variance=2"
    output = invoke_smoke_budget(TWO_ROW_EXPERIMENT.main, tmp_path, *options).stdout
    assert [(result["label"], result["method"]) for result in read_results(tmp_path)] == [
        ("ProtoNet", "protonet"),
        ("'=1|<b>$", "imp"),
    ]
    assert r"| =1\|\<b\>\$ |" in output
    assert "=1|&lt;b&gt;$" in next(tmp_path.glob("*.html")).read_text("utf-8")


def test_missing_dataset_skips_rows_with_reason(tmp_path):
    data = write_class_directories(tmp_path / "data", ["ant", "bee"])
    output = invoke_smoke_budget(
        TWO_ROW_EXPERIMENT.main, tmp_path, "--budget", "paper", "--data", data
    ).stdout
    assert "not run (1.00)" in output
    assert all("No data" in result["not_run"] for result in read_results(tmp_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--row", "protonets"], "Did you mean 'ProtoNet'"),
        (["--set", "itertions=3"], "Did you mean 'iterations'"),
    ],
)
def test_invalid_option_fails_before_writing_files(options, message, tmp_path):
    assert message in invoke_smoke_budget(TWO_ROW_EXPERIMENT.main, tmp_path, *options).stderr
    assert not list(tmp_path.iterdir())
