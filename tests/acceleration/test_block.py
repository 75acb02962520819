"""The fused convolution block and its backends match PyTorch's own operators."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from ppl_meta.acceleration.kernels import block_in_torch
from ppl_meta.acceleration.kernels.block import apply_convolution_block
from tests.acceleration.helpers import SIZES, assert_matches_reference, create_operands


@given(SIZES, st.integers(1, 3))
@example((3, 1, 64, 33, 37, 40), 2)  # several image chunks and tile chunks
@example((5, 2, 24, 5, 30, 21), 3)  # several jobs per task
def test_numba_backend_matches_reference_to_second_order(sizes, thread_count):
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        assert_matches_reference(
            lambda *values: apply_convolution_block(*values, kernels=True), create_operands(*sizes), 1e-4
        )
        assert torch.get_num_threads() == thread_count
    finally:
        torch.set_num_threads(previous_thread_count)


@given(SIZES, st.booleans())
def test_torch_backend_matches_reference_to_second_order(sizes, uses_matmul):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(block_in_torch, "_should_use_matmul", lambda *_: uses_matmul)
        assert_matches_reference(
            apply_convolution_block, [value.double() for value in create_operands(*sizes)], 1e-12
        )


@pytest.mark.parametrize("kernels", [False, True])
def test_nan_propagates_only_within_its_task(kernels):
    maps, filters, bias = create_operands(1, 2, 3, 4, 6, 6)
    maps[0, 0, 2, 2] = torch.nan  # the last corner of the first tile's patch
    output = apply_convolution_block(maps, filters, bias, kernels)
    assert output[0, :4, 0, 0].isnan().all() and output[0, 4:].isfinite().all()


def test_backward_saves_no_unpooled_tensor():
    values, saved_sizes = [value.requires_grad_() for value in create_operands(2, 1, 1, 8, 16, 16)], []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_sizes.append(tensor.nbytes) or tensor, lambda tensor: tensor
    ):
        output = apply_convolution_block(*values)
        torch.autograd.grad(output.square().sum(), values, create_graph=True)
    assert max(saved_sizes) == output.nbytes
