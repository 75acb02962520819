"""Compilation in this process and in the background, and its failures."""

import json
import shutil
import time
from concurrent.futures import Future
from contextlib import closing

import pytest
import torch

from ppl_meta import InnerLoop
from ppl_meta.acceleration import inductor
from ppl_meta.acceleration.compiler import BackgroundCompiler, Compiler
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from tests.acceleration.helpers import (
    VALUES,
    assert_matches_eager,
    create_training_step,
    requires_compiler,
    sum_sine_products,
)
from tests.helpers import (
    CPU,
    TINY_CLI_OPTIONS,
    invoke_cli,
)

pytestmark = pytest.mark.usefixtures("isolate_caches")


@requires_compiler
def test_only_the_stage_that_fails_twice_runs_unfused(monkeypatch):
    attempts, compile_graph = [], inductor._compile_graph

    def compile_or_fail(graph, artifact, options):
        attempts.append(options)
        if "aten.cos" in graph.to_json() or options is not inductor.FALLBACK_OPTIONS:
            raise RuntimeError("operand #0 does not dominate this use")
        compile_graph(graph, artifact, options)

    monkeypatch.setattr(inductor, "_compile_graph", compile_or_fail)
    assert_matches_eager(execution := TracedExecution(compiler=Compiler()))
    assert (
        attempts == [inductor.get_inductor_options(), inductor.FALLBACK_OPTIONS] * 2
        and execution.fused_stage_count == 1
    )
    (reason,) = execution.fallback_reasons
    assert "sum_sine_products" in reason and "does not dominate" in reason


@pytest.mark.slow
@requires_compiler
def test_background_compiler_does_not_block_and_reuses_artifacts():
    for process_count in (1, 0):
        with closing(TracedExecution(compiler=BackgroundCompiler(CPU))) as execution:
            torch.testing.assert_close(execution(sum_sine_products)(VALUES), sum_sine_products(VALUES))
            assert execution.is_compiling and not execution.fused_stage_count
            while not execution.load_compiled_stages():
                time.sleep(0.1)
            torch.testing.assert_close(
                execution(sum_sine_products)(2 * VALUES), sum_sine_products(2 * VALUES)
            )
            assert (
                execution.fused_stage_count == 1
                and not execution.fallback_reasons
                and len(execution.compiler._worker_processes) == process_count
            )


def test_worker_crash_is_reported(monkeypatch):
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    with closing(TracedExecution(compiler=BackgroundCompiler(CPU))) as execution:
        assert_matches_eager(execution)
        while not execution.load_compiled_stages():
            time.sleep(0.01)
        assert_matches_eager(execution)
        assert not execution.fused_stage_count and "runs unfused" in execution.fallback_reasons[0]


def test_short_run_terminates_unfinished_workers(tmp_path, monkeypatch):
    compilers = []
    monkeypatch.setattr(
        "ppl_meta.acceleration.devices.BackgroundCompiler",
        lambda device: compilers.append(BackgroundCompiler(device)) or compilers[0],
    )
    arguments = (
        "--inner-steps",
        0,
        "--iterations",
        2,
        "--set",
        "execution=background",
        "--out",
        tmp_path / "run",
    )
    result = invoke_cli("train", *TINY_CLI_OPTIONS, *arguments)
    assert "traced (still compiling)" in result.stdout.splitlines()[-1]
    assert json.loads((tmp_path / "run/config.json").read_text())["execution"]["mode"] == "traced"
    assert compilers[0]._worker_processes and all(
        worker.wait(10) for worker in compilers[0]._worker_processes
    )


class InterpretingCompiler(Compiler):
    """Records the submitted graphs. Each is its own artifact."""

    def __init__(self):
        self.graphs = []

    def submit_graph(self, graph):
        self.graphs.append(graph.to_json())
        future = Future()
        future.set_result(graph)
        return future


def test_seeds_rates_and_budgets_share_compiled_stages(monkeypatch):
    monkeypatch.setattr(inductor, "load_artifact", lambda graph: graph.to_graph_module().forward)
    settings = {"seed": 1, "learning_rate": 0.02, "clip_norm": 0.3, "iterations": 7, "optimiser": "sgd"}
    first, second, reference = (
        create_training_step(execution, inner=InnerLoop(1, rate, adapt="head"), **options)
        for execution, rate, options in [
            (TracedExecution(compiler=InterpretingCompiler()), 0.1, {"optimiser": "sgd"}),
            (TracedExecution(compiler=InterpretingCompiler()), 0.03, settings),
            (Execution(kernels=False), 0.03, settings),
        ]
    )
    for step in (first, second, second, reference, reference):
        step()
    assert first.execution.compiler.graphs == second.execution.compiler.graphs
    assert second.execution.fused_stage_count == len(second.execution.compiler.graphs) > 0
    torch.testing.assert_close(second.learner.state_dict(), reference.learner.state_dict())
