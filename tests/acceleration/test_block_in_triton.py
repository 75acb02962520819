"""The first block's Triton kernels, without a GPU: run by Triton's interpreter, and compiled for two GPUs."""

import os
import subprocess
import sys

import pytest
import torch

from ppl_meta import InnerLoop
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.kernels import backends
from ppl_meta.acceleration.kernels.block import apply_convolution_block
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.training.step import compute_meta_gradient
from tests.acceleration.helpers import assert_matches_reference, create_operands
from tests.helpers import build_float64_learner, sample_toy_episode

triton = pytest.importorskip("triton")

from ppl_meta.acceleration.kernels import block_in_triton, first_block  # noqa: E402

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if IS_INTERPRETED else "cuda")
requires_kernels = pytest.mark.skipif(
    not (IS_INTERPRETED or torch.cuda.is_available()),
    reason="test_triton_interpreter_passes_kernel_tests runs this",
)


def apply_triton_block(maps, filters, bias):
    return apply_convolution_block(block_in_triton.pack_images(maps, len(filters)), filters, bias)


@pytest.fixture
def disable_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@requires_kernels
@pytest.mark.parametrize(
    "sizes",  # images, tasks, input channels, output channels, height, width
    [(3, 2, 3, 64, 12, 8), (2, 3, 1, 5, 7, 9), (1, 1, 3, 70, 2, 3), (5, 1, 2, 16, 13, 14)],
)
def test_kernels_match_reference_to_second_order(sizes, disable_tf32, monkeypatch):
    # With two programs, each runs several rounds.
    monkeypatch.setattr(block_in_triton, "_PROGRAM_COUNTS", {"forward": 2, "filter_gradient_kernel": 2})
    assert_matches_reference(
        apply_triton_block, [value.to(DEVICE) for value in create_operands(*sizes)], 1e-4
    )


@requires_kernels
def test_kernels_support_half_precision():
    half_dtype = (
        torch.float16 if IS_INTERPRETED else torch.bfloat16
    )  # the interpreter cannot multiply bfloat16
    maps, filters, bias = (
        value.to(DEVICE, half_dtype).float() for value in create_operands(2, 2, 3, 64, 8, 10)
    )
    filters.requires_grad_()
    actual = apply_triton_block(maps.to(half_dtype), filters, bias)
    expected = apply_convolution_block(maps, filters, bias)
    assert actual.dtype == half_dtype
    torch.testing.assert_close(actual.float(), expected, rtol=0.01, atol=0.01)
    gradients = [
        torch.autograd.grad(output.float().square().sum(), filters)[0] for output in (actual, expected)
    ]
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()


@requires_kernels
def test_kernels_propagate_nan_only_within_its_task():
    maps, filters, bias = (value.to(DEVICE) for value in create_operands(1, 2, 3, 4, 6, 6))
    maps[0, 0, 2, 2] = torch.nan
    output = apply_triton_block(maps, filters, bias)
    assert output[0, :4, 0, 0].isnan().all() and output[0, 4:].isfinite().all()


@requires_kernels
def test_kernels_match_eager_meta_gradient_when_traced(disable_tf32):
    learner = build_float64_learner(inner=InnerLoop(2, 0.01), normalisation="support").to(
        DEVICE, torch.float32
    )
    episode = sample_toy_episode(2, 1, 1, 1, dtype=torch.float32, device=DEVICE)
    execution = TracedExecution(kernels=True)
    actual, expected = (
        compute_meta_gradient(learner, episode, mode) for mode in (execution, Execution(kernels=False))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    graphs = [
        stage.graph.to_json() for recording, _ in execution.recordings.values() for stage in recording.stages
    ]
    assert not execution.fallback_reasons and all(
        any(name in text for text in graphs) for name in ("choose_", "select_", "_sums")
    )


@requires_kernels
def test_kernels_fall_back_to_pytorch_on_failure(monkeypatch, caplog):
    monkeypatch.setattr(backends, "triton_failures", {})
    monkeypatch.setattr(block_in_triton, "_launch_kernel", lambda *_, **__: 1 / 0)
    maps, filters, _ = (value.to(DEVICE) for value in create_operands(1, 1, 3, 7, 10, 10))
    assert backends.get_triton_backend(True, maps, filters.shape) is None
    assert backends.get_backend_name(True, maps.device) != "Triton" and "ZeroDivisionError" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(IS_INTERPRETED, reason="already in the interpreter")
def test_triton_interpreter_passes_kernel_tests():
    """Triton reads TRITON_INTERPRET on import, so the kernel tests run in a subprocess."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "test_kernels"]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout


@pytest.mark.skipif(IS_INTERPRETED, reason="the interpreter builds nothing")
@pytest.mark.parametrize(
    ("capability", "dtype", "channels", "image_size", "width"),
    [
        (90, torch.bfloat16, 3, 84, 64),
        (80, torch.bfloat16, 1, 28, 64),
        (90, torch.float32, 1, 27, 20),
        (80, torch.float32, 3, 84, 64),
    ],
)
def test_triton_compiles_for_gpu_targets(capability, dtype, channels, image_size, width):
    from triton.backends.compiler import GPUTarget

    images = block_in_triton.pack_images(
        torch.empty(25, 4 * channels, image_size, image_size, dtype=dtype, device="meta"), 4
    )
    pointer_type = "*bf16" if dtype == torch.bfloat16 else "*fp32"
    types = {"argmax": "*u8", "bias": "*fp32", "sums": "*fp32", "total": "i32", "rounds": "i32"}
    for name, flags in (
        ("forward", {"GIVEN": False}),
        ("forward", {"GIVEN": True}),
        ("filter_gradient_kernel", {}),
    ):
        kernel = getattr(first_block, name)
        arguments = block_in_triton.get_launch_config(name, images, width)[1] | flags
        constants = {key: value for key, value in arguments.items() if key.isupper()}
        signature = {
            key: "constexpr" if key in constants else types.get(key, pointer_type) for key in kernel.arg_names
        }
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, type_name in enumerate(signature.values())
            if "*" in type_name
        }
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32))
        assert ("wgmma" if capability == 90 and channels == 3 else "mma") in compiled.asm["ptx"]
        assert compiled.metadata.shared <= 99 * 1024  # the shared memory of a consumer GPU
