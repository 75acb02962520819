"""Detection and opening of image files. The format is determined by the content, not the suffix."""

import io
import warnings
from contextlib import AbstractContextManager
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from ppl_meta.data.images.color import convert_to_uint8
from ppl_meta.data.images.heif import is_heif, open_heif

MAX_PIXELS = 120_000_000
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
IMAGE_FORMATS = (*_PILLOW_FORMATS, "HEIF")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif", ".hif"),
)
SIDECAR_SUFFIXES = (
    *(".dng", ".cr2", ".nef", ".nrw", ".arw", ".sr2", ".pef", ".srw", ".3fr", ".iiq", ".erf"),
    *(".thm", ".bak", "~"),
)
"""Raw files, thumbnails and backups. They have image headers, but duplicate another file."""
_PNG_BIT_DEPTH_OFFSET = 24


def suppress_decompression_warning() -> AbstractContextManager[None]:
    """Return a context that ignores Pillow's size warning, since `read_header` enforces `MAX_PIXELS`."""
    return warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)


def read_header(file: IO[bytes]) -> Image.Image:
    """Open the image in `file` without decoding its pixels.

    Raises:
        ValueError: If the format is not in `IMAGE_FORMATS`, or the image exceeds `MAX_PIXELS`.
    """
    size_error = ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        image: Image.Image = Image.open(file, formats=_PILLOW_FORMATS)
    except Image.DecompressionBombError:
        raise size_error from None
    except Image.UnidentifiedImageError:
        if not is_heif(file):
            raise ValueError(f"it is not an image in one of {', '.join(IMAGE_FORMATS)}") from None
        image = open_heif(file)
    if image.width * image.height > MAX_PIXELS:
        raise size_error
    return image


def read_image(content: bytes, min_size: int) -> Image.Image:
    """Open the encoded `content`. For speed, a JPEG is downscaled to no less than `min_size` per side."""
    image: Any = read_header(io.BytesIO(content))
    if image.format == "PNG":
        is_16_bit = content[_PNG_BIT_DEPTH_OFFSET] == 16
    else:
        is_color_tiff = image.format == "TIFF" and image.mode in ("RGB", "RGBA")
        is_16_bit = is_color_tiff and 16 in image.tag_v2[ExifTags.Base.BitsPerSample]
    if is_16_bit:
        return _decode_16_bit_image(image, content)
    image.draft(None, (min_size, min_size))
    return image


def _decode_16_bit_image(header: Any, content: bytes) -> Image.Image:
    """Decode the 16-bit PNG or TIFF `content` to 8 bits, and copy the metadata from `header`.

    Pillow keeps only the high byte of 16-bit colour, which would discard most of 10-bit data.
    """
    import imagecodecs

    decode: Any = imagecodecs.png_decode if header.format == "PNG" else imagecodecs.tiff_decode
    values = np.atleast_3d(decode(content))
    if header.format == "TIFF":
        if header.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
            values = np.moveaxis(values, 0, -1)
        values = values[..., : len(header.mode)]
    color_count = 3 if values.shape[-1] > 2 else 1
    channel_groups = [
        convert_to_uint8(group)
        for group in (values[..., :color_count], values[..., color_count:])
        if group.size
    ]
    pixels = np.concatenate(channel_groups, -1)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.info["icc_profile"] = header.info.get("icc_profile")
    image.getexif()[ExifTags.Base.Orientation] = header.getexif().get(ExifTags.Base.Orientation, 1)
    return image
