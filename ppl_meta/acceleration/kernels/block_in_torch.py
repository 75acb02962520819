"""The three operations of `block.py` in plain PyTorch: the reference, and what Inductor fuses on a GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_meta.acceleration.kernels.convolution import ConvolutionGeometry, compute_missing_operand

RELU_INACTIVE_INDEX = 4
MAX_NARROW_CHANNEL_COUNT, _MATMUL_ALIGNMENT = 3, 8


def _split_pool_corners(maps: Tensor) -> list[Tensor]:
    """Return the corners of each 2×2 tile of `maps`, in row-major order. An odd last row or column is
    dropped.
    """
    halves = slice(0, -1, 2), slice(1, None, 2)
    return [maps[:, :, rows, columns] for rows in halves for columns in halves]


def _scatter_to_argmax(cotangent: Tensor, argmax: Tensor, shape: torch.Size) -> Tensor:
    """Return maps of this `shape` that hold `cotangent` at each tile's `argmax`, and zero elsewhere."""
    corners = torch.arange(4, dtype=argmax.dtype, device=argmax.device).view(2, 1, 2, 1)
    values, indices = (pooled.permute(0, 2, 3, 1)[:, :, None, :, None] for pooled in (cotangent, argmax))
    scattered = values.where(indices == corners, 0).flatten(3, 4).flatten(1, 2)
    return F.pad(scattered, (0, 0, 0, shape[3] % 2, 0, shape[2] % 2)).permute(0, 3, 1, 2)


def _compute_max_and_argmax(unpooled: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maximum of each 2×2 tile of `unpooled`, and the index of its corner."""
    a, b, c, d = _split_pool_corners(unpooled)
    top, bottom = torch.maximum(a, b), torch.maximum(c, d)
    return torch.maximum(top, bottom), ((d > c).byte() + 2).where(bottom > top, (b > a).byte())


def _gather_at_argmax(unpooled: Tensor, argmax: Tensor) -> Tensor:
    a, b, c, d = _split_pool_corners(unpooled)
    return a.where(argmax == 0, b).where(argmax < 2, c.where(argmax == 2, d))


class _MaxPool2x2(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, unpooled: Tensor) -> Tensor:
        maximum, argmax = _compute_max_and_argmax(unpooled)
        ctx.shape = unpooled.shape
        ctx.save_for_backward(argmax)
        return maximum

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return _MaxUnpool2x2.apply(cotangent, *ctx.saved_tensors, ctx.shape)


class _MaxUnpool2x2(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cotangent: Tensor, argmax: Tensor, shape: torch.Size) -> Tensor:
        ctx.save_for_backward(argmax)
        return _scatter_to_argmax(cotangent, argmax, shape)

    @staticmethod
    def backward(ctx: Any, unpooled: Tensor) -> tuple[Tensor, None, None]:
        return _gather_at_argmax(unpooled, *ctx.saved_tensors), None, None


def max_pool_with_uint8_indices(unpooled: Tensor) -> Tensor:
    """Apply 2×2 max-pooling to `unpooled`, with uint8 indices and elementwise derivatives that fuse."""
    return _MaxPool2x2.apply(unpooled)


def _should_use_matmul(maps: Tensor, tasks: int) -> bool:
    """Return whether `maps` is on a GPU and has few channels per task, for which cuDNN is slow."""
    return maps.device.type != "cpu" and tasks > 1 and maps.shape[1] <= MAX_NARROW_CHANNEL_COUNT * tasks


def extract_patches(maps: Tensor, tasks: int) -> Tensor:
    """Return the 3×3 patch at each pixel of `maps`, as [image, task, pixel, channel × 9]."""
    windows = F.pad(maps, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1).unflatten(1, (tasks, -1))
    return windows.permute(0, 1, 3, 4, 2, 5, 6).flatten(4).flatten(2, 3)


def _pad_to_alignment(values: Tensor) -> Tensor:
    return F.pad(values, (0, -values.shape[-1] % _MATMUL_ALIGNMENT))


def _create_geometry(maps: torch.Size, outputs: int, tasks: int) -> ConvolutionGeometry:
    return ConvolutionGeometry(maps, torch.Size([outputs, maps[1] // tasks, 3, 3]), tasks, 1)


def forward(maps: Tensor, filters: Tensor, bias: Tensor, argmax: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the pooled maps and their argmax. If `argmax` is given, it selects the corners."""
    tasks, filters = len(filters), filters.to(maps.dtype)
    if _should_use_matmul(maps, tasks):
        products = _pad_to_alignment(extract_patches(maps, tasks)) @ _pad_to_alignment(filters.flatten(2)).mT
        unpooled = products.transpose(1, 2).reshape(len(maps), *maps.shape[2:], -1).permute(0, 3, 1, 2)
    else:
        unpooled = compute_missing_operand(
            _create_geometry(maps.shape, bias.numel(), tasks), maps, filters.flatten(0, 1), None
        )
    bias = bias.reshape(-1, 1, 1)
    if argmax is None:
        maximum, corner = _compute_max_and_argmax(unpooled)
        maximum = maximum + bias
        return maximum.relu().to(maps.dtype), corner.masked_fill(maximum <= 0, RELU_INACTIVE_INDEX)
    pooled = (_gather_at_argmax(unpooled, argmax) + bias).where(argmax != RELU_INACTIVE_INDEX, 0)
    return pooled.to(maps.dtype), argmax


def compute_filter_gradients(
    maps: Tensor, cotangent: Tensor, argmax: Tensor, shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the filters, of this `shape`, and of the bias, given the pooled `cotangent`."""
    tasks = shape[0]
    unpooled = _scatter_to_argmax(cotangent, argmax, maps.shape)
    accumulation_dtype = torch.promote_types(maps.dtype, torch.float32)
    geometry = _create_geometry(maps.shape, unpooled.shape[1], tasks)
    if _should_use_matmul(maps, tasks):
        per_image = unpooled.flatten(2).unflatten(1, (tasks, -1)) @ _pad_to_alignment(
            extract_patches(maps, tasks)
        )
        filters = per_image.sum(0, dtype=accumulation_dtype)[..., : geometry.filter_shape[1:].numel()]
    else:
        filters = compute_missing_operand(geometry, maps, None, unpooled).to(accumulation_dtype)
    bias = cotangent.where(argmax != RELU_INACTIVE_INDEX, 0).sum((0, 2, 3), dtype=accumulation_dtype)
    return filters.reshape(shape), bias.view(tasks, -1)


def compute_input_gradient(filters: Tensor, cotangent: Tensor, argmax: Tensor, shape: torch.Size) -> Tensor:
    """Return the gradient of the maps, of this `shape`, given the pooled `cotangent`."""
    geometry, stacked = _create_geometry(shape, cotangent.shape[1], len(filters)), filters.flatten(0, 1)
    return compute_missing_operand(
        geometry, None, stacked.to(cotangent.dtype), _scatter_to_argmax(cotangent, argmax, shape)
    )
