"""Convolution with one filter bank per task has exact derivatives."""

import torch
import torch.nn.functional as F
from hypothesis import example, given

from ppl_meta.acceleration.kernels.convolution import convolve_per_task
from tests.acceleration.helpers import SIZES, assert_matches_reference, create_operands
from tests.helpers import create_generator


def test_convolve_per_task_passes_gradcheck_and_gradgradcheck():
    maps, filters = (
        torch.randn(shape, generator=create_generator(0), dtype=torch.float64, requires_grad=True)
        for shape in ((2, 4, 3, 3), (2, 3, 2, 3, 3))
    )
    assert torch.autograd.gradcheck(convolve_per_task, (maps, filters))
    assert torch.autograd.gradgradcheck(convolve_per_task, (maps, filters))


@given(SIZES)
@example((3, 2, 64, 32, 37, 40))
def test_numba_convolution_matches_reference_to_second_order(sizes):
    def block(maps, filters, bias):
        return F.max_pool2d((convolve_per_task(maps, filters, True) + bias.view(-1, 1, 1)).relu(), 2)

    assert_matches_reference(block, create_operands(*sizes), 1e-4)
