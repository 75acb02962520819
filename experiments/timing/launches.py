"""Count a training step's kernel launches and bytes as on an H100, with no GPU.

The step runs on the meta device. Inductor plans each stage for a mock H100, and stops before it would
build anything. A library call counts as one launch, though cuDNN and cuBLAS sometimes make two.
"""

import json
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from torch._prims_common import suggest_memory_format
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ppl_meta.acceleration import inductor
from ppl_meta.acceleration.compiler import Compiler
from ppl_meta.acceleration.graph import SerializedGraph
from ppl_meta.acceleration.traced_execution import TracedExecution

META = torch.device("meta")
LAUNCH_KINDS = "fused", "library", "eager"
_H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_multiprocessor=233472,
    shared_memory_per_block_optin=232448,
    L2_cache_size=50 * 2**20,
    total_memory=80 * 2**30,
    warp_size=32,
    gcnArchName="",
)
_NO_LAUNCH_PREFIXES = ("empty", "new_empty", "detach", "_unsafe_view", "_record_function")


class Launch(NamedTuple):
    """A kernel launch of one of `LAUNCH_KINDS`, with the number of `bytes` that it reads and writes."""

    kind: str
    name: str
    bytes: int


def _get_cudnn_memory_format(inputs: torch.Tensor, filters: torch.Tensor) -> torch.memory_format:
    is_channels_last = torch.channels_last in map(suggest_memory_format, (inputs, filters))
    return torch.channels_last if is_channels_last else torch.contiguous_format


class _RedirectToCpuMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs or {}))
        return func(*args, **kwargs)


class _MetaAutocastMode(TorchFunctionMode):
    """Emulates autocast for convolutions, because the meta device does not support it."""

    def __init__(self, device: str, dtype: torch.dtype, **_) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.conv2d:
            args = tree_map_only(torch.Tensor, lambda value: value.to(self.dtype), args)
        return func(*args, **(kwargs or {}))


@contextmanager
def mock_h100() -> Iterator[None]:
    """Patch PyTorch so that Inductor generates code for an H100 without a CUDA device."""
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import utils
    from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder

    fold = UniformValueConstantFolder.run

    def fold_on_cpu(constant_folder):
        with _RedirectToCpuMode():
            return fold(constant_folder)

    def get_properties(*_):
        return _H100

    with ExitStack() as stack:
        for owner, name, replacement in [
            (torch.cuda, "get_device_properties", get_properties),
            (torch.cuda, "get_device_capability", lambda *_: (9, 0)),
            (torch.cuda, "current_device", lambda: 0),
            (torch.cuda, "_lazy_init", lambda: None),
            (torch.cuda, "is_bf16_supported", lambda *_, **__: True),
            (CudaInterface, "is_bf16_supported", staticmethod(lambda *_, **__: True)),
            (CudaInterface, "get_device_properties", staticmethod(get_properties)),
            (CudaInterface.Worker, "get_device_properties", staticmethod(get_properties)),
            (torch._inductor.scheduler, "has_triton", lambda: True),
            (torch.utils._triton, "triton_hash_with_backend", lambda: "none"),
            (
                torch._C,
                "_conv_determine_backend_memory_format",
                lambda a, b, _: _get_cudnn_memory_format(a, b),
            ),
            (UniformValueConstantFolder, "run", fold_on_cpu),
            (utils, "get_gpu_type", lambda: "cuda"),
        ]:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


class _StopCompilation(BaseException):
    """Carries the launches and the source out of Inductor, before it builds anything."""


def planned(module: torch.fx.GraphModule, inputs: list) -> tuple[list[Launch], str]:
    """Return Inductor's launches and generated source for `module`, given the layouts of its `inputs`."""
    from torch._inductor import compile_fx, graph, scheduler
    from torch._subclasses import FakeTensorMode

    def collect_launches(lowering: graph.GraphLowering) -> None:
        source, launches = lowering.codegen()[0].value, []
        for node in lowering.scheduler.nodes:
            if not isinstance(node, scheduler.NopKernelSchedulerNode) and not _is_bookkeeping_node(node):
                kind = "library" if node.is_extern() else "fused"
                origins = {str(o.target) for part in node.get_nodes() for o in part.node.get_origins()}
                name = getattr(node.node, "python_kernel_name", None) if node.is_extern() else None
                launches.append(Launch(kind, name or " ".join(sorted(origins)), _count_bytes(node)))
        raise _StopCompilation(launches, source)

    settings = inductor.get_inductor_options() | {"force_disable_caches": True, "compile_threads": 1}
    with mock_h100(), mock.patch.object(graph.GraphLowering, "compile_to_module", collect_launches):
        with FakeTensorMode(shape_env=torch.fx.experimental.symbolic_shapes.ShapeEnv()):
            fake_inputs = [
                torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cuda:0")
                for shape, strides, dtype, _ in inputs
            ]
        try:
            with torch.no_grad(), inductor.patch_codegen():
                compile_fx.compile_fx(module, fake_inputs, config_patches=settings)
        except _StopCompilation as result:
            return result.args
    return [], ""  # the graph contains only views


def _is_bookkeeping_node(node) -> bool:
    return type(node.node).__name__ in ("MultiOutput", "AssertScalar")


def _count_bytes(node) -> int:
    if not node.is_extern():
        return int(node.get_read_write_buffers_sizes())
    buffers = [*node.node.inputs, *(getattr(node.node, "outputs", None) or [node.node])]
    return sum(
        int(buffer.get_numel()) * buffer.get_dtype().itemsize
        for buffer in tree_leaves(buffers)
        if buffer and buffer.has_tensor_output()
    )


class _LaunchCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self.is_paused = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.convolution.default:  # the meta kernel returns channels first
            result = result.contiguous(memory_format=_get_cudnn_memory_format(*args[:2]))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        is_free = (
            func.is_view
            or func.__name__.startswith(_NO_LAUNCH_PREFIXES)
            or not any(map(torch.numel, tensors))
        )
        if not (self.is_paused or is_free):
            self.launches.append(Launch("eager", str(func), sum(tensor.nbytes for tensor in tensors)))
        return result


class _NoOpCompiler(Compiler):
    is_blocking = False

    def submit_graph(self, graph: SerializedGraph) -> Future:
        return Future()


def meta_execution(fused: bool) -> TracedExecution:
    """Return a bfloat16 execution for the meta device. If `fused`, its compiler accepts but never builds."""
    return TracedExecution(torch.bfloat16, _NoOpCompiler() if fused else None, kernels=True)


def record_step(step) -> None:
    """Run `step` once on the meta device, with the layouts and dtypes that it would have on a GPU."""
    with _LaunchCounter(), mock.patch.object(torch, "autocast", _MetaAutocastMode):
        step()


def move_to_cuda(graph: SerializedGraph) -> SerializedGraph:
    return SerializedGraph.from_json_data(json.loads(graph.to_json().replace('"meta"', '"cuda:0"')))


def list_launches(step) -> list[Launch]:
    """Return the launches of one update of `step`, a `TrainingStep` that has a `meta_execution`."""
    counter = _LaunchCounter()

    def run_with_planned_launches(function, launches: list[Launch], *inputs: torch.Tensor):
        counter.launches += launches
        counter.is_paused = True
        results = function(*inputs)
        counter.is_paused = False
        return results

    record_step(step)
    for recording, _ in filter(None, step.execution.recordings.values() if step.execution.compiler else ()):
        for stage in recording.stages:
            cuda_graph = move_to_cuda(stage.graph)
            stage.forward_function = partial(
                run_with_planned_launches,
                stage.forward_function,
                planned(cuda_graph.to_graph_module(for_fusion=True), cuda_graph.input_layouts)[0],
            )
    with counter:
        step()
    return counter.launches


def counted(workload, fused: bool) -> dict:
    """Return the launch counts and memory traffic of one step of `workload`, with Inductor if `fused`."""
    launches = list_launches(workload.create_step(META, meta_execution(fused)))
    return {
        "launches": len(launches),
        **{kind: sum(launch.kind == kind for launch in launches) for kind in LAUNCH_KINDS},
        "gigabytes": round(sum(launch.bytes for launch in launches) / 1e9, 2),
    }
