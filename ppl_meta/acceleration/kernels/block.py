"""3×3 convolution, bias, 2×2 max-pool and ReLU as one operation, with filters for each task.

For each pooled value it saves one byte, `argmax`: the index of the largest corner, or `RELU_INACTIVE_INDEX`.
Given that, the block is linear in the maps and in the filters, so its derivatives of every order consist of
three operations. A backend module implements them: `forward`, `compute_input_gradient` and
`compute_filter_gradients`.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ppl_meta.acceleration.kernels import block_in_torch
from ppl_meta.acceleration.kernels.backends import get_triton_backend
from ppl_meta.acceleration.kernels.devices import get_numba_backend


class _BlockForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Any, argmax: Tensor | None, maps: Tensor, filters: Tensor, bias: Tensor
    ) -> Tensor:
        pooled, argmax = backend.forward(maps, filters, bias, argmax)
        ctx.backend = backend
        ctx.save_for_backward(argmax, maps, filters)
        return pooled

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (argmax, maps, filters), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        maps_gradient, weight_gradients = None, (None, None)
        if needs_grad[2]:
            maps_gradient = _BlockInputGradient.apply(ctx.backend, argmax, filters, cotangent, maps.shape)
        if needs_grad[3] or needs_grad[4]:
            weight_gradients = _BlockFilterGradient.apply(ctx.backend, argmax, maps, cotangent, filters.shape)
        return None, None, maps_gradient, *weight_gradients


class _BlockInputGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Any, argmax: Tensor, filters: Tensor, cotangent: Tensor, shape: torch.Size
    ) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(argmax, filters, cotangent)
        return backend.compute_input_gradient(filters, cotangent, argmax, shape)

    @staticmethod
    def backward(ctx: Any, maps: Tensor) -> tuple[Tensor | None, ...]:
        (argmax, filters, cotangent), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        filter_gradient = cotangent_gradient = None
        if needs_grad[2]:
            filter_gradient, _ = _BlockFilterGradient.apply(
                ctx.backend, argmax, maps, cotangent, filters.shape
            )
        if needs_grad[3]:
            cotangent_gradient = _BlockForward.apply(
                ctx.backend, argmax, maps, filters, filters.new_zeros(filters.shape[:2])
            )
        return None, None, filter_gradient, cotangent_gradient, None


class _BlockFilterGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Any, argmax: Tensor, maps: Tensor, cotangent: Tensor, shape: torch.Size
    ) -> tuple[Tensor, Tensor]:
        ctx.backend = backend
        ctx.save_for_backward(argmax, maps, cotangent)
        return backend.compute_filter_gradients(maps, cotangent, argmax, shape)

    @staticmethod
    def backward(ctx: Any, filters: Tensor, bias: Tensor) -> tuple[Tensor | None, ...]:
        (argmax, maps, cotangent), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        maps_gradient = (
            _BlockInputGradient.apply(ctx.backend, argmax, filters, cotangent, maps.shape)
            if needs_grad[2]
            else None
        )
        cotangent_gradient = (
            _BlockForward.apply(ctx.backend, argmax, maps, filters, bias) if needs_grad[3] else None
        )
        return None, None, maps_gradient, cotangent_gradient, None


def convert_to_backend_layout(images: Tensor, filters: torch.Size, kernels: bool) -> Tensor:
    """Return `images` [image, task × channel, h, w] in the layout that their backend expects.

    `filters` is the shape of the block's filters, and `kernels` permits the Triton and Numba backends.
    """
    backend = get_triton_backend(kernels, images, filters)
    if backend:
        return backend.pack_images(images, filters[0])
    return (
        images.contiguous(memory_format=torch.channels_last) if get_numba_backend(kernels, images) else images
    )


def apply_convolution_block(maps: Tensor, filters: Tensor, bias: Tensor, kernels: bool = False) -> Tensor:
    """Apply the block, and return the pooled maps [image, task × out, h / 2, w / 2].

    Args:
        maps: [image, task × in, h, w], or the result of `convert_to_backend_layout`.
        filters: [task, out, in, 3, 3].
        bias: [task, out].
        kernels: Whether the Numba backend may be used.
    """
    if maps.dim() == 5:
        backend = import_module("ppl_meta.acceleration.kernels.block_in_triton")
    else:
        backend = get_numba_backend(kernels, maps) or block_in_torch
    return _BlockForward.apply(backend, None, maps, filters, bias)
