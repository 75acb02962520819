"""Runs each region of a method from a recording, inside ordinary autograd.

`higher` and the meta-gradient see a region as one differentiable operation. A region is recorded once for
each shape, so compile time does not grow with the inner steps.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from ppl_meta.acceleration import cache, inductor
from ppl_meta.acceleration.autograd_function import apply_recording
from ppl_meta.acceleration.compiler import Compiler
from ppl_meta.acceleration.execution import Execution, Region, Result
from ppl_meta.acceleration.partition import Stage
from ppl_meta.acceleration.tracing import Recording, record_with_derivatives
from ppl_meta.errors import PplMetaError, summarize_error
from ppl_meta.utils import torch_private

log = logging.getLogger("ppl_meta")


class TracedExecution(Execution):
    """Replays recorded regions. With a `compiler`, their stages are also compiled.

    A region that calls others is recorded whole. If that fails it runs eagerly, and they are recorded.
    """

    def __init__(
        self,
        convolution_dtype: torch.dtype | None = None,
        compiler: Compiler | None = None,
        kernels: bool = False,  # Triton's kernels can be traced, but Numba's cannot
    ) -> None:
        super().__init__(convolution_dtype, kernels)
        self.compiler, self.mode = compiler, "compiled" if compiler else "traced"
        self.recordings: dict[Hashable, tuple[Recording, Any] | None] = {}
        self.is_fully_traced = True
        """False once a region that calls no other has had to run eagerly."""
        self.fused_stage_count = 0
        self._pending_stages: list[tuple[str, Stage, list[Tensor], Future[Path]]] = []
        self._nested_call_count: int | None = None  # counted while a region is being recorded

    @property
    def is_compiling(self) -> bool:
        return bool(self._pending_stages)

    def __call__(self, region: Region, *, order: int = 1) -> Region:
        return cast(Region, partial(self._call_region, region, order))

    def _call_region(self, region: Callable[..., Result], order: int, *args: Any) -> Result:
        if self._nested_call_count is not None:
            self._nested_call_count += 1
            return region(*args)
        try:
            leaves, tree_spec = torch_private.tree_flatten(args)
        except torch_private.PrivateApiError as error:
            return self._fall_back_to_eager(region, args, str(error), False)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            order = 0
        signature = tuple(
            (leaf.shape, leaf.dtype, leaf.device, order and leaf.requires_grad)
            if isinstance(leaf, Tensor)
            else leaf
            for leaf in leaves
        )
        key = region, order, repr(tree_spec), signature
        if key not in self.recordings:
            if not all(tensor.is_meta or tensor.isfinite().all() for tensor in tensors):
                return region(*args)  # a trace cannot be verified on non-finite inputs, so retry later
            try:
                self.recordings[key] = self._record_region(key, region, args, tensors, order)
            except _RecordingFailedError as error:
                self.recordings[key] = None
                return self._fall_back_to_eager(region, args, *error.args)
        if (entry := self.recordings[key]) is None:
            return region(*args)
        recording, template = entry
        return _replace_tensor_leaves(template, apply_recording(recording, tensors))

    def _record_region(
        self, key: Hashable, region: Callable[..., Any], args: Any, tensors: list[Tensor], order: int
    ) -> tuple[Recording, Any]:
        template = None

        def call_with_flat_inputs(values: Sequence[Tensor]) -> list[Tensor]:
            nonlocal template
            result = region(*_replace_tensor_leaves(args, values))
            template = torch_private.tree_map_only(Tensor, lambda _: _TENSOR_PLACEHOLDER, result)
            return [leaf for leaf in torch_private.tree_flatten(result)[0] if isinstance(leaf, Tensor)]

        cache_path, self._nested_call_count = cache.get_recording_path(key, self, tensors[0].device), 0
        try:
            recording = record_with_derivatives(
                call_with_flat_inputs, tensors, order, self.compiler is not None, cache_path
            )
        except (PplMetaError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise _RecordingFailedError(
                summarize_error(error).removeprefix("UntraceableError: "), bool(self._nested_call_count)
            ) from None
        finally:
            self._nested_call_count = None
        if self.compiler:
            constants = [leaf for leaf in torch_private.tree_flatten(args)[0] if not isinstance(leaf, Tensor)]
            scalars = {value for leaf in constants for value in self.runtime_scalars.get(leaf, ())}
            self._submit_stages(self.compiler, region.__qualname__, recording, scalars)
        return recording, template

    def _submit_stages(
        self, compiler: Compiler, name: str, recording: Recording, scalars: set[float]
    ) -> None:
        """Submit the stages of `recording`, of the region `name`, to `compiler`, with `scalars` as inputs."""
        if compiler.is_blocking:
            log.info("Compiling %s", name)
        try:
            for stage in filter(Stage.has_computation, recording.stages):
                graph, scalar_inputs = stage.graph.lift_scalars(scalars)
                self._pending_stages.append((name, stage, scalar_inputs, compiler.submit_graph(graph)))
        except torch_private.PrivateApiError as error:
            self._report_fallback(f"{name} runs unfused, as it cannot be compiled ({error})")
        if compiler.is_blocking:
            self.load_compiled_stages()

    def _fall_back_to_eager(
        self, region: Callable[..., Result], args: Any, reason: str, has_nested_regions: bool
    ) -> Result:
        """Return `region(*args)`, and report the `reason` that the region cannot be traced."""
        result = region(*args)  # first, so that the message names the innermost untraceable region
        if self.is_fully_traced:  # one part often fails in several regions
            fallback = "is recorded in parts" if has_nested_regions else "runs eagerly"
            self._report_fallback(f"{region.__qualname__} {fallback}, as it cannot be traced ({reason})")
        self.is_fully_traced &= has_nested_regions
        return result

    def load_compiled_stages(self) -> bool:
        """Switch to the compiled stages if all have finished, and return whether they had."""
        if not (self._pending_stages and all(future.done() for *_, future in self._pending_stages)):
            return False
        finished, self._pending_stages = self._pending_stages, []
        for name, stage, scalar_inputs, future in finished:
            try:
                stage.forward_function = partial(inductor.load_artifact(future.result()), *scalar_inputs)
                self.fused_stage_count += 1
            except (inductor.CompileError, OSError) as error:
                self._report_fallback(
                    f"{name} has a stage that runs unfused, as it cannot be compiled ({error})"
                )
        return True

    def _report_fallback(self, reason: str) -> None:
        if reason not in self.fallback_reasons:
            self.fallback_reasons.append(reason)
            log.warning("%s", reason)

    def close(self) -> None:
        if self.compiler:
            self.compiler.close()


class _RecordingFailedError(Exception):
    pass


_TENSOR_PLACEHOLDER = torch.empty(0)


def _replace_tensor_leaves(template: Any, tensors: Sequence[Tensor]) -> Any:
    """Return the pytree `template` with its tensors replaced by `tensors`, in order."""
    remaining = iter(tensors)
    return torch_private.tree_map_only(Tensor, lambda _: next(remaining), template)
