"""Distribution shifts that corrupt the queries, to test calibration under shift."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_meta.data import Split
from ppl_meta.utils.random import derive_keys, sample_normal

PIXEL_NOISE_STD = 0.15
"""For pixel values in [0, 1]."""
RELATIVE_FEATURE_NOISE_STD = 0.5
"""As a fraction of each feature's standard deviation."""
RELATIVE_BLUR_SIGMA = 0.04
"""As a fraction of the image's shorter side."""


def _sample_noise(inputs: Tensor, keys: Tensor) -> Tensor:
    return sample_normal(derive_keys(keys, "noise"), inputs.shape[1:]).to(inputs)


def add_noise(images: Tensor, keys: Tensor) -> Tensor:
    """Add Gaussian noise to `images` [task, query, channel, height, width], drawn from `keys` [task]."""
    return (images + PIXEL_NOISE_STD * _sample_noise(images, keys)).clamp(0, 1)


def blur_images(images: Tensor, keys: Tensor) -> Tensor:
    """Apply a Gaussian blur to `images` [task, query, channel, height, width]. `keys` is unused."""
    sigma = RELATIVE_BLUR_SIGMA * min(images.shape[-2:])
    radius = max(1, round(3 * sigma))
    kernel = (-((torch.arange(-radius, radius + 1).to(images) / sigma) ** 2) / 2).softmax(0)
    planes = F.pad(images.flatten(0, 2)[:, None], [radius] * 4, mode="replicate")
    return F.conv2d(F.conv2d(planes, kernel.view(1, 1, -1, 1)), kernel.view(1, 1, 1, -1)).view_as(images)


IMAGE_SHIFTS = {"noise": add_noise, "blur": blur_images}


def get_distribution_shifts(source: Split) -> Mapping[str, Callable[[Tensor, Tensor], Tensor]]:
    """Return the shifts for `source` by name: noise and blur for images, and scaled noise for features."""
    if not source.framing.features:
        return IMAGE_SHIFTS
    std = RELATIVE_FEATURE_NOISE_STD * source.pixels.images.double().std(0)
    return {"noise": lambda vectors, keys: vectors + std.to(vectors) * _sample_noise(vectors, keys)}
