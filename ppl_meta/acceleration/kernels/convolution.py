"""Convolution with one filter bank per task, fast to every order of derivative.

PyTorch's double backward of a grouped convolution loops over the groups. But ⟨conv(maps, filters), output⟩
is linear in each of its three operands, so every derivative of any order is "given two operands, compute
the third", and each of those is one library call.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_meta.acceleration.kernels.devices import get_numba_backend

_INPUT_INDEX, _FILTERS_INDEX, _OUTPUT_INDEX = range(3)


class ConvolutionGeometry(NamedTuple):
    input_shape: torch.Size
    filter_shape: torch.Size
    groups: int
    padding: int
    use_kernels: bool = False


def _to_channels_last(values: Tensor) -> Tensor:
    return values.contiguous(memory_format=torch.channels_last)


def compute_missing_operand(geometry: ConvolutionGeometry, *operands: Tensor | None) -> Tensor:
    """Compute the one of `operands` (maps, filters, output) that is None, for this `geometry`."""
    missing_index = [operand is None for operand in operands].index(True)
    dense: list[Any] = [operand if operand is None else _to_channels_last(operand) for operand in operands]
    backend = get_numba_backend(geometry.use_kernels and geometry.padding == 1, dense[missing_index - 1])
    if missing_index == _INPUT_INDEX and (
        backend or (geometry.groups > 1 and not dense[_OUTPUT_INDEX].is_cpu)
    ):
        # As a forward convolution: cuDNN's own gradient is three times slower on groups.
        transposed_filters = (
            dense[_FILTERS_INDEX].unflatten(0, (geometry.groups, -1)).transpose(1, 2).flip(3, 4).flatten(0, 1)
        )
        return compute_missing_operand(geometry, dense[_OUTPUT_INDEX], transposed_filters, None)
    if backend and missing_index == _FILTERS_INDEX:
        return backend.compute_dense_filter_gradient(
            dense[_INPUT_INDEX], dense[_OUTPUT_INDEX], geometry.groups
        )
    if backend:
        return backend.compute_convolution(
            dense[_INPUT_INDEX], dense[_FILTERS_INDEX].unflatten(0, (geometry.groups, -1))
        )
    if missing_index == _OUTPUT_INDEX:
        return F.conv2d(
            dense[_INPUT_INDEX], dense[_FILTERS_INDEX], padding=geometry.padding, groups=geometry.groups
        )
    output = dense[_OUTPUT_INDEX]
    shape = geometry.input_shape if missing_index == _INPUT_INDEX else geometry.filter_shape
    _, channels, height, width = shape  # only its shape and layout are read
    strides = height * width * channels, 1, width * channels, channels
    dense[missing_index] = torch.empty_strided(shape, strides, dtype=output.dtype, device=output.device)
    return torch.ops.aten.convolution_backward(
        output,
        dense[_INPUT_INDEX],
        dense[_FILTERS_INDEX],
        bias_sizes=None,
        stride=[1, 1],
        padding=[geometry.padding] * 2,
        dilation=[1, 1],
        transposed=False,
        output_padding=[0, 0],
        groups=geometry.groups,
        output_mask=[missing_index == _INPUT_INDEX, missing_index == _FILTERS_INDEX, False],
    )[missing_index]


class _TrilinearConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, geometry: ConvolutionGeometry, *operands: Any) -> Tensor:
        ctx.geometry, ctx.missing_index = geometry, [operand is None for operand in operands].index(True)
        ctx.save_for_backward(*operands)
        return compute_missing_operand(geometry, *operands)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        operands = list(ctx.saved_tensors)
        operands[ctx.missing_index] = cotangent
        gradients = (
            _TrilinearConvolution.apply(ctx.geometry, *operands[:index], None, *operands[index + 1 :])
            if needs_grad
            else None
            for index, needs_grad in enumerate(ctx.needs_input_grad[1:])
        )
        return None, *gradients


def convolve_per_task(maps: Tensor, filters: Tensor, kernels: bool = False) -> Tensor:
    """Convolve `maps` [image, task × in, h, w] with odd-sized `filters` [task, out, in, k, k].

    The result is [image, task × out, h, w]. `kernels` permits the Numba backend.
    """
    stacked = _to_channels_last(filters.flatten(0, 1).to(maps.dtype))
    geometry = ConvolutionGeometry(maps.shape, stacked.shape, len(filters), filters.shape[-1] // 2, kernels)
    return _TrilinearConvolution.apply(geometry, _to_channels_last(maps), stacked, None)
