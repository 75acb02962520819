"""Storage of a split's decoded images, in memory or in a memory-mapped cache file."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_meta.data.augmentation import CROP_OVERSAMPLING
from ppl_meta.data.cache import get_or_create_cache_entry
from ppl_meta.data.framing import Framing
from ppl_meta.data.images.decode import (
    ImageSource,
    compute_cache_version,
    decode_into_array,
    find_common_image_size,
)
from ppl_meta.errors import InputError
from ppl_meta.utils.resources import get_cache_directory

_MAX_STORED_SIZE, _MAX_STORED_BYTES = 224, 8e9
"""Limits on any oversampling beyond `CROP_OVERSAMPLING`."""


class SplitData(NamedTuple):
    """The decoded content of a split."""

    images: Tensor
    """uint8 [image, channel, size, size] or float32 [row, feature, 1, 1], in class-major order."""
    aspect_ratios: Tensor
    """[image]: the width / height of each image before resizing."""
    fingerprint: str
    """A digest of the source, which is independent of the framing."""
    pixel_hashes: Tensor | None = None
    """[image]: equal for identical images. None if the images were not decoded from sources."""


def compute_stored_size(image_count: int, framing: Framing, oversampling: float) -> int:
    """Return the side in pixels at which to store `image_count` images.

    It is `oversampling × framing.size`, within the storage limits, and at least `framing.resize`.
    """
    max_size = min(
        _MAX_STORED_SIZE, math.isqrt(int(_MAX_STORED_BYTES / max(1, image_count * framing.channels)))
    )
    min_size = round(min(oversampling, CROP_OVERSAMPLING) * framing.size)
    return max(framing.resize, min_size, min(round(oversampling * framing.size), max_size))


def _compute_array_shape(
    sources: Sequence[ImageSource], framing: Framing, oversampling: float
) -> tuple[int, ...]:
    size = compute_stored_size(len(sources), framing, oversampling)
    size = min(size, find_common_image_size(sources) or size)  # upsampling is deferred until use
    return len(sources), framing.channels, size, size


def decode_in_memory(sources: Sequence[ImageSource], framing: Framing, oversampling: float) -> SplitData:
    """Decode `sources` into memory, at the size that `compute_stored_size` gives."""
    images = np.empty(_compute_array_shape(sources, framing, oversampling), np.uint8)
    result = decode_into_array(images, sources, framing, "Decoding").require_no_failures(sources)
    aspect_ratios, pixel_hashes = map(torch.from_numpy, (result.aspect_ratios, result.pixel_hashes))
    return SplitData(torch.from_numpy(images), aspect_ratios, result.fingerprint, pixel_hashes)


def decode_to_disk_cache(
    cache_key: object, sources: Sequence[ImageSource], framing: Framing, oversampling: float
) -> SplitData:
    """Decode `sources` into the cache entry `cache_key`, and return it as a copy-on-write memory map.

    The entry is reused until one of `sources` changes.
    """

    def write_arrays(directory: Path) -> None:
        shape = _compute_array_shape(sources, framing, oversampling)
        # Writing to a memory map on a full disk would raise SIGBUS.
        if shutil.disk_usage(directory).free < math.prod(shape):
            raise InputError(
                f"The decoded images need {math.prod(shape) / 1e9:.1f} GB, more than is free in "
                f"{get_cache_directory()}. Set PPL_META_CACHE to a directory with enough space."
            )
        images = np.lib.format.open_memmap(directory / "images.npy", "w+", np.uint8, shape)
        result = decode_into_array(images, sources, framing, "Decoding").require_no_failures(sources)
        images.flush()
        np.save(directory / "aspects.npy", result.aspect_ratios)
        np.save(directory / "identities.npy", result.pixel_hashes)
        (directory / "fingerprint").write_text(result.fingerprint)

    directory = get_or_create_cache_entry(
        "images", (cache_key, framing, oversampling), compute_cache_version(sources), write_arrays
    )
    images, aspect_ratios, pixel_hashes = (
        torch.from_numpy(np.load(directory / f"{name}.npy", "c"))
        for name in ("images", "aspects", "identities")
    )
    return SplitData(images, aspect_ratios, (directory / "fingerprint").read_text(), pixel_hashes)
