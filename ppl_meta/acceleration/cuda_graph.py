"""Replay a whole training step as one CUDA graph."""

import logging
from collections.abc import Callable
from contextlib import suppress

import torch

from ppl_meta.errors import summarize_error
from ppl_meta.utils import torch_private

log = logging.getLogger("ppl_meta")

WARMUP_CALL_COUNT = 3


class CudaGraphRunner:
    """Runs `work` exactly once per call, from a CUDA graph after the warm-up calls.

    The warm-up calls run on a side stream, as capture requires: they record regions, tune cuDNN and create
    the optimiser's state. Capture executes nothing, so if it fails, no step is lost and `work` runs directly.

    Args:
        work: The step. It must keep its state in tensors that it updates in place.
        device: The CUDA device.
        capturable: Returns whether to attempt the capture, after the warm-up.
    """

    def __init__(
        self, work: Callable[[], None], device: torch.device, capturable: Callable[[], bool]
    ) -> None:
        self.step_function, self.device, self.can_capture = work, device, capturable
        # A graph uses the cuBLAS workspace of its capture stream, so concurrent graphs must not share one.
        # New streams come from a small pool, whereas the current streams of concurrent runs are distinct.
        stream = torch.cuda.current_stream(device)
        self.stream = torch.cuda.Stream(device) if stream == torch.cuda.default_stream(device) else stream
        self.failure_reason: str | None = None
        self.release_graph()

    def release_graph(self) -> None:
        """Free the graph's memory. The next calls warm up and capture again."""
        self.graph: torch.cuda.CUDAGraph | None = None
        self.call_count = 0

    def __call__(self) -> None:
        self.call_count += 1
        with torch.cuda.device(self.device):
            if self.call_count <= WARMUP_CALL_COUNT:
                self._run_warmup_call()
                return
            if self.call_count == WARMUP_CALL_COUNT + 1 and self.can_capture():
                self._capture_graph()
            if self.graph is None:
                self.step_function()
            else:
                self.graph.replay()

    def _run_warmup_call(self) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.step_function()
        torch.cuda.current_stream().wait_stream(self.stream)

    def _capture_graph(self) -> None:
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        try:
            # The outer block restores the stream, which a failed capture does not.
            with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, pool, self.stream):
                self.step_function()
        except Exception as error:
            self.failure_reason = (
                f"the step cannot be captured as a CUDA graph ({summarize_error(error.__context__ or error)})"
            )
            log.warning("Each kernel is launched from Python, as %s", self.failure_reason)
            self._reset_capture_state(pool)
        else:
            self.graph, self.failure_reason = graph, None

    def _reset_capture_state(self, pool: tuple[int, int]) -> None:
        """Reset the allocator's `pool` and the random generator, which a failed capture leaves in capture
        mode.
        """
        with suppress(RuntimeError, torch_private.PrivateApiError):  # allocation may have ended already
            torch_private.end_allocate_to_pool(self.device.index, pool)
        self.stream = torch.cuda.Stream(self.device)
        generator = torch.cuda.default_generators[self.device.index]
        generator.graphsafe_set_state(generator.clone_state())
