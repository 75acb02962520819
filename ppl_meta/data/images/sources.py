"""Conversion of paths, Pillow images and arrays to image sources."""

import os
import threading
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ppl_meta.data.images.color import normalize_image
from ppl_meta.data.images.decode import ImageContent, ImageSource
from ppl_meta.data.images.formats import IMAGE_FORMATS
from ppl_meta.errors import InputError

MAX_CHANNEL_COUNT = 4
_READ_LOCK = threading.Lock()  # a list may contain the same open file twice


def validate_image_size(height: int, width: int) -> None:
    """Raise `InputError` if `height` and `width` suggest feature vectors or a wrong dimension order."""
    shorter, longer = sorted((height, width))
    if shorter <= 1 or shorter <= MAX_CHANNEL_COUNT < longer:
        raise InputError(
            f"An array of height {height} and width {width} is not an image. "
            "Check the order of the axes. Feature vectors go to dataset_from_features, as [row, feature]."
        )


def convert_to_image_content(image: Any) -> ImageContent:
    """Validate `image` and convert it to a normalized Pillow image or a channels-last uint8 array.

    `image` is a Pillow image, or an array or tensor with its channels first or last. Its values are uint8, or
    floats in [0, 1].
    """
    if isinstance(image, Image.Image):
        return normalize_image(image.copy())
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).detach().cpu()
    array = np.asarray(image)
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[-1] > MAX_CHANNEL_COUNT:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if array.ndim != 2 and (array.ndim != 3 or array.shape[-1] not in (3, 4)):
        raise InputError(
            f"An image must be [height, width], with 1 or 3 channels first or last; got {list(array.shape)}."
        )
    validate_image_size(*array.shape[:2])
    if array.dtype.kind == "f" and 0 <= array.min() <= array.max() <= 1:
        return (255 * array).round().astype(np.uint8)
    if array.dtype != np.uint8:
        raise InputError(
            f"Images must be uint8, or floats from 0 to 1; got {array.dtype} from {array.min():g} to "
            f"{array.max():g}. Leave any normalisation to the encoder."
        )
    return array


def _read_pillow_content(image: Any) -> ImageContent:
    """Return the content of `image`. If it is not yet loaded, read its file, as for a path."""
    with _READ_LOCK:
        if not (getattr(image, "tile", None) and image.format in IMAGE_FORMATS and image.tell() == 0):
            return convert_to_image_content(image)
        if image.fp is None:
            raise OSError("its file was closed before it was loaded")
        image.fp.seek(0)
        return image.fp.read()


def convert_to_image_source(image: Any, index: int) -> ImageSource:
    """Wrap `image`, a path, Pillow image or array, in an `ImageSource` that is named by `index`."""
    if isinstance(image, ImageSource):
        return image
    if isinstance(image, str | os.PathLike):
        path = Path(image).expanduser()
        if path.is_dir():
            raise InputError(
                f"{image} is a directory. List its images, or use adapt_to_files and predict_files."
            )
        return ImageSource(os.fspath(image), None, path.read_bytes)
    if not isinstance(image, Image.Image | np.ndarray | Tensor):
        raise InputError(
            f"Image {index} must be a path, a Pillow image or an array, not a {type(image).__name__}."
        )
    read = _read_pillow_content if isinstance(image, Image.Image) else convert_to_image_content
    return ImageSource(f"image {index}", None, partial(read, image))
