import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ppl_meta.testing import self_test
from ppl_meta.testing.cases import create_selftest_cases
from ppl_meta.testing.self_test import run_case
from ppl_meta.training.step import TrainingStep
from tests.helpers import CPU

CASES = create_selftest_cases(CPU)


def test_on_result_is_called_before_earlier_case_finishes(monkeypatch):
    row_reported, reported_names = threading.Event(), []

    def run_stub_case(name, *_):
        return {"case": name, "passed": name == "protonet" or row_reported.wait(timeout=60)}

    def record_row(row):
        reported_names.append(row["case"])
        row_reported.set()

    monkeypatch.setattr(self_test, "run_case", run_stub_case)
    monkeypatch.setattr(self_test, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(self_test, "get_cpu_count", lambda: 2)
    monkeypatch.setattr(self_test, "get_free_memory", lambda _: 2**40)
    rows = self_test.selftest("cpu", only=["maml", "protonet"], on_result=record_row)
    assert reported_names == ["protonet", "maml"]
    assert [(row["case"], row["passed"]) for row in rows] == [("maml", True), ("protonet", True)]


@pytest.mark.parametrize("name", ["abpml", "meta-mixture"])
def test_first_order_gradient_fails_comparison(name, monkeypatch):
    call = TrainingStep.__call__

    def call_with_first_order(self):
        self.learner.inner.order = 1 if self.execution.kernels else 2
        call(self)

    monkeypatch.setattr(TrainingStep, "__call__", call_with_first_order)
    monkeypatch.setattr(self_test, "_MAX_COMPARISONS", 5)
    row = run_case(name, CASES[name], CPU, "auto")
    assert not row["passed"] and "the gradient differs" in row["reason"]


def test_gradient_outliers_in_two_updates_do_not_fail_a_case(monkeypatch):
    compute_errors, outliers = self_test._compute_update_errors, [[0.0, 0.1, 0.0]] * 2
    monkeypatch.setattr(
        self_test,
        "_compute_update_errors",
        lambda *steps: outliers.pop() if outliers else compute_errors(*steps),
    )
    row = run_case("meta-mixture", CASES["meta-mixture"], CPU, "auto")
    assert row["passed"] and row["error"] < 1e-3
