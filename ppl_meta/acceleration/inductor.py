"""Compile one graph with Inductor, into an artifact file that any process can load.

Run as a module, this is the worker process of `BackgroundCompiler`.
"""

import hashlib
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from ppl_meta.acceleration.codegen_patches import patch_kernels
from ppl_meta.acceleration.graph import SerializedGraph
from ppl_meta.errors import summarize_error
from ppl_meta.utils import torch_private

FALLBACK_OPTIONS = {"triton.persistent_reductions": False, "max_fusion_size": 8, "pattern_matcher": False}


class CompileError(Exception):
    """A graph could not be compiled, or its artifact could not be loaded."""

    pass


def get_triton_version() -> str:
    try:
        return version("triton")
    except PackageNotFoundError:
        return "0.0"


def _has_reduction_bug() -> bool:
    """Return whether Triton is older than 3.8, and so cannot compile some reductions with several outputs."""
    return tuple(map(int, get_triton_version().split(".")[:2])) < (3, 8)


def get_inductor_options() -> dict[str, Any]:
    """Return the Inductor options for the first compilation attempt."""
    return {"triton.persistent_reductions": not _has_reduction_bug()}


def patch_codegen() -> AbstractContextManager[None]:
    """Return a context in which Inductor generates kernels that the installed Triton compiles quickly."""
    return patch_kernels(_has_reduction_bug())


def get_artifact_path(graph: SerializedGraph) -> Path:
    """Return the path of the compiled `graph`. It holds executable code, so it is in Inductor's cache."""
    hardware = sorted(
        {
            torch.cuda.get_device_name(device)
            for *_, device in graph.input_layouts
            if device.startswith("cuda")
        }
    ) or [torch.backends.cpu.get_cpu_capability(), str(torch.get_num_threads())]
    key = repr(
        (
            graph.to_json(),
            torch.__version__,
            get_triton_version(),
            sys.version,
            hardware,
            get_inductor_options(),
        )
    )
    return Path(
        torch_private.get_inductor_cache_directory(),
        "ppl-meta",
        hashlib.sha256(key.encode()).hexdigest()[:32],
    )


def build_artifact(graph: SerializedGraph, artifact: Path, attempts: Sequence[dict[str, Any]]) -> None:
    """Compile `graph` to `artifact`, unless that exists, with the first options in `attempts` that work."""
    artifact.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(artifact.with_suffix(".lock")):
        for attempt, options in enumerate(attempts, 1):
            try:
                if not artifact.exists():
                    _compile_graph(graph, artifact, options)
                return
            except Exception as error:
                if attempt == len(attempts):
                    raise CompileError(summarize_error(error)) from error


@torch.no_grad()
def _compile_graph(graph: SerializedGraph, artifact: Path, options: dict[str, Any]) -> None:
    inputs: list[Any] = graph.create_zero_inputs()
    with (
        patch_codegen(),
        warnings.catch_warnings(),
        torch.random.fork_rng({value.device for value in inputs if value.is_cuda}),
    ):
        warnings.simplefilter("ignore")  # such as the advice to round float32 products
        compiled = torch_private.standalone_compile(
            graph.to_graph_module(for_fusion=True),
            inputs,
            dynamic_shapes="from_example_inputs",
            options={"config_patches": options},
        )
        compiled(*inputs)  # autotunes the kernels, and raises if one cannot be launched
    compiled.save(path=str(artifact))


def load_artifact(artifact: Path) -> Callable[..., Sequence[Tensor]]:
    """Return the compiled function in `artifact`. A file that fails to load is deleted."""
    try:
        return torch_private.CompiledArtifact.load(path=str(artifact))
    except Exception as error:
        artifact.unlink(missing_ok=True)
        raise CompileError(summarize_error(error)) from error


def _run_compile_worker() -> None:
    graph, artifact, options, thread_count = json.load(sys.stdin)
    if hasattr(os, "nice"):
        os.nice(10)
    torch.set_num_threads(thread_count)
    try:
        build_artifact(SerializedGraph.from_json_data(graph), Path(artifact), [options])
    except CompileError as error:
        sys.exit(f"\n{error}")


if __name__ == "__main__":
    _run_compile_worker()
