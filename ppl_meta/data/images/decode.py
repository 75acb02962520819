"""Parallel decoding of images to square uint8 arrays."""

import hashlib
import io
import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from ppl_meta.data.framing import Framing
from ppl_meta.data.images.color import convert_to_srgb, normalize_image
from ppl_meta.data.images.formats import read_header, read_image, suppress_decompression_warning
from ppl_meta.data.images.resize import resize_content_aware
from ppl_meta.errors import InputError, PplMetaError, summarize_error

DECODER_VERSION = 2
"""Part of the cache key. Increment it when a change alters the decoded pixels of any file."""
_DECODE_BATCH_SIZE, _OVERSAMPLING_FACTOR, _HASH_IMAGE_SIZE = 64, 4, 64

ImageContent = bytes | np.ndarray | Image.Image
"""An encoded file, uint8 pixels [height, width] or [height, width, channel], or a normalized image."""


class ImageSource(NamedTuple):
    """A lazy reference to an image or another file."""

    name: str
    version: Hashable
    """A value that changes whenever the content changes."""
    read: Callable[[], ImageContent]
    open: Callable[[], IO[bytes]] | None = None
    """Opens the content as a stream, so that the header of a large file can be read cheaply."""


class DecodeResult(NamedTuple):
    """Metadata of a sequence of decoded images."""

    aspect_ratios: np.ndarray
    """[image]: the original width / height, or 1 if resizing preserves the aspect ratio."""
    pixel_hashes: np.ndarray
    """int64 [image]: a hash of the pixels that is independent of the file format and metadata."""
    fingerprint: str
    """A digest of the content of all the sources."""
    failures: dict[int, str]
    """The error message of each unreadable image, by index."""

    def require_no_failures(self, sources: Sequence[ImageSource]) -> "DecodeResult":
        """Return `self`, or raise `UnreadableImagesError` with the names of the `sources` that failed."""
        if self.failures:
            raise UnreadableImagesError(
                [f"{sources[index].name}: {reason}" for index, reason in self.failures.items()]
            )
        return self


def compute_cache_version(sources: Sequence[ImageSource]) -> str:
    """Return a string that changes whenever one of `sources` or the decoder changes."""
    return "\0".join([str(DECODER_VERSION), *(f"{source.name}{source.version}" for source in sources)])


class UnreadableImagesError(InputError):
    """Some images cannot be decoded. `failures` holds the name and the reason for each."""

    def __init__(self, failures: list[str]) -> None:
        self.failures = failures
        count = f"{len(failures)} images" if len(failures) > 1 else "1 image"
        super().__init__("\n  ".join([f"{count} cannot be read. Repair or remove:", *failures]))


def _convert_to_bytes(content: ImageContent) -> bytes:
    if isinstance(content, Image.Image):
        content = content.convert("RGB")
    return content if isinstance(content, bytes) else content.tobytes()


def _load_image(content: ImageContent, min_size: int) -> Image.Image:
    """Decode and normalize `content`. A JPEG may be downscaled, to no less than `min_size` per side."""
    if isinstance(content, Image.Image):
        return content
    return normalize_image(
        read_image(content, min_size) if isinstance(content, bytes) else Image.fromarray(content)
    )


def _hash_pixels(image: Image.Image) -> int:
    thumbnail = image.reduce(max(1, min(image.size) // _HASH_IMAGE_SIZE))  # faster than hashing every pixel
    return int.from_bytes(
        hashlib.sha256(b"%d," % image.width + _convert_to_bytes(thumbnail)).digest()[:8], signed=True
    )


def _resize_to_square(image: Image.Image, framing: Framing, size: int) -> np.ndarray:
    """Return `image` as uint8 [channel, size, size]. The ICC profile is applied after resizing, for speed."""
    resampling = Image.Resampling[framing.interpolation.upper()]
    if framing.border:
        width, height = (max(1, round(size * length / max(image.size))) for length in image.size)
        resized = image.resize((width, height), resampling)
        square = ImageOps.pad(convert_to_srgb(resized, "RGB"), (size, size), color=framing.border)
    elif framing.keep_aspect:
        square = resize_content_aware(image, size, resampling)
    else:
        square = image.resize((size, size), resampling)
    pixels = np.asarray(convert_to_srgb(square, "L" if framing.channels == 1 else "RGB"))
    return pixels.reshape(size, size, -1).transpose(2, 0, 1)


def decode_into_array(
    output: np.ndarray, sources: Sequence[ImageSource], framing: Framing, progress_label: str | None = None
) -> DecodeResult:
    """Decode `sources` in a thread pool, and write them to `output`.

    Args:
        output: uint8 [image, channel, size, size]. The rows of unreadable images are not written.
        sources: The images to decode.
        framing: The number of channels and the resizing method.
        progress_label: The label of the progress bar, or None for no bar.

    Returns:
        The metadata of the images, including any failures.
    """
    aspect_ratios, pixel_hashes = np.ones(len(sources), np.float32), np.zeros(len(sources), np.int64)
    failures: dict[int, str] = {}

    def decode_batch(start: int) -> bytes:
        digest = hashlib.sha256()
        for index, source in enumerate(sources[start : start + _DECODE_BATCH_SIZE], start):
            try:
                content = source.read()
                image = _load_image(content, _OVERSAMPLING_FACTOR * framing.resize)
                output[index] = _resize_to_square(image, framing, output.shape[-1])
                aspect_ratios[index] = 1 if framing.keep_aspect else image.width / image.height
                pixel_hashes[index] = _hash_pixels(image)
                digest.update(_convert_to_bytes(content))
            except (PplMetaError, MemoryError):
                raise
            except Exception as error:  # Pillow's decoders raise many exception types
                failures[index] = summarize_error(error).partition(": ")[2] or type(error).__name__
        return digest.digest()

    starts = range(0, len(sources), _DECODE_BATCH_SIZE)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
    try:
        with suppress_decompression_warning():
            digests = pool.map(decode_batch, starts)
            progress_bar = tqdm(
                digests, progress_label, len(starts), leave=False, disable=None if progress_label else True
            )
            fingerprint = hashlib.sha256(b"".join(progress_bar)).hexdigest()
    finally:
        pool.shutdown(cancel_futures=True)
    return DecodeResult(aspect_ratios, pixel_hashes, fingerprint, dict(sorted(failures.items())))


def decode_readable_images(
    sources: Sequence[ImageSource], framing: Framing
) -> tuple[np.ndarray, DecodeResult]:
    """Return the readable `sources` as uint8 [image, channel, resize, resize], and the metadata of all."""
    images = np.empty((len(sources), framing.channels, framing.resize, framing.resize), np.uint8)
    result = decode_into_array(images, sources, framing)
    return np.delete(images, list(result.failures), 0) if result.failures else images, result


def decode_images(sources: Sequence[ImageSource], framing: Framing) -> np.ndarray:
    """Return `sources` as uint8 [image, channel, resize, resize], or raise `UnreadableImagesError`."""
    images, result = decode_readable_images(sources, framing)
    result.require_no_failures(sources)
    return images


def apply_framing(images: np.ndarray, framing: Framing) -> Tensor:
    """Convert uint8 `images` to floats in [0, 1] of shape [image, *framing.shape]."""
    return framing.view(torch.from_numpy(images) / 255)


def load_framed_images(
    sources: Sequence[ImageSource], rows: slice, framing: Framing
) -> tuple[Tensor, DecodeResult]:
    """Return `sources[rows]` as floats of shape [image, *framing.shape], and their metadata.

    Raises:
        UnreadableImagesError: If one of them is unreadable. It lists every unreadable image in `sources`.
    """
    images, result = decode_readable_images(sources[rows], framing)
    if result.failures:
        decode_readable_images(sources, Framing(1, 2, 2))[1].require_no_failures(sources)
    return apply_framing(images, framing), result.require_no_failures(sources[rows])


def find_common_image_size(sources: Sequence[ImageSource]) -> int | None:
    """Return the longer side in pixels if a sample of `sources` all have one size, and otherwise None."""
    sizes = set()
    for source in sources[:: max(1, len(sources) // 50)]:
        # Unreadable images are skipped here, because decoding reports them all together.
        with suppress_decompression_warning(), suppress(Exception):
            content = source.read()
            image = (
                read_header(io.BytesIO(content)) if isinstance(content, bytes) else _load_image(content, 0)
            )
            sizes.add(image.size)
    return max(sizes.pop()) if len(sizes) == 1 else None
