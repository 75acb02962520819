"""The preprocessing that converts an image of any size to a learner's input."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from ppl_meta.data.feature_validation import MAX_FEATURE_COUNT
from ppl_meta.structures.episode import ImageShape

SideLength = Annotated[int, Field(ge=1, le=2048)]
ChannelCount = Annotated[int, Field(ge=1, le=MAX_FEATURE_COUNT)]


@dataclass(frozen=True)
class Framing:
    """Resize the whole image to `resize` × `resize` pixels, then crop the central `size` × `size`."""

    channels: ChannelCount
    """1 for grey and 3 for RGB, or the length of a feature vector."""
    size: SideLength
    resize: SideLength
    keep_aspect: bool = False
    """Whether to compress low-detail regions first, so that the subject keeps its aspect ratio."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """The resampling filter."""
    origin: tuple[float, ...] = ()
    """An offset that is subtracted from feature vectors, so that float32 resolves their differences."""
    border: tuple[int, ...] = ()
    """An RGB colour. If it is set, a non-square image is padded with it instead of being stretched."""

    @classmethod
    def of_features(cls, count: int, origin: tuple[float, ...] = ()) -> "Framing":
        """Return the framing of vectors of `count` features, from which `origin` is subtracted."""
        return cls(count, 1, 1, origin=origin)

    @property
    def features(self) -> bool:
        """Whether the inputs are feature vectors rather than images."""
        return self.shape.is_feature_vector

    @property
    def shape(self) -> ImageShape:
        """The shape of one input after preprocessing."""
        return ImageShape(self.channels, self.size, self.size)

    def resized(self, size: int) -> "Framing":
        """Return the framing with the crop size `size`, and `resize` scaled in proportion."""
        return replace(self, size=size, resize=size * self.resize // self.size)

    def view(self, squares: Tensor) -> Tensor:
        """Resize and crop `squares` [image, channel, side, side] in [0, 1], giving [image, *shape]."""
        if squares.shape[-1] != self.resize:
            squares = F.interpolate(squares, self.resize, mode=self.interpolation, antialias=True).clamp(0, 1)
        start = round((self.resize - self.size) / 2)
        return self.with_channels(squares[..., start : start + self.size, start : start + self.size])

    def view_stored(self, values: Tensor) -> Tensor:
        """Convert a split's stored `values` to inputs. Pixels are in [0, 255]; features are unchanged."""
        return values if self.features else self.view(values / 255)

    def view_features(self, vectors: Tensor) -> Tensor:
        """Subtract `origin` from `vectors` [..., feature], and reshape them to [..., feature, 1, 1]."""
        if self.origin:
            vectors = vectors - torch.tensor(self.origin, dtype=torch.float64, device=vectors.device)
        return vectors[..., None, None]

    def with_channels(self, images: Tensor) -> Tensor:
        """Convert `images` [image, channel, height, width] to `channels` channels."""
        return (convert_to_grayscale(images) if self.channels == 1 else images).expand(
            -1, self.channels, -1, -1
        )


def convert_to_grayscale(images: Tensor) -> Tensor:
    """Return the ITU-R 601 luma of `images` [..., channel, height, width], as Pillow computes it."""
    if images.shape[-3] == 1:
        return images
    red, green, blue = images.split(1, dim=-3)
    return 0.299 * red + 0.587 * green + 0.114 * blue
