"""Capturing a training step as a CUDA graph."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from ppl_meta.acceleration.compiler import Compiler
from ppl_meta.acceleration.cuda_graph import WARMUP_CALL_COUNT, CudaGraphRunner
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from tests.acceleration.helpers import create_training_step, requires_gpu
from tests.helpers import (
    clone_state,
)


def test_failed_capture_skips_no_step(monkeypatch):
    """CUDA is mocked, so that the step raises while it is being captured."""
    calls, cuda = [], mock.MagicMock()
    cuda.stream.return_value = cuda.device.return_value = nullcontext()
    cuda.graph.side_effect = lambda *_: mock.patch.object(step, "step_function", lambda: 1 / 0)
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", mock.Mock(), raising=False)
    step = CudaGraphRunner(lambda: calls.append(1), torch.device("cuda", 0), lambda: True)
    for _ in range(WARMUP_CALL_COUNT + 3):
        step()
    assert (
        len(calls) == WARMUP_CALL_COUNT + 3
        and step.graph is None
        and "ZeroDivisionError" in step.failure_reason
    )


@requires_gpu
def test_failed_capture_leaves_gpu_usable():
    device = torch.device("cuda", 0)
    total = torch.zeros((), device=device)
    uncapturable = CudaGraphRunner(
        lambda: total.add_(1 + 0 * torch.rand((), device=device).item()), device, lambda: True
    )
    capturable = CudaGraphRunner(
        lambda: total.add_(1 + 0 * torch.rand((), device=device)), device, lambda: True
    )
    for step in (uncapturable, capturable):
        for _ in range(WARMUP_CALL_COUNT + 3):
            step()
    assert (
        total == 2 * (WARMUP_CALL_COUNT + 3) and uncapturable.failure_reason and capturable.graph is not None
    )


@requires_gpu
@pytest.mark.parametrize("fuse", [False, True])
def test_captured_step_matches_eager_step(fuse):
    device = torch.device("cuda", 0)
    replayed = create_training_step(TracedExecution(compiler=Compiler() if fuse else None), device)
    eager = create_training_step(Execution(), device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(8):
            replayed()
            eager()
            assert replayed.pop_metrics() == pytest.approx(eager.pop_metrics(), rel=0.02)
    assert replayed._phases[0].graph is not None
    torch.testing.assert_close(
        clone_state(replayed.learner), clone_state(eager.learner), rtol=0.02, atol=0.01
    )
