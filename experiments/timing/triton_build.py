"""Compile the Triton kernels that Inductor generates for an H100, with no GPU."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import torch

from ppl_meta.acceleration.graph import SerializedGraph
from ppl_meta.errors import summarize_error
from ppl_meta.testing.cases import SelftestCase, select_cases
from ppl_meta.training.step import TrainingStep
from timing import launches


class KernelBuild(NamedTuple):
    name: str
    source: str
    error: str | None


def build_cases(
    case_names: Sequence[str], reductions_only: bool
) -> Iterator[tuple[str, list[tuple[str, KernelBuild]]]]:
    """Yield each case's name, and its builds with their stages' names. A repeated stage is built once."""
    built_graphs: set[str] = set()
    for case_name, case in select_cases(torch.device("cuda"), case_names, all_cases=True).items():
        builds = []
        # Meta tensors cannot be streamed.
        for stage_name, graph in record_stages(replace(case, is_streamed=False)):
            if graph.to_json() not in built_graphs:
                built_graphs.add(graph.to_json())
                builds += [(stage_name, build) for build in build_kernels(graph, reductions_only)]
        yield case_name, builds


def record_stages(case: SelftestCase) -> list[tuple[str, SerializedGraph]]:
    """Return the name and graph, on a CUDA device, of each stage in one update of `case`."""
    learner, training = case.build_learner(launches.META, "compiled")
    execution = launches.meta_execution(fused=True)
    if training.precision == "float32":
        execution.convolution_dtype = None
    launches.record_step(
        TrainingStep(learner, case.create_sampler(learner, training, True), training, execution)
    )
    if execution.fallback_reasons:
        raise RuntimeError("; ".join(execution.fallback_reasons))
    return [
        (f"{region.__qualname__}, stage {index}", launches.move_to_cuda(stage.graph))
        for (region, *_), (recording, _) in execution.recordings.items()
        for index, stage in enumerate(recording.stages, 1)
        if stage.has_computation()
    ]


def build_kernels(graph: SerializedGraph, reductions_only: bool = False) -> list[KernelBuild]:
    """Compile each kernel of `graph` for sm_90, in every configuration that Inductor would autotune."""
    return [
        build_kernel(name, source)
        for name, source in generate_kernels(
            graph.to_graph_module(for_fusion=True), graph.input_layouts
        ).items()
        if not (reductions_only and name.startswith("triton_poi_"))
    ]


def generate_kernels(module: torch.fx.GraphModule, inputs: list) -> dict[str, str]:
    """Return the source of each Triton kernel that Inductor generates for `module`, by kernel name."""
    from torch._inductor.codegen.triton import TritonScheduling
    from torch._inductor.utils import Placeholder

    define_kernel, sources = TritonScheduling.define_kernel, {}

    def record_kernel(scheduling, source: str, *args, **kwargs) -> str:
        name = define_kernel(scheduling, source, *args, **kwargs)
        for placeholder in (Placeholder.KERNEL_NAME, Placeholder.DESCRIPTIVE_NAME):
            source = source.replace(str(placeholder), name)
        sources[name] = source
        return name

    with mock.patch.object(TritonScheduling, "define_kernel", record_kernel):
        launches.planned(module, inputs)
    return sources


def load_autotuner(name: str, source: str):
    """Return Inductor's autotuner for the kernel `name` in `source`. Its `configs` are not yet compiled."""
    from torch._inductor.codecache import PyCodeCache

    with _mock_triton_driver():
        return getattr(PyCodeCache.load(source), name)


@contextmanager
def _mock_triton_driver() -> Iterator[None]:
    from torch._inductor.runtime import triton_helpers

    with launches.mock_h100(), mock.patch.object(triton_helpers, "set_driver_to_gpu"):
        yield


def build_kernel(name: str, source: str) -> KernelBuild:
    """Compile the kernel `name` from `source` in each autotuning configuration, up to the first error."""
    autotuner = load_autotuner(name, source)
    with _mock_triton_driver(), warnings.catch_warnings():
        warnings.filterwarnings("error", "tl.where with a non-boolean condition")
        for config in autotuner.configs:
            try:
                autotuner._precompile_config(config)
            except Exception as error:
                return KernelBuild(
                    name, source, f"{summarize_error(error.__cause__ or error)} ({config.kwargs})"
                )
    return KernelBuild(name, source, None)
