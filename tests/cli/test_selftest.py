import json

import pytest

from tests.helpers import get_cli_error, invoke_cli


@pytest.mark.slow
def test_selftest_prints_one_row_per_case():
    case_names = ["abpml", "Pyro pair", "streamed split"]
    result = invoke_cli("selftest", "--device", "cpu", "--json", *(f"--case={name}" for name in case_names))
    rows = json.loads(result.stdout)
    assert [(row["case"], row["passed"], row["reason"]) for row in rows] == [
        (name, True, None) for name in case_names
    ]
    assert result.exit_code == 0 and all(row["ms"] > 0 and 0 < row["error"] < 1e-2 for row in rows)
    assert "Did you mean 'versa'" in get_cli_error("selftest", "--case", "verse")
    assert all(f"\n{name}  " in result.stderr for name in case_names)
    assert "mutually exclusive" in invoke_cli("selftest", "--all", "--case", "maml").stderr
