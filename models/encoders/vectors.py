"""Encoders whose inputs are feature vectors."""

import math

import torch
from torch import Tensor, nn

from ppl_meta.component.settings import LayerWidth
from ppl_meta.models.encoders.base import Encoder, EncoderContext
from ppl_meta.structures.episode import ImageShape

REFERENCE_FEATURE_COUNT = 64
"""The maximum mean squared norm of rescaled vectors: that of Conv-4's 64 features of character images."""
_MAX_SCALE_RATIO = 2.0
_MAX_RANGE_IN_STDS = 8  # the range of a sparse feature exceeds this many standard deviations


def estimate_center_and_scale(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the center and the scale [feature] of `vectors` [row, feature], in float64.

    Features keep their relative scales, unless these differ enough to indicate different units.
    """
    std, center = torch.std_mean(vectors.double(), 0, correction=0)
    value_range = (vectors.amax(0) - vectors.amin(0)).double()
    if not (is_varying := value_range > 0).any():
        return center, torch.ones_like(center)
    median_std = std[is_varying].median()
    max_scale = _MAX_SCALE_RATIO * std.maximum(value_range / _MAX_RANGE_IN_STDS)
    scale = median_std.clamp(std / _MAX_SCALE_RATIO, max_scale).where(is_varying, median_std)
    norm = (std / scale)[is_varying].norm()
    return center, scale * norm / math.sqrt(min(len(scale), REFERENCE_FEATURE_COUNT))


class Features(Encoder):
    """An encoder without a network, which returns its input vectors.

    Args:
        rescale: Whether training first estimates the center and scale of the training split, and standardizes
            by them.
    """

    frozen = True
    takes_features = True
    centre: Tensor
    scale: Tensor

    def __init__(self, rescale: bool = True) -> None:
        super().__init__()
        self.rescale = rescale

    def build(self, shape: ImageShape) -> tuple[int, Tensor]:
        self.register_buffer("centre", torch.zeros(shape.channels))
        self.register_buffer("scale", torch.ones(shape.channels))
        return shape.channels, torch.zeros(1, 2, 0)

    def fit_center_and_scale(self, vectors: Tensor) -> None:
        """Set the center and the scale from `vectors` [row, feature], if `rescale` is set."""
        if self.rescale:
            center, scale = estimate_center_and_scale(vectors)
            self.centre.copy_(center)
            self.scale.copy_(scale)

    def forward(self, images: Tensor, context: EncoderContext) -> Tensor:
        return (images.flatten(2) - self.centre.unsqueeze(-2)) / self.scale.unsqueeze(-2)


class Mlp(Features):
    """A residual network with one hidden layer, initialized near the identity.

    Args:
        width: The number of hidden units.
        rescale: Whether training first estimates the center and scale of the training split, and standardizes
            by them.
    """

    frozen = False

    def __init__(self, width: LayerWidth = 64, rescale: bool = True) -> None:
        super().__init__(rescale)
        self.width = width

    def build(self, shape: ImageShape) -> tuple[int, Tensor]:
        self.hidden = nn.Linear(shape.channels, self.width)
        self.output = nn.Linear(self.width, shape.channels)
        with torch.no_grad():
            self.output.weight.mul_(0.1)
            self.output.bias.zero_()
        return super().build(shape)

    def forward(self, images: Tensor, context: EncoderContext) -> Tensor:
        vectors = super().forward(images, context)
        hidden = _apply_linear_per_task(self.hidden, vectors).relu()
        return vectors + _apply_linear_per_task(self.output, hidden)


def _apply_linear_per_task(layer: nn.Linear, values: Tensor) -> Tensor:
    """Apply `layer`, whose parameters may have a task dimension, to `values` [task, row, feature]."""
    return values @ layer.weight.mT + layer.bias.unsqueeze(-2)
