"""The residual networks of the E³BM experiments."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppl_meta.component.settings import LayerWidth, Probability
from ppl_meta.errors import InputError
from ppl_meta.models.encoders.base import EncoderContext
from ppl_meta.models.encoders.conv4 import PIXEL_MEAN, PIXEL_STD
from ppl_meta.models.encoders.module import ContextLayer, ModuleEncoder, PixelNormalization
from ppl_meta.structures.episode import ImageShape


def _create_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, bias: bool = False
) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=bias)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return layer


def _create_conv_batch_norm(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> list[nn.Module]:
    return [_create_conv(in_channels, out_channels, kernel_size, stride), nn.BatchNorm2d(out_channels)]


class _ResidualBlock(nn.Module):
    def __init__(self, body: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), nn.Sequential(*shortcut)

    def forward(self, maps: Tensor) -> Tensor:
        return self.body(maps) + self.shortcut(maps)


class _PreActivationBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(in_channels)
        self.body = nn.Sequential(
            *_create_conv_batch_norm(in_channels, out_channels, stride=stride),
            nn.ReLU(),
            _create_conv(out_channels, out_channels),
        )
        self.shortcut = (
            _create_conv(in_channels, out_channels, 1, stride) if in_channels != out_channels else None
        )

    def forward(self, maps: Tensor) -> Tensor:
        activations = F.relu(self.norm(maps))
        return self.body(activations) + (maps if self.shortcut is None else self.shortcut(activations))


class _BlockOutput(ContextLayer):
    """The activation, dropout and mixup that follow the block at `index` of `ResNet12`."""

    context = EncoderContext(1)  # `build` runs the module once without a context

    def __init__(self, index: int, dropout: float) -> None:
        super().__init__()
        self.index, self.dropout = index, dropout

    def forward(self, maps: Tensor) -> Tensor:
        maps = F.leaky_relu(maps, 0.1)
        if self.index < 2:
            maps = self.context.apply_dropout(maps, self.dropout)
        else:
            maps = self.context.apply_block_dropout(maps, self.dropout, 0.5 if self.index == 2 else 1.0)
        return self.context.apply_mixup(maps, self.index + 1) if self.index < 3 else maps


class _GlobalAveragePool(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.mean((2, 3), dtype=torch.promote_types(maps.dtype, torch.float32))


class _ResNetBase(ModuleEncoder):
    """The base class of residual encoders: pixel normalization, `create_layers` and average pooling."""

    def __init__(self, width: LayerWidth = 640) -> None:
        super().__init__(nn.Identity())
        if width % 40:
            raise InputError(f"encoder.width must be a multiple of 40; got {width}.")
        self.width = width

    def create_layers(self, shape: ImageShape) -> list[nn.Module]:
        """Return the layers between the pixel normalization and the pooling, for images of `shape`."""
        raise NotImplementedError

    def get_block_configs(self, stem_channels: int) -> list[tuple[int, int, int]]:
        """Return (in_channels, out_channels, stride) for 3 stages of 4 blocks, after `stem_channels`."""
        widths = [stem_channels, *(self.width // divisor for divisor in (4, 2, 1) for _ in range(4))]
        return [
            (in_channels, out_channels, 1 if in_channels == out_channels else 2)
            for in_channels, out_channels in pairwise(widths)
        ]

    def build(self, shape: ImageShape) -> tuple[int, Tensor]:
        normalization = PixelNormalization(PIXEL_MEAN[: shape.channels], PIXEL_STD[: shape.channels])
        self.module = nn.Sequential(normalization, *self.create_layers(shape), _GlobalAveragePool())
        return super().build(shape)


class ResNet12(_ResNetBase):
    """Four residual blocks, each with three convolutions and max-pooling.

    Args:
        width: The number of features, a multiple of 40. The widths of all layers are proportional to it.
        dropout: The fraction of each block's output that training zeroes. As in RFS (Tian et al. 2020), the
            first two blocks drop single entries, the third squares of half the side, and the last channels.
    """

    mixup_layer_count = 4

    def __init__(self, width: LayerWidth = 640, dropout: Probability = 0.0) -> None:
        super().__init__(width)
        self.dropout = dropout

    def create_layers(self, shape: ImageShape) -> list[nn.Module]:
        layers: list[nn.Module] = []
        widths = [shape.channels, *(self.width // divisor for divisor in (10, 4, 2, 1))]
        for index, (in_channels, out_channels) in enumerate(pairwise(widths)):
            body = [
                *_create_conv_batch_norm(in_channels, out_channels),
                nn.LeakyReLU(0.1),
                *_create_conv_batch_norm(out_channels, out_channels),
                nn.LeakyReLU(0.1),
                *_create_conv_batch_norm(out_channels, out_channels),
            ]
            block = _ResidualBlock(body, _create_conv_batch_norm(in_channels, out_channels, 1))
            # Pooling commutes with the activation.
            layers += [block, nn.MaxPool2d(2), _BlockOutput(index, self.dropout)]
        return layers


class ResNet25(_ResNetBase):
    """One convolution, followed by twelve residual blocks with two convolutions each.

    Args:
        width: The number of features, a multiple of 40. The widths of all layers are proportional to it.
    """

    def create_layers(self, shape: ImageShape) -> list[nn.Module]:
        stem_channels = self.width // 8
        layers = [
            _create_conv(shape.channels, stem_channels, bias=True),
            nn.BatchNorm2d(stem_channels),
            nn.ReLU(),
        ]
        for in_channels, out_channels, stride in self.get_block_configs(stem_channels):
            body = [
                *_create_conv_batch_norm(in_channels, out_channels, stride=stride),
                nn.ReLU(),
                *_create_conv_batch_norm(out_channels, out_channels),
            ]
            shortcut = _create_conv_batch_norm(in_channels, out_channels, 1, stride) if stride > 1 else []
            layers += [_ResidualBlock(body, shortcut), nn.ReLU()]
        return layers


class WideResNet(_ResNetBase):
    """WRN-28-10. Its first stage does not downsample images of 32 pixels or fewer.

    Args:
        width: The number of features, a multiple of 40. The widths of all layers are proportional to it.
    """

    def create_layers(self, shape: ImageShape) -> list[nn.Module]:
        stem_channels = self.width // 40
        blocks = [
            _PreActivationBlock(
                in_channels,
                out_channels,
                1 if in_channels == stem_channels and shape.height <= 32 else stride,
            )
            for in_channels, out_channels, stride in self.get_block_configs(stem_channels)
        ]
        return [_create_conv(shape.channels, stem_channels), *blocks, nn.BatchNorm2d(self.width), nn.ReLU()]
