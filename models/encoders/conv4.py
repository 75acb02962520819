"""The four-block convolutional network of Vinyals et al. 2016."""

import math
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppl_meta.acceleration.kernels.block import apply_convolution_block, convert_to_backend_layout
from ppl_meta.acceleration.kernels.block_in_torch import extract_patches
from ppl_meta.acceleration.kernels.convolution import convolve_per_task
from ppl_meta.component.settings import LayerWidth, PositiveFloat, Probability
from ppl_meta.errors import InputError
from ppl_meta.models.encoders.base import Encoder, EncoderContext
from ppl_meta.structures.episode import ImageShape

BATCH_NORM_EPSILON = 1e-5
PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PatchMoments(NamedTuple):
    """The mean and covariance of each task's 3×3 patches.

    They determine the output statistics of any filter, and are much smaller than its output.
    """

    mean: Tensor
    covariance: Tensor

    @classmethod
    def from_images(cls, images: Tensor, context: EncoderContext) -> "PatchMoments":
        """Return the moments of `images` [image, task × channel, height, width], weighted by `context`."""
        dtype = torch.promote_types(images.dtype, torch.float32)
        patches = extract_patches(images, context.task_count).to(dtype)
        weights = context.compute_image_weights(patches)[..., None, None] / patches.shape[2]
        mean = (weights * patches.sum(2, keepdim=True)).sum(0)
        # A GPU runs each matrix of a batched product on one multiprocessor, so whole images are too few.
        chunk_count = 1 if patches.is_cpu else math.gcd(patches.shape[2], 12)
        centered = (patches - mean).unflatten(2, (chunk_count, -1))
        return cls(mean, (weights[..., None] * (centered.mT @ centered)).sum((0, 2)))

    def compute_output_stats(self, filters: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance [task, channel] of the convolution with `filters`."""
        flat_filters = filters.flatten(2)
        mean = (flat_filters * self.mean).sum(-1)
        return mean, (flat_filters @ self.covariance * flat_filters).sum(-1).clamp(min=0)


class ConvBlock(nn.Module):
    """A 3×3 convolution, batch normalization, ReLU and 2×2 max-pooling.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of filters.
        init_scale: The filters' initial standard deviation, relative to Kaiming initialization.
        is_linear: Whether to omit the ReLU.
    """

    def __init__(
        self, in_channels: int, out_channels: int, init_scale: float, is_linear: bool = False
    ) -> None:
        super().__init__()
        self.is_linear = is_linear
        std = init_scale * math.sqrt(2 / (9 * out_channels))
        self.filters = nn.Parameter(std * torch.randn(out_channels, in_channels, 3, 3))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self.gain = nn.Parameter(torch.ones(out_channels))
        self.shift = nn.Parameter(torch.zeros(out_channels))

    def forward(self, maps: Tensor, context: EncoderContext, patch_moments: PatchMoments | None) -> Tensor:
        """Apply the block to `maps` [image, task × channel, height, width].

        If the statistics are known beforehand, from `context` or from `patch_moments`, the normalization is
        folded into the filters.
        """
        if fixed_stats := context.consume_fixed_stats(self.gain.shape[-1]):
            mean, var = fixed_stats
        elif patch_moments:
            mean, var = patch_moments.compute_output_stats(self.filters)
            mean = mean + self.bias
            context.record_stats(mean, var)
        else:
            return self._forward_with_batch_stats(maps, context)
        scale = self.gain * torch.rsqrt(var + BATCH_NORM_EPSILON)
        filters, bias = self.filters * scale[..., None, None, None], self.shift + (self.bias - mean) * scale
        if self.is_linear:
            pooled = F.max_pool2d(convolve_per_task(maps, filters, context.use_kernels), 2)
            return (pooled + bias.reshape(-1, 1, 1)).to(maps.dtype)
        return apply_convolution_block(maps, filters, bias, context.use_kernels)

    def _apply_activation(self, maps: Tensor) -> Tensor:
        return maps if self.is_linear else maps.relu()

    def _compute_affine(self, gain: Tensor, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slope and intercept [task × channel, 1, 1] that normalize by `mean` and `var`."""
        scale = gain * torch.rsqrt(var + BATCH_NORM_EPSILON)
        intercept = self.shift - mean * scale
        return scale.reshape(-1, 1, 1), intercept.reshape(-1, 1, 1)

    def forward_with_dropout(self, maps: Tensor, context: EncoderContext, rate: float) -> Tensor:
        """Apply the block to `maps` with dropout at `rate` before the pooling, which prevents fusion."""
        convolved = convolve_per_task(maps, self.filters, context.use_kernels)
        if fixed_stats := context.consume_fixed_stats(self.gain.shape[-1]):
            mean, var = fixed_stats[0] - self.bias, fixed_stats[1]
        else:
            mean, var = context.compute_batch_stats(convolved)
            context.record_stats(mean + self.bias, var)
        slope, intercept = self._compute_affine(self.gain, mean, var)
        activations = self._apply_activation(torch.addcmul(intercept, convolved, slope).to(maps.dtype))
        return F.max_pool2d(context.apply_dropout(activations, rate), 2)

    def _forward_with_batch_stats(self, maps: Tensor, context: EncoderContext) -> Tensor:
        """Apply the block to `maps` with batch statistics, pooling before the normalization.

        Normalization and ReLU commute with max-pooling once the gain's sign is folded into the filters.
        """
        sign = 1 - 2 * (self.gain < 0).to(self.gain.dtype)
        signed = convolve_per_task(maps, self.filters * sign[..., None, None, None], context.use_kernels)
        mean, var = context.compute_batch_stats(signed)
        context.record_stats(sign * mean + self.bias, var)
        slope, intercept = self._compute_affine(sign * self.gain, mean, var)
        return self._apply_activation(torch.addcmul(intercept, F.max_pool2d(signed, 2), slope).to(maps.dtype))


class Conv4(Encoder):
    """Four blocks of convolution, batch normalization, ReLU and max-pooling.

    Args:
        width: The number of filters in each block.
        dropout: The dropout probability after each block, in meta-training.
        filter_scale: The initial scale of the filters after the first block, relative to Kaiming
            initialization. Normalization cancels the scale, so smaller filters have a higher effective
            learning rate. That helps under Adam, but can make inner steps diverge.
        drop_before_pooling: Whether dropout precedes each block's pooling, as in VERSA. It then regularizes
            much less, and is slower.
        last_relu: Whether the last block has a ReLU. Signed features transfer better to new classes.
    """

    depth = 4
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self,
        width: LayerWidth = 64,
        dropout: Probability = 0.0,
        filter_scale: PositiveFloat = 1.0,
        drop_before_pooling: bool = False,
        last_relu: bool = True,
    ) -> None:
        super().__init__()
        self.width, self.dropout, self.filter_scale = width, dropout, filter_scale
        self.drop_before_pooling, self.last_relu = drop_before_pooling, last_relu
        self.mixup_layer_count = self.depth

    def build(self, shape: ImageShape) -> tuple[int, Tensor]:
        stride = 2**self.depth
        if shape.channels not in (1, 3) or min(shape.height, shape.width) < stride:
            raise InputError(
                f"conv{self.depth} needs 1 or 3 channels and at least {stride}×{stride} pixels; "
                f"the images are {shape}. The channel axis comes before height and width."
            )
        for name, values in (("pixel_mean", PIXEL_MEAN), ("pixel_std", PIXEL_STD)):
            self.register_buffer(name, torch.tensor(values[: shape.channels]).view(-1, 1, 1))
        in_channels = [shape.channels] + [self.width] * (self.depth - 1)
        linear_index = None if self.last_relu else self.depth - 1
        self.blocks = nn.ModuleList(
            ConvBlock(count, self.width, self.filter_scale if index else 1, index == linear_index)
            for index, count in enumerate(in_channels)
        )
        initial_stats = torch.tensor([[[0.0], [1.0]]]).repeat(1, 1, self.depth * self.width)
        self.grid = shape.height // stride, shape.width // stride
        return self.width * math.prod(self.grid), initial_stats

    def prepare(self, images: Tensor, context: EncoderContext) -> tuple[Tensor, PatchMoments | None]:
        maps = ((images.transpose(0, 1) - self.pixel_mean) / self.pixel_std).flatten(1, 2)
        maps = maps.to(context.dtype or images.dtype)
        if self.drop_before_pooling:
            return maps.contiguous(memory_format=torch.channels_last), None
        filter_shape = torch.Size([len(images), self.width, images.shape[2], 3, 3])
        patch_moments = PatchMoments.from_images(maps, context) if context.fixed_stats is None else None
        return convert_to_backend_layout(maps, filter_shape, context.use_kernels), patch_moments

    def forward(self, images: Tensor, context: EncoderContext) -> Tensor:
        task_count, image_count = images.shape[:2]
        maps, patch_moments = context.prepared_inputs or self.prepare(images, context)
        for index, block in enumerate(self.blocks):
            maps = context.apply_mixup(maps, index) if index else maps
            if self.drop_before_pooling and context.keys is not None:
                maps = cast(ConvBlock, block).forward_with_dropout(maps, context, self.dropout)
            else:
                maps, patch_moments = (
                    context.apply_dropout(block(maps, context, patch_moments), self.dropout),
                    None,
                )
        return maps.to(images.dtype).reshape(image_count, task_count, -1).transpose(0, 1)


class Conv5(Conv4):
    """`Conv4` with a fifth block, as VERSA and BMAML use for natural images.

    Args:
        width: The number of filters in each block.
        dropout: The dropout probability after each block, in meta-training.
        filter_scale: The initial scale of the filters after the first block, as in `Conv4`.
        drop_before_pooling: Whether dropout precedes each block's pooling, as in VERSA.
        last_relu: Whether the last block has a ReLU.
    """

    depth = 5


class NarrowConv4(Conv4):
    """4CONV: `Conv4` with 32 filters, as MAML uses.

    Args:
        width: The number of filters in each block.
        dropout: The dropout probability after each block, in meta-training.
        filter_scale: The initial scale of the filters after the first block, as in `Conv4`.
        drop_before_pooling: Whether dropout precedes each block's pooling, as in VERSA.
        last_relu: Whether the last block has a ReLU.
    """

    def __init__(
        self,
        width: LayerWidth = 32,
        dropout: Probability = 0.0,
        filter_scale: PositiveFloat = 1.0,
        drop_before_pooling: bool = False,
        last_relu: bool = True,
    ) -> None:
        super().__init__(width, dropout, filter_scale, drop_before_pooling, last_relu)
