"""Select the backend of the first block. The Triton kernels are imported and verified at first use."""

import logging
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ppl_meta.acceleration.kernels.devices import supports_triton
from ppl_meta.errors import summarize_error
from ppl_meta.utils.random import create_root_key, sample_normal

log = logging.getLogger("ppl_meta")

triton_failures: dict[torch.device, str] = {}


def get_backend_name(allowed: bool, device: torch.device) -> str:
    """Return the name of the first block's backend on `device`. `allowed` permits custom kernels."""
    if allowed and supports_triton(device) and device not in triton_failures:
        return "Triton"
    return "Numba" if allowed and device.type == "cpu" else "PyTorch"


def get_triton_backend(allowed: bool, images: Tensor, filter_shape: torch.Size) -> Any:
    """Return the Triton backend if `allowed` and valid for `images` and `filter_shape`, or else None."""
    if (
        not allowed
        or images.dtype not in (torch.float32, torch.bfloat16)
        or not supports_triton(images.device)
    ):
        return None
    backend = import_module("ppl_meta.acceleration.kernels.block_in_triton")
    return (
        backend
        if images.is_meta
        or _verify_triton_kernels(images.device, images.dtype, images.shape[1:], filter_shape)
        else None
    )


@cache
def _verify_triton_kernels(
    device: torch.device, dtype: torch.dtype, image_shape: torch.Size, filter_shape: torch.Size
) -> bool:
    """Build the kernels for these shapes, and return whether they match the reference on one image."""
    from ppl_meta.acceleration.kernels import block_in_torch, block_in_triton

    key = create_root_key(0, "kernels", device)
    maps = sample_normal(key, (1, *image_shape)).to(dtype)
    filters = sample_normal(key + 1, filter_shape).to(dtype).float()
    packed = block_in_triton.pack_images(maps, filter_shape[0])
    bias = sample_normal(key + 2, filter_shape[:2])
    try:
        pooled, argmax = block_in_triton.forward(packed, filters, bias, None)
        gathered = block_in_triton.forward(packed, filters, bias, argmax)[0]
        actual = (
            pooled,
            gathered,
            *block_in_triton.compute_filter_gradients(packed, pooled, argmax, filter_shape),
        )
        expected_pooled = block_in_torch.forward(maps, filters, bias, None)[0]
        expected = (
            expected_pooled,
            expected_pooled,
            *block_in_torch.compute_filter_gradients(maps, pooled, argmax, filter_shape),
        )
        if not all(
            (result - reference).float().norm() <= 0.02 * reference.float().norm()
            for result, reference in zip(actual, expected, strict=True)
        ):
            raise ArithmeticError("they disagree with PyTorch")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        triton_failures[device] = f"the first block's Triton kernels fail ({summarize_error(error)})"
        log.warning("Falling back to PyTorch's convolution, as %s", triton_failures[device])
        return False
    return True
