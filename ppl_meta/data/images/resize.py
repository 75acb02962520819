"""Content-aware resizing of an image to a square, with no cropping."""

from itertools import pairwise

import numpy as np
from PIL import Image

_ANALYSIS_HEIGHT, _MAX_ANALYSIS_WIDTH = 32, 512
_LOW_DETAIL_THRESHOLD = 0.15
"""A column is low-detail if its mean gradient magnitude is below this fraction of the maximum."""
_MIN_COLUMN_SCALE = 0.03
"""The minimum width of a low-detail column, relative to the other columns."""


def _find_low_detail_columns(image: Image.Image) -> np.ndarray:
    """Return a mask of the low-detail columns in a thumbnail of `image`."""
    column_count = min(round(_ANALYSIS_HEIGHT * image.width / image.height), _MAX_ANALYSIS_WIDTH)
    thumbnail = np.atleast_3d(
        np.asarray(image.resize((column_count, _ANALYSIS_HEIGHT), Image.Resampling.BOX), np.float32)
    )
    detail = np.abs(np.gradient(thumbnail, axis=(0, 1))).mean((0, 1, 3))
    detail = np.convolve(detail, np.ones(3), "same")  # adds a margin around detailed regions
    return detail < _LOW_DETAIL_THRESHOLD * detail.max()


def resize_content_aware(image: Image.Image, size: int, resampling: Image.Resampling) -> Image.Image:
    """Resize `image` to `size` × `size` with the filter `resampling`.

    Low-detail regions along the longer side are compressed first. The other regions keep their aspect ratio
    if they fit.
    """
    if image.height > image.width:
        transpose = Image.Transpose.TRANSPOSE
        return resize_content_aware(image.transpose(transpose), size, resampling).transpose(transpose)
    if image.width == image.height or not (is_low_detail := _find_low_detail_columns(image)).any():
        return image.resize((size, size), resampling)
    remaining_width = len(is_low_detail) * image.height / image.width - (~is_low_detail).sum()
    widths = np.where(is_low_detail, max(remaining_width / is_low_detail.sum(), _MIN_COLUMN_SCALE), 1)
    edges = (np.append(0, widths.cumsum()) * size / widths.sum()).round().astype(int).tolist()
    square = Image.new(image.mode, (size, size))
    square.info = image.info
    for start, end in pairwise(
        [0, *(np.flatnonzero(np.diff(is_low_detail)) + 1).tolist(), len(is_low_detail)]
    ):
        if width := edges[end] - edges[start]:
            box = (
                image.width * start / len(is_low_detail),
                0,
                image.width * end / len(is_low_detail),
                image.height,
            )
            square.paste(image.resize((width, size), resampling, box), (edges[start], 0))
    return square
