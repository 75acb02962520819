"""An adapter that runs any `nn.Module` as an encoder, one task at a time."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ppl_meta.errors import InputError, summarize_error
from ppl_meta.models.encoders.base import Encoder, EncoderContext
from ppl_meta.structures.episode import ImageShape
from ppl_meta.utils.parameters import call_with_parameters, get_weights


class PixelNormalization(nn.Module):
    """Normalizes images by each channel's `mean` and `std`, and converts them to channels-last layout."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


class ContextLayer(nn.Module):
    """A layer that reads the `context` of the current pass, which `ModuleEncoder` assigns."""

    context: EncoderContext


class _PolicyBatchNorm(ContextLayer):
    """Replaces a batch-norm `layer`, and takes its statistics from the learner's normalization policy."""

    def __init__(self, layer: _BatchNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.epsilon = layer.weight, layer.bias, layer.eps
        mean = torch.zeros(layer.num_features) if layer.running_mean is None else layer.running_mean
        var = torch.ones(layer.num_features) if layer.running_var is None else layer.running_var
        self.initial_stats = torch.stack([mean, var])[None]

    def forward(self, values: Tensor) -> Tensor:
        stats = self.context.consume_fixed_stats(values.shape[1])
        if stats is None:
            stats = self.context.compute_batch_stats(values)
            self.context.record_stats(*stats)
        shape = (-1, *[1] * (values.dim() - 2))
        mean, var = stats
        slope = torch.rsqrt(var + self.epsilon) * (1 if self.weight is None else self.weight)
        intercept = (0 if self.bias is None else self.bias) - mean * slope
        return torch.addcmul(intercept.view(shape), values, slope.view(shape)).to(values.dtype)


class ModuleEncoder(Encoder):
    """An encoder that wraps an ordinary module.

    Its batch-norm layers follow the learner's normalization policy, starting from their running statistics.

    Args:
        module: Maps images [image, channel, height, width], or vectors [row, feature], to [image, ...].
    """

    takes_features: bool | None = None

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def build(self, shape: ImageShape) -> tuple[int, Tensor]:
        example = torch.zeros(2, *shape)
        try:
            with torch.no_grad():  # also initializes lazy layers
                features = self.module.float().eval()(_flatten_if_feature_vectors(example)).flatten(1)
        except Exception as error:
            raise InputError(f"The encoder fails on {shape.description}: {summarize_error(error)}") from error

        for parent in list(self.module.modules()):
            for name, child in list(parent.named_children()):
                if isinstance(child, _BatchNorm):
                    setattr(parent, name, _convert_batch_norm(name, child))

        # The statistics are concatenated in execution order, which only a forward pass reveals.
        initial_stats = [torch.zeros(1, 2, 0)]
        hooks = [
            layer.register_forward_hook(lambda norm, *_: initial_stats.append(norm.initial_stats))
            for layer in self.module.modules()
            if isinstance(layer, _PolicyBatchNorm)
        ]
        with torch.no_grad():
            self._encode_single_task(example, EncoderContext(1))
        for hook in hooks:
            hook.remove()
        return features.shape[1], torch.cat(initial_stats, dim=-1)

    def _encode_single_task(self, images: Tensor, context: EncoderContext) -> Tensor:
        """Return the features [image, feature] of one task's `images`, normalized as `context` specifies."""
        layers = [layer for layer in self.module.modules() if isinstance(layer, ContextLayer)]
        for layer in layers:
            layer.context = context
        try:
            with (
                torch.autocast(images.device.type, context.dtype, cache_enabled=False)
                if context.dtype
                else nullcontext()
            ):
                return self.module(_flatten_if_feature_vectors(images)).flatten(1).to(images.dtype)
        finally:
            for layer in layers:
                del layer.context

    def forward(self, images: Tensor, context: EncoderContext) -> Tensor:
        weights = {name: value.unbind() for name, value in get_weights(self.module).items()}

        def encode_task(task: int) -> tuple[Tensor, list[Tensor]]:
            fixed_stats, valid_mask, keys = (
                tensor if tensor is None else tensor[task, None]
                for tensor in (context.fixed_stats, context.valid_mask, context.keys)
            )
            task_context = replace(
                context,
                task_count=1,
                fixed_stats=fixed_stats,
                valid_mask=valid_mask,
                keys=keys,
                layer_stats=[],
            )
            task_weights = {name: values[task] for name, values in weights.items()}
            features = call_with_parameters(
                self.module,
                task_weights,
                self.training,
                lambda: self._encode_single_task(images[task], task_context),
            )
            return features, task_context.layer_stats

        features, stats = zip(*map(encode_task, range(len(images))), strict=True)
        context.layer_stats.extend(torch.cat(layer) for layer in zip(*stats, strict=True))
        return torch.stack(features)


def _flatten_if_feature_vectors(images: Tensor) -> Tensor:
    return images.flatten(1) if ImageShape(*images.shape[1:]).is_feature_vector else images


def _convert_batch_norm(name: str, layer: _BatchNorm) -> nn.Module:
    """Return the `_PolicyBatchNorm` for `layer`. `name` identifies the layer in an error message."""
    if type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
        raise InputError(
            f"The encoder's layer {name!r} is a {type(layer).__name__}, a batch norm with a forward of its "
            "own, so it cannot follow the normalisation policy. Use torch.nn's batch norm layers."
        )
    return _PolicyBatchNorm(layer)


def convert_to_encoder(module: nn.Module) -> Encoder:
    """Return `module` if it is an `Encoder`, and otherwise wrap it in a `ModuleEncoder`."""
    return module if isinstance(module, Encoder) else ModuleEncoder(module)
