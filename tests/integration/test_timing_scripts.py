import json

import pytest
import torch
from benchmark import main as benchmark
from click.testing import CliRunner
from timing import evaluation, launches
from timing.workloads import PAPER


@pytest.mark.slow
def test_benchmark_checks_agreement_and_prints_json():
    result = CliRunner().invoke(benchmark, "--json --quick --workload 1 --repeats 1 --execution eager")
    (row,) = json.loads(result.stdout)
    assert row["peers"].keys() == {"higher", "torchopt", "vmap"} and row["ours_ms"] > 0
    assert result.stderr.count("differs by") == 5


@pytest.mark.slow
def test_evaluation_benchmarks_match_reference_implementations():
    cpu = torch.device("cpu")
    rows = evaluation.on_cached_features(cpu, 4, 1), evaluation.with_unequal_shots(cpu, 1)
    assert [list(row["peers"]) for row in rows] == [["easyfsl"], ["higher"]]


@pytest.mark.slow
def test_launch_count_needs_no_gpu():
    def count(steps):
        return launches.counted(PAPER[2].changed({"inner": {"steps": steps, "adapt": "head"}}), fused=False)

    assert count(2)["launches"] > count(1)["launches"] > 0
    module = torch.fx.symbolic_trace(lambda a, b: [(a @ b).sin().cos() + 1])
    planned, source = launches.planned(module, [([64, 64], [64, 1], "float32", "meta")] * 2)
    assert [(one.kind, one.bytes) for one in planned] == [("library", 3 * 2**14), ("fused", 2 * 2**14)]
    assert "@triton.jit" in source
