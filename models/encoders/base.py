"""The base class of encoders, which process all tasks of a batch at once."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ppl_meta.component.base import Part
from ppl_meta.data.framing import Framing
from ppl_meta.structures.episode import ImageShape
from ppl_meta.utils.random import derive_keys, sample_uniform


class _BatchNormStatsFunction(torch.autograd.Function):
    """The weighted mean and variance of each channel, with a one-pass backward instead of autograd's six."""

    @staticmethod
    def forward(ctx: Any, activations: Tensor, weights: Tensor, is_uniform: bool) -> tuple[Tensor, Tensor]:
        maps = activations.reshape(*weights.shape, -1)
        if is_uniform and not maps.is_cpu:  # one pass on a GPU, but slow on a CPU
            var, mean = torch.var_mean(maps, (0, 2), correction=0)
        else:
            mean = (weights * maps.mean(2)).sum(0)
            var = (weights * (maps - mean[:, None]).square().mean(2)).sum(0)
        ctx.save_for_backward(activations, weights, mean)
        return mean, var

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_var: Tensor) -> tuple[Tensor, None, None]:
        activations, weights, mean = ctx.saved_tensors
        weights = weights * (weights.numel() / activations.numel())
        shape = (*weights.shape, *[1] * (activations.dim() - 2))
        slope, intercept = 2 * grad_var * weights, (grad_mean - 2 * grad_var * mean) * weights
        return torch.addcmul(intercept.view(shape), activations, slope.view(shape)), None, None


@dataclass
class EncoderContext:
    """The inputs and recorded statistics of one encoder pass, other than the weights and images.

    Activations are [image, task × channel, ...]. Batch-norm statistics are [task, 2, channel]: means, then
    variances, with the channels of all normalization layers concatenated in execution order.
    """

    task_count: int
    fixed_stats: Tensor | None = None
    """The statistics to normalize with. If None, each task's batch statistics are computed."""
    valid_mask: Tensor | None = None
    """[task, image]: False for padding, which is excluded from the statistics."""
    keys: Tensor | None = None
    """[task, image]: the random keys for dropout. None at test time."""
    dtype: torch.dtype | None = None
    """The dtype of convolutions, if it differs from that of the weights."""
    use_kernels: bool = False
    """Whether to use the custom convolution kernels."""
    prepared_inputs: Any = None
    """The result of `Encoder.prepare` for these images."""
    layer_stats: list[Tensor] = field(default_factory=list)
    """The statistics that each normalization layer has used so far."""
    mixup_weights: Tensor | None = None
    """[layer, image]: the weight of the previous image in each image's activations. Layer 0 is the input."""

    def consume_fixed_stats(self, channels: int) -> tuple[Tensor, Tensor] | None:
        """Record and return the next layer's fixed mean and variance [task, `channels`], or None."""
        if self.fixed_stats is None:
            return None
        start = sum(stats.shape[-1] for stats in self.layer_stats)
        self.layer_stats.append(self.fixed_stats[..., start : start + channels])
        return self.layer_stats[-1][:, 0], self.layer_stats[-1][:, 1]

    def compute_batch_stats(self, activations: Tensor) -> tuple[Tensor, Tensor]:
        """Return each task's mean and biased variance [task, channel] of `activations`."""
        activations = activations.to(torch.promote_types(activations.dtype, torch.float32))
        channel_count = activations.shape[1] // self.task_count
        weights = self.compute_image_weights(activations).repeat_interleave(channel_count, 1)
        mean, var = _BatchNormStatsFunction.apply(activations, weights, self.valid_mask is None)
        return mean.view(self.task_count, -1), var.view(self.task_count, -1)

    def compute_image_weights(self, activations: Tensor) -> Tensor:
        """Return the weight [image, task] of each image of `activations` in its task's statistics."""
        if self.valid_mask is None:
            return activations.new_full((len(activations), self.task_count), 1 / len(activations))
        return self.valid_mask.T.to(activations.dtype) / self.valid_mask.sum(1)

    def record_stats(self, mean: Tensor, var: Tensor) -> None:
        """Append a layer's `mean` and `var`, each [task, channel], to `layer_stats`."""
        self.layer_stats.append(torch.stack([mean, var], dim=1))

    def apply_dropout(self, maps: Tensor, rate: float) -> Tensor:
        """Zero entries of `maps` [image, task × channel, height, width] with probability `rate`.

        The mask is a function of `keys` and of the number of normalization layers that have run.
        """
        if self.keys is None or rate == 0:
            return maps
        keys = derive_keys(self.keys.T, len(self.layer_stats))
        uniform = sample_uniform(keys, (maps.shape[1] // self.task_count, *maps.shape[2:])).flatten(1, 2)
        return maps * (uniform >= rate) / (1 - rate)

    def apply_block_dropout(self, maps: Tensor, rate: float, side_fraction: float) -> Tensor:
        """Zero a random block in some channels of `maps`, as in DropBlock (Ghiasi et al. 2018).

        Args:
            maps: The activations, [image, task × channel, height, width].
            rate: The expected fraction of zeroed entries. It is limited by the area of a block.
            side_fraction: The side of a block, as a fraction of the side of the map.
        """
        if self.keys is None or rate == 0:
            return maps
        keys = derive_keys(self.keys.T, len(self.layer_stats))
        uniforms = sample_uniform(keys, (maps.shape[1] // self.task_count, 3, 1)).flatten(1, 2)
        masks, area_fraction = [], 1.0
        for axis, length in enumerate(maps.shape[2:]):
            side = math.ceil(side_fraction * length)
            starts = (uniforms[:, :, axis] * (length - side + 1)).long()
            offsets = torch.arange(length, device=maps.device) - starts
            masks.append((offsets >= 0) & (offsets < side))
            area_fraction *= side / length
        has_block = uniforms[:, :, 2] < rate / area_fraction
        is_dropped = (has_block & masks[0])[..., None] & masks[1][:, :, None]
        return maps * ~is_dropped / (1 - min(rate, area_fraction))

    def apply_mixup(self, maps: Tensor, layer_index: int) -> Tensor:
        """Interpolate `maps` [image, ...] towards the previous image's, by `mixup_weights[layer_index]`."""
        if self.mixup_weights is None:
            return maps
        weights = self.mixup_weights[layer_index].to(maps.dtype).view(-1, 1, 1, 1)
        return torch.lerp(maps, maps.roll(1, 0), weights)


class Encoder(Part):
    """The base class of encoders, which map images to features with weights that have a task dimension."""

    kind = "encoder"
    framing: Framing | None = None
    """The preprocessing that the encoder requires, if any."""
    frozen = False
    """Whether the features of an image are constant during training and adaptation."""
    takes_features: bool | None = False
    """Whether the inputs are feature vectors instead of images. None if either is accepted."""
    grid = 1, 1
    """After `build`, the height and width of the features, if they are a flattened feature map."""
    mixup_layer_count = 1
    """The number of layers that support `EncoderContext.apply_mixup`. The caller applies it to layer 0."""

    def build(self, shape: ImageShape) -> tuple[int, Tensor]:
        """Create the parameters for inputs of the given `shape`.

        Returns:
            The number of features, and the initial batch-norm statistics [1, 2, channel].
        """
        raise NotImplementedError

    def prepare(self, images: Tensor, context: EncoderContext) -> Any:
        """Precompute the tensors that depend on `images` and `context` but on no parameter.

        An inner loop calls this once, and passes the result to every pass in `context.prepared_inputs`.
        """
        return None

    def forward(self, images: Tensor, context: EncoderContext) -> Tensor:
        """Encode a batch of images.

        Args:
            images: Pixels in [0, 1], of shape [task, image, channel, height, width].
            context: The normalization and dropout settings. The statistics are recorded in it.

        Returns:
            The features, [task, image, feature].
        """
        raise NotImplementedError
