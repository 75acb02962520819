"""Record a function and its derivatives as plain tensor operations, and verify the recording.

A function that is differentiated twice is used in four rounds, with other work in between:

1. inputs → outputs
2. the outputs' cotangents → the inputs' gradients (the inner step)
3. those gradients' cotangents → the derivative with respect to round 2's cotangents
4. the outputs' cotangents in the meta-gradient → the inputs' meta-gradients

All rounds are traced together and then partitioned, so no round repeats another's work.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_meta.acceleration import cache
from ppl_meta.acceleration.graph import UntraceableError
from ppl_meta.acceleration.kernels.block_in_torch import max_pool_with_uint8_indices
from ppl_meta.acceleration.partition import Stage, Tape, partition_into_stages
from ppl_meta.acceleration.recorder import trace_function
from ppl_meta.acceleration.simplification import simplify_graph
from ppl_meta.utils.linalg import compute_cholesky_or_nan
from ppl_meta.utils.random import fork_seeded_rng

FlatFunction = Callable[[Sequence[Tensor]], Sequence[Tensor]]


@dataclass
class Recording:
    """The stages of a function and of its derivatives, one for each round."""

    stages: list[Stage]
    constants: Tape
    input_gradient_mask: list[bool]
    """For each input, whether it gets a gradient."""
    output_gradient_mask: list[bool]
    """For each output, whether it is differentiable."""
    cotangent_templates: list[Tensor]
    """The differentiable outputs' shapes and dtypes, on the meta device."""
    device: torch.device
    _zero_cotangents: dict[int, Tensor] = field(default_factory=dict)

    def get_zero_cotangent(self, index: int) -> Tensor:
        """Return the zero cotangent of the unused output `index`. It is cached, to save a kernel launch."""
        if index not in self._zero_cotangents:
            self._zero_cotangents[index] = torch.zeros_like(
                self.cotangent_templates[index], device=self.device
            )
        return self._zero_cotangents[index]

    def replay_stages(self, rounds: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """Run every stage on its inputs in `rounds`, and return all their results."""
        tape, outputs = self.constants, []
        for stage, inputs in zip(self.stages, rounds, strict=True):
            results, tape = stage(tape, inputs)
            outputs += results
        return outputs


class _TraceableOpsMode(TorchFunctionMode):
    """Replaces functions with equivalents that can be traced, or that fuse better if `is_fused`."""

    def __init__(self, is_fused: bool) -> None:
        super().__init__()
        self.is_fused = is_fused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):  # these bypass the dispatcher
            raise UntraceableError(f"it reads a tensor's values on the host, with {func.__name__}")
        if func is torch.linalg.cholesky:  # a graph cannot raise, but the training loop notices a NaN
            return compute_cholesky_or_nan(*args, **kwargs)
        if func is F.max_pool2d and self.is_fused and _is_2x2_max_pool(*args, **kwargs):
            return max_pool_with_uint8_indices(args[0])  # PyTorch's would put int64 indices on the tape
        return func(*args, **kwargs)


def _is_2x2_max_pool(maps: Tensor, kernel_size: Any, stride: Any = None, **options: Any) -> bool:
    defaults = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
    return maps.dim() == 4 and kernel_size == 2 and stride in (None, 2) and defaults | options == defaults


def _find_autograd_leaf_ids(outputs: Sequence[Tensor]) -> set[int]:
    """Return the ids of the autograd leaves on which `outputs` depend."""
    leaf_ids, visited = set(map(id, outputs)), set()
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            leaf_ids.add(id(getattr(node, "variable", None)))
            pending += [parent for parent, _ in node.next_functions]
    return leaf_ids


def _compute_vjp(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor], inputs: Sequence[Tensor], create_graph: bool
) -> list[Tensor]:
    """Return the vector-Jacobian product of `outputs` with `cotangents`, for each of `inputs`."""
    pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [torch.zeros_like(value) for value in inputs]
    roots, root_cotangents = zip(*pairs, strict=True)
    return list(
        torch.autograd.grad(roots, inputs, root_cotangents, create_graph=create_graph, materialize_grads=True)
    )


def record_with_derivatives(
    function: FlatFunction, inputs: Sequence[Tensor], order: int, is_fused: bool, cache_path: Path | None
) -> Recording:
    """Trace `function` and its derivatives, and verify the result against eager execution.

    Args:
        function: Maps a sequence of tensors to a sequence of tensors.
        inputs: Example inputs. Derivatives are taken with respect to those that require a gradient.
        order: The highest order of derivative: 0, 1 or 2.
        is_fused: Whether the stages will be compiled.
        cache_path: The file from which a valid recording is loaded, and to which a new one is saved.
    """
    requires_grad = [order > 0 and value.requires_grad for value in inputs]
    gradient_mask, device = requires_grad, inputs[0].device

    def forward(values: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        leaves = [
            value.detach().requires_grad_(flag) for value, flag in zip(values, requires_grad, strict=True)
        ]
        with _TraceableOpsMode(is_fused):
            results = list(function(leaves))
        return leaves, results if order else [result.detach() for result in results]

    def run_all_rounds(*flat: Tensor) -> list[Tensor]:
        remaining = iter(flat)
        rounds = [[next(remaining) for _ in part] for part in example]
        leaves, results = forward(rounds[0])
        leaves = list(compress(leaves, gradient_mask))
        differentiable_outputs = [result for result in results if result.requires_grad]
        if len(rounds) > 1:
            cotangents = [value.detach().requires_grad_(len(rounds) > 2) for value in rounds[1]]
            gradients = _compute_vjp(differentiable_outputs, cotangents, leaves, create_graph=len(rounds) > 2)
            results += gradients
        if len(rounds) > 2:
            results += _compute_vjp(
                gradients + differentiable_outputs,
                rounds[2] + rounds[3],
                cotangents + leaves,
                create_graph=False,
            )
        return [result.detach().contiguous() for result in results]

    def verify_recording(recording: Recording) -> Recording:
        """Return `recording` if it matches on perturbed inputs, which exposes any value baked into it."""
        if device.type != "meta":
            perturbed = [[_perturb_tensor(value) for value in part] for part in example]
            with fork_seeded_rng(1, device):
                expected = run_all_rounds(*_flatten_rounds(perturbed))
            with fork_seeded_rng(1, device), torch.no_grad():
                _require_outputs_close(recording.replay_stages(perturbed), expected)
        return recording

    with torch.enable_grad(), fork_seeded_rng(0, device), _use_deterministic_cudnn():
        example = [[_clone_contiguous(value) for value in inputs]]
        leaves, outputs = forward(example[0])
        differentiable_outputs = [output for output in outputs if output.requires_grad]
        leaf_ids = _find_autograd_leaf_ids(differentiable_outputs)
        gradient_mask = [id(leaf) in leaf_ids for leaf in leaves]
        leaves = list(compress(leaves, gradient_mask))
        shapes = [differentiable_outputs, leaves, differentiable_outputs][: 2 * order - 1] if leaves else []
        example += [[torch.randn_like(_clone_contiguous(value)) for value in part] for part in shapes]
        counts = [len(outputs), len(leaves), len(differentiable_outputs), len(leaves)][: len(example)]
        cotangent_templates = [
            torch.empty(output.shape, dtype=output.dtype, device="meta") for output in differentiable_outputs
        ]
        metadata = gradient_mask, [output.requires_grad for output in outputs], cotangent_templates, device
        del leaves, outputs, differentiable_outputs, shapes

        if cache_path and (stages := cache.load_stages(cache_path)):
            with suppress(UntraceableError, LookupError, TypeError, ValueError, RuntimeError):
                return verify_recording(Recording(stages, {}, *metadata))
        trace = trace_function(run_all_rounds, _flatten_rounds(example))
        simplify_graph(trace.graph)
        stages, constants = partition_into_stages(trace, list(map(len, example)), counts)
        recording = verify_recording(Recording(stages, constants, *metadata))
    if cache_path and not constants:
        cache.save_stages(cache_path, stages)
    return recording


@contextmanager
def _use_deterministic_cudnn() -> Iterator[None]:
    """Make cuDNN deterministic, as another summation order could change an argmax and fail verification."""
    cudnn = torch.backends.cudnn
    previous, (cudnn.benchmark, cudnn.deterministic) = (cudnn.benchmark, cudnn.deterministic), (False, True)
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = previous


def _clone_contiguous(value: Tensor) -> Tensor:
    return value.detach().clone(memory_format=torch.contiguous_format)


def _flatten_rounds(rounds: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [value for part in rounds for value in part]


def _perturb_tensor(value: Tensor) -> Tensor:
    """Return `value` with noise that keeps its sign, or for indices and masks with its tasks rotated."""
    if not value.is_floating_point():
        return value.roll(1, 0) if value.dim() else value
    return value * (0.9 + 0.2 * torch.rand_like(value)) + 0.01 * torch.rand_like(value) * (value >= 0)


def _require_outputs_close(replayed: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    pairs = [
        (actual.double(), reference.double()) for actual, reference in zip(replayed, expected, strict=True)
    ]
    if not all(reference.isfinite().all() for _, reference in pairs):
        raise UntraceableError("its values are not finite, so its trace cannot be checked")
    # Both sides run the same kernels, but on a GPU those sum in no fixed order, and may round to bfloat16.
    tolerance = 2e-2 if expected[0].is_cuda else 1e-4
    floor = 1e-3 * max(float(reference.norm()) for _, reference in pairs)
    if not all(
        (actual - reference).norm() <= tolerance * (reference.norm() + floor) for actual, reference in pairs
    ):
        raise UntraceableError("its trace gives other results than the function on new inputs")
