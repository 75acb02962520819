"""The three operations of `block.py` for images of 1 to 3 channels, in the layout of `pack_images`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, knobs, next_power_of_2
from triton.language import constexpr

from ppl_meta.acceleration.kernels import block_in_torch, first_block

_BLOCK_SIZE = 64  # pooled pixels in each matrix product
# 8 and 2 programs for each multiprocessor of an H100.
_PROGRAM_COUNTS = {"forward": 1056, "filter_gradient_kernel": 264}


def pack_images(maps: Tensor, tasks: int, last_lane: float = 1.0) -> Tensor:
    """Return `maps` [image, task × channel, h, w] as [image, task, row, column, lane], with a zero border.

    The channels are padded to 2 or 4 lanes with `last_lane`. With ones, the filter gradient of the last lane
    is the bias gradient.
    """
    pixels = maps.unflatten(1, (tasks, -1)).permute(0, 1, 3, 4, 2)
    height, width, channels = pixels.shape[2:]
    padded = F.pad(pixels, (0, (2 if channels == 1 else 4) - channels), value=last_lane)
    return F.pad(padded, (0, 0, 1, 1 - width % 2, 1, 1 - height % 2)).contiguous()


def _allocate_pooled(images: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
    image_count, tasks, rows, columns, _ = images.shape
    return images.new_empty(image_count, rows // 2 - 1, columns // 2 - 1, tasks * outputs, dtype=dtype)


def get_launch_config(
    kernel: str, images: Tensor, outputs: int
) -> tuple[tuple[int, int, int], dict[str, Any]]:
    """Return the grid and non-tensor arguments of `kernel`, for packed `images` and `outputs` channels."""
    image_count, tasks, rows, columns, lanes = images.shape
    height, width = rows // 2 - 1, columns // 2 - 1
    # Wider float32 tiles would not fit the shared memory of consumer cards.
    span = min(max(16, next_power_of_2(outputs)), 128 // images.element_size())
    pixel_count, spans = image_count * height * width, cdiv(outputs, span)
    rounds = cdiv(cdiv(pixel_count, _BLOCK_SIZE), cdiv(_PROGRAM_COUNTS[kernel], tasks * spans))
    allows_tf32 = images.element_size() == 2 or torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return (cdiv(pixel_count, _BLOCK_SIZE * rounds), tasks, spans), {
        "total": pixel_count,
        "rounds": rounds,
        "TASKS": tasks,
        "H": height,
        "W": width,
        "LANES": lanes,
        "OUTPUTS": outputs,
        "SPAN": span,
        "BLOCK": _BLOCK_SIZE,
        "PRECISION": "tf32" if allows_tf32 else "tf32x3",  # follows cuDNN's precision setting
        "HUGE": max(images.numel(), pixel_count * tasks * outputs) >= 2**30,
    }


def _launch_kernel(kernel: str, outputs: int, images: Tensor, *tensors: Tensor, **constants: Any) -> None:
    grid, arguments = get_launch_config(kernel, images, outputs)
    if knobs.runtime.interpret:  # with NumPy 2.4+, Triton 3.6 cannot interpret `range` of a runtime scalar
        arguments["rounds"] = constexpr(arguments["rounds"])
    images = images.clone() if images.data_ptr() % 16 else images  # the kernels assume aligned loads
    with torch.cuda.device_of(images):
        getattr(first_block, kernel)[grid](
            *(tensor.contiguous() for tensor in (images, *tensors)), **arguments, **constants
        )


@torch.library.custom_op("ppl_meta::choose_corners", mutates_args=())
def _convolve_and_max_pool(images: Tensor, taps: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    results = _fake_convolve_and_max_pool(images, taps, bias)
    _launch_kernel("forward", bias.shape[1], images, taps, bias, *results, GIVEN=False)
    return results


@_convolve_and_max_pool.register_fake
def _fake_convolve_and_max_pool(images: Tensor, taps: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return _allocate_pooled(images, bias.shape[1], images.dtype), _allocate_pooled(
        images, bias.shape[1], torch.uint8
    )


@torch.library.custom_op("ppl_meta::select_corners", mutates_args=())
def _convolve_and_gather(images: Tensor, taps: Tensor, bias: Tensor, argmax: Tensor) -> Tensor:
    pooled = _fake_convolve_and_gather(images, taps, bias, argmax)
    _launch_kernel("forward", bias.shape[1], images, taps, bias, pooled, argmax, GIVEN=True)
    return pooled


@_convolve_and_gather.register_fake
def _fake_convolve_and_gather(images: Tensor, taps: Tensor, bias: Tensor, argmax: Tensor) -> Tensor:
    return _allocate_pooled(images, bias.shape[1], images.dtype)


@torch.library.custom_op("ppl_meta::corner_sums", mutates_args=())
def _compute_corner_sums(images: Tensor, cotangent: Tensor, argmax: Tensor) -> Tensor:
    sums = _fake_compute_corner_sums(images, cotangent, argmax)
    _launch_kernel("filter_gradient_kernel", sums.shape[-1], images, cotangent, argmax, sums)
    return sums


@_compute_corner_sums.register_fake
def _fake_compute_corner_sums(images: Tensor, cotangent: Tensor, argmax: Tensor) -> Tensor:
    outputs = argmax.shape[-1] // images.shape[1]
    programs, tasks, _ = get_launch_config("filter_gradient_kernel", images, outputs)[0]
    return images.new_empty(programs, tasks, 4, 4, 4, images.shape[-1], outputs, dtype=torch.float32)


def forward(images: Tensor, filters: Tensor, bias: Tensor, argmax: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the pooled maps and their argmax. If `argmax` is given, it selects the corners."""
    padding_lanes = images.shape[-1] - filters.shape[2]
    taps = F.pad(
        filters.to(images.dtype).permute(0, 3, 4, 2, 1), (0, 0, 0, padding_lanes, 1, 1, 1, 1)
    ).contiguous()
    if argmax is None:
        pooled, indices = _convolve_and_max_pool(images, taps, bias.contiguous())
        return pooled.permute(0, 3, 1, 2), indices.permute(0, 3, 1, 2)
    pooled = _convolve_and_gather(images, taps, bias.contiguous(), argmax.permute(0, 2, 3, 1))
    return pooled.permute(0, 3, 1, 2), argmax


def compute_filter_gradients(
    images: Tensor, cotangent: Tensor, argmax: Tensor, shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the filters, of this `shape`, and of the bias, given the pooled `cotangent`."""
    sums = _compute_corner_sums(
        images, cotangent.permute(0, 2, 3, 1).contiguous(), argmax.permute(0, 2, 3, 1)
    ).sum(0)
    a, b, c, d = (sums[:, 2 * i + j, i : i + 3, j : j + 3] for i in (0, 1) for j in (0, 1))
    taps = a + b + c + d
    return taps[:, :, :, : shape[2]].permute(0, 4, 3, 1, 2), taps[:, 1, 1, -1]


def compute_input_gradient(filters: Tensor, cotangent: Tensor, argmax: Tensor, shape: torch.Size) -> Tensor:
    """Return the gradient of the packed images, from the reference backend, as training never needs it."""
    image_count, tasks, rows, columns, _ = shape
    unpacked = torch.Size([image_count, tasks * filters.shape[2], rows - 1, columns - 1])
    return pack_images(
        block_in_torch.compute_input_gradient(filters, cotangent, argmax, unpacked), tasks, last_lane=0.0
    )
