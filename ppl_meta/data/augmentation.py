"""Batched data augmentation. Each image's transform is a function of its random key."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_meta.data.framing import convert_to_grayscale
from ppl_meta.utils.random import derive_keys, sample_uniform

Augmentation = Callable[[Tensor, Tensor, Tensor, int], Tensor]
"""Maps `(images, keys, aspect_ratios, size)` to images [image, channel, size, size].

`images` are square, with values in [0, 1]. `keys` and the original `aspect_ratios` have shape [image].
"""

CROP_OVERSAMPLING = 1.5
"""The ratio of stored size to output size at which a moderate crop needs no upsampling."""
_MAX_CROP_ATTEMPTS, _MAX_ASPECT_RATIO = 10, 4 / 3  # as in torchvision


def _apply_affine(
    images: Tensor, rows: tuple[tuple[Tensor, ...], ...], size: int, padding_mode: str = "border"
) -> Tensor:
    """Resample `images` to `size` with the 2×3 affine matrix `rows`, whose entries have shape [image]."""
    matrices = torch.stack([torch.stack(row, -1) for row in rows], -2).to(images.dtype)
    grid = F.affine_grid(matrices, [*images.shape[:2], size, size], align_corners=False)
    return F.grid_sample(images, grid, padding_mode=padding_mode, align_corners=False)


def _resize_images(images: Tensor, size: int) -> Tensor:
    if images.shape[-1] == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def _sample_flip_signs(keys: Tensor, mirror: bool) -> Tensor | float:
    """Return a random sign for each of `keys`, where -1 means a horizontal flip, or 1 if not `mirror`."""
    return 1 - 2 * (sample_uniform(derive_keys(keys, "flip")) >= 0.5).float() if mirror else 1.0


@dataclass(frozen=True)
class RandomAffine:
    """A random affine transform, with each parameter uniform between minus and plus its setting.

    Attributes:
        degrees: The maximum rotation.
        stretch: The maximum relative change of scale along each axis.
        shear: The maximum shear factor.
        shift: The maximum translation, as a fraction of the image size.
        mirror: Whether to flip horizontally with probability 0.5.
    """

    degrees: float
    stretch: float
    shear: float
    shift: float
    mirror: bool = False

    def __call__(self, images: Tensor, keys: Tensor, aspect_ratios: Tensor, size: int) -> Tensor:
        rotation, stretch_x, stretch_y, shear, shift_x, shift_y = (2 * sample_uniform(keys, (6,)) - 1).unbind(
            -1
        )
        angle = math.radians(self.degrees) * rotation
        scale_x = (1 + self.stretch * stretch_x) * _sample_flip_signs(keys, self.mirror)
        scale_y = 1 + self.stretch * stretch_y
        rows = (
            (scale_x * angle.cos(), self.shear * shear - scale_y * angle.sin(), 2 * self.shift * shift_x),
            (scale_x * angle.sin(), scale_y * angle.cos(), 2 * self.shift * shift_y),
        )
        return _apply_affine(images, rows, size)


AFFINE_DISTORTION = RandomAffine(degrees=10, stretch=0.12, shear=0.1, shift=0.05)
IDENTITY_AUGMENTATION = RandomAffine(degrees=0, stretch=0, shear=0, shift=0)


@dataclass(frozen=True)
class CropFlipJitter:
    """torchvision's random resized crop and flip, with the colour jitter of Chen et al. 2019.

    Attributes:
        smallest_area: The minimum area of a crop, as a fraction of the image.
        jitter: The maximum relative change of brightness, contrast and saturation.
        mirror: Whether to flip horizontally with probability 0.5.
    """

    smallest_area: float = 0.08
    jitter: float = 0.4
    mirror: bool = True

    def sample_crop_boxes(self, keys: Tensor, aspect_ratios: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the left, top, width and height [image] of a crop for each of `keys` and `aspect_ratios`.

        The values are fractions of the original image's width or height.
        """
        area, aspect_uniforms = sample_uniform(derive_keys(keys, "box"), (2, _MAX_CROP_ATTEMPTS)).unbind(1)
        area = self.smallest_area + (1 - self.smallest_area) * area
        ratio = (math.log(_MAX_ASPECT_RATIO) * (2 * aspect_uniforms - 1)).exp() / aspect_ratios[:, None]
        widths, heights = (area * ratio).sqrt(), (area / ratio).sqrt()
        fits = (widths <= 1) & (heights <= 1)
        is_first_fit, has_fit = fits & (fits.cumsum(1) == 1), fits.any(1)
        # If no attempt fits, fall back to the largest central crop with an allowed aspect ratio.
        width = (
            (widths * is_first_fit).sum(1).where(has_fit, (_MAX_ASPECT_RATIO / aspect_ratios).clamp(max=1))
        )
        height = (
            (heights * is_first_fit).sum(1).where(has_fit, (_MAX_ASPECT_RATIO * aspect_ratios).clamp(max=1))
        )
        offset_x, offset_y = (
            sample_uniform(derive_keys(keys, "place"), (2,)).where(has_fit[:, None], 0.5).unbind(1)
        )
        return offset_x * (1 - width), offset_y * (1 - height), width, height

    def adjust_colors(self, images: Tensor, factors: Tensor) -> Tensor:
        """Scale the brightness, contrast and saturation of `images` by `factors` [image, 3]."""
        brightness, contrast, saturation = factors.to(images.dtype)[..., None, None, None].unbind(1)
        images = (brightness * images).clamp(0, 1)
        images = torch.lerp(
            convert_to_grayscale(images).mean((1, 2, 3), keepdim=True), images, contrast
        ).clamp(0, 1)
        return torch.lerp(convert_to_grayscale(images), images, saturation).clamp(0, 1)

    def apply_color_jitter(self, images: Tensor, keys: Tensor) -> Tensor:
        """Apply `adjust_colors` to `images`, with factors within 1 ± `jitter` sampled from `keys`."""
        return self.adjust_colors(
            images, 1 + self.jitter * (2 * sample_uniform(derive_keys(keys, "jitter"), (3,)) - 1)
        )

    def __call__(self, images: Tensor, keys: Tensor, aspect_ratios: Tensor, size: int) -> Tensor:
        left, top, width, height = self.sample_crop_boxes(keys, aspect_ratios)
        scale_x, zero = width * _sample_flip_signs(keys, self.mirror), torch.zeros_like(width)
        rows = (scale_x, zero, 2 * left + width - 1), (zero, height, 2 * top + height - 1)
        if images.shape[-1] <= round(CROP_OVERSAMPLING * size):
            return self.apply_color_jitter(_apply_affine(images, rows, size), keys)
        # Supersample by 2, because large crops would otherwise alias.
        return self.apply_color_jitter(F.avg_pool2d(_apply_affine(images, rows, 2 * size), 2), keys)


@dataclass(frozen=True)
class ShiftFlipJitter(CropFlipJitter):
    """Resize to `side` pixels, and take the central crop translated by up to `shift` whole pixels.

    The padding is a reflection. Unlike a resized crop, the result has the same resolution as in evaluation.
    """

    side: int = 84
    shift: int = 4

    def __call__(self, images: Tensor, keys: Tensor, aspect_ratios: Tensor, size: int) -> Tensor:
        images = _resize_images(images, self.side)
        shift, last_index = min(self.shift, size - 1), self.side - 1
        offsets = (sample_uniform(derive_keys(keys, "place"), (2, 1)) * (2 * shift + 1)).long() - shift
        coordinates = (torch.arange(size, device=keys.device) + round((self.side - size) / 2) + offsets).abs()
        rows, columns = torch.minimum(coordinates, 2 * last_index - coordinates).unbind(1)
        if self.mirror:
            columns = columns.where(sample_uniform(derive_keys(keys, "flip"))[:, None] < 0.5, columns.flip(1))
        pixel_indices = (self.side * rows[:, :, None] + columns[:, None]).flatten(1)[:, None]
        shifted = images.flatten(2).gather(2, pixel_indices.expand(-1, images.shape[1], -1))
        return self.apply_color_jitter(shifted.unflatten(2, (size, size)), keys)


@dataclass(frozen=True)
class PadCropFlipJitter(CropFlipJitter):
    """SIB's augmentation: resize to `side` pixels, add `padding` black pixels, and crop at random."""

    side: int = 84
    padding: int = 8

    def __call__(self, images: Tensor, keys: Tensor, aspect_ratios: Tensor, size: int) -> Tensor:
        images, max_offset = _resize_images(images, self.side), self.side + 2 * self.padding - size
        offsets = (sample_uniform(derive_keys(keys, "place"), (2,)) * (max_offset + 1)).floor()
        shift_x, shift_y = ((2 * offsets - max_offset) / self.side).unbind(1)
        scale, zero = torch.full_like(shift_x, size / self.side), torch.zeros_like(shift_x)
        rows = (scale * _sample_flip_signs(keys, self.mirror), zero, shift_x), (zero, scale, shift_y)
        return self.apply_color_jitter(_apply_affine(images, rows, size, "zeros"), keys)


def compute_crop_oversampling(augmentation: Augmentation | None) -> float:
    """Return the ratio of stored size to output size at which no crop of `augmentation` is upsampled."""
    if augmentation is None:
        return 1.0
    return max(CROP_OVERSAMPLING, getattr(augmentation, "smallest_area", 1.0) ** -0.5)


def serialize_augmentation(augmentation: Augmentation | None) -> dict[str, Any] | None:
    """Return the name and settings of `augmentation` as a dictionary for the run's configuration."""
    if augmentation is None:
        return None
    settings = asdict(augmentation) if isinstance(augmentation, CropFlipJitter | RandomAffine) else {}
    if isinstance(augmentation, ShiftFlipJitter | PadCropFlipJitter):
        del settings["smallest_area"]  # inherited, but unused
    return {"name": getattr(augmentation, "__name__", type(augmentation).__name__)} | settings
