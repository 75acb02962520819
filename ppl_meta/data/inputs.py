"""Conversion of the arguments of `adapt` and `predict` to batches of tensors."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ppl_meta.data.columns import FeatureNames, NamedArray, match_columns, read_column_names, read_row_names
from ppl_meta.data.feature_validation import convert_to_vectors
from ppl_meta.data.framing import Framing
from ppl_meta.data.images.decode import ImageSource, load_framed_images
from ppl_meta.data.images.sources import MAX_CHANNEL_COUNT, convert_to_image_source, validate_image_size
from ppl_meta.data.table_framing import get_feature_names
from ppl_meta.errors import InputError
from ppl_meta.structures.episode import ImageShape

DECODE_CHUNK_SIZE = 256
_UINT8_RANGE_THRESHOLD = 32  # above any standardized pixel value, so the range is probably 0-255
_MAX_OVERSHOOT = 0.3  # of bicubic resizing at a sharp edge


class Inputs(NamedTuple):
    """A lazily decoded batch of inputs. A feature vector has the image shape `(feature_count, 1, 1)`."""

    batch_shape: tuple[int, ...]
    """[image], or [task, image] if the argument had a task dimension."""
    image_shape: ImageShape
    chunks: Iterable[Tensor]
    """Floats [task, image, channel, height, width], split by image. It may be iterable only once."""
    feature_names: FeatureNames = ()
    """The names of the channels, for feature vectors that have them."""
    row_names: Sequence[Any] | None = None
    """A data frame's index, or a file's row numbers."""

    @classmethod
    def from_tensor(cls, images: Tensor) -> "Inputs":
        """Wrap `images` [image, channel, height, width], which may have a leading task dimension."""
        batch_shape, shape = tuple(images.shape[:-3]), ImageShape(*images.shape[-3:])
        return cls(batch_shape, shape, [images if len(batch_shape) == 2 else images[None]])


def concatenate_batches(batches: Iterable[Tensor]) -> Tensor:
    """Concatenate `batches` [task, image, ...] along the image dimension. A single batch is not copied."""
    batches = list(batches)
    return batches[0] if len(batches) == 1 else torch.cat(batches, 1)


def convert_to_inputs(
    inputs: Any, expected_shape: ImageShape | None, framing: Framing | None, feature_names: FeatureNames = ()
) -> Inputs:
    """Validate and convert the images or feature vectors that a user has passed.

    An array that has `expected_shape` is used unchanged. Other images are preprocessed as files are.

    Args:
        inputs: Paths, Pillow images, arrays, tensors or tables.
        expected_shape: The learner's input shape, if it is built. The default is the shape of `framing`.
        framing: The learner's preprocessing, if it has one.
        feature_names: The order in which to put named columns. The default is the names in `framing`.
    """
    expected_shape = expected_shape or (framing.shape if framing else None)
    if expected_shape.is_feature_vector if expected_shape else _has_feature_shape(inputs):
        return _convert_features(inputs, expected_shape, framing, feature_names or get_feature_names(framing))
    if isinstance(inputs, str | os.PathLike | Image.Image):
        inputs = [inputs]
    if isinstance(inputs, Tensor) or (isinstance(inputs, np.ndarray) and inputs.dtype.kind not in "OU"):
        return _convert_image_array(inputs, expected_shape, framing)
    if not isinstance(inputs, Iterable) or isinstance(inputs, Mapping | set | bytes):
        raise InputError(
            f"Images must be a list of paths or Pillow images, or an array, not a {type(inputs).__name__}."
        )
    items = list(inputs)
    if not items:
        raise InputError("There are no images in an empty list.")
    shapes = {getattr(item, "shape", None) for item in items}
    if len(shapes) == 1 and None not in shapes and (framing is None or shapes == {expected_shape}):
        return _convert_image_array(
            torch.stack([*map(_convert_to_float_pixels, items)]), expected_shape, framing
        )
    return _convert_image_list(items, require_image_framing(framing))


def require_image_framing(framing: Framing | None) -> Framing:
    """Return `framing`, or raise `InputError` if it is None or is for feature vectors."""
    if framing is None:
        raise InputError(
            "This learner has no image preprocessing settings. Train it, or use a pretrained encoder."
        )
    if framing.features:
        raise InputError(f"This learner takes {framing.shape.description}, not images.")
    return framing


def _convert_image_list(items: Iterable[Any], framing: Framing) -> Inputs:
    sources: list[ImageSource] = [convert_to_image_source(item, index) for index, item in enumerate(items)]

    def decode_chunks() -> Iterator[Tensor]:
        for start in range(0, len(sources), DECODE_CHUNK_SIZE):
            yield load_framed_images(sources, slice(start, start + DECODE_CHUNK_SIZE), framing)[0][None]

    return Inputs((len(sources),), framing.shape, decode_chunks())


def _convert_image_array(
    images: Tensor | np.ndarray, expected_shape: ImageShape | None, framing: Framing | None
) -> Inputs:
    if 0 in images.shape:
        raise InputError(f"There are no images in a tensor of shape {list(images.shape)}.")
    if images.ndim == 3 and framing is not None:
        images = _expand_to_4d(images, framing.shape)
    if images.ndim in (4, 5) and images.shape[-3:] != expected_shape:
        if framing is not None:
            inputs = _convert_image_list(images.reshape(-1, *images.shape[-3:]), framing)
            if images.ndim == 4:
                return inputs
            return Inputs.from_tensor(
                concatenate_batches(inputs.chunks)[0].unflatten(0, tuple(images.shape[:2]))
            )
        if images.shape[-1] <= MAX_CHANNEL_COUNT < images.shape[-3]:
            images = _convert_to_float_pixels(images).movedim(-1, -3).contiguous()
    if images.ndim not in (4, 5) or (expected_shape and images.shape[-3:] != expected_shape):
        shape_hint = f", and this learner takes {expected_shape}" if expected_shape else ""
        raise InputError(
            "Images must have shape [image, channel, height, width], with an optional leading task dimension"
            f"{shape_hint}; got {list(images.shape)}."
        )
    if expected_shape is None:
        validate_image_size(*images.shape[-2:])
    return Inputs.from_tensor(_convert_to_float_pixels(images))


def _expand_to_4d(images: Any, expected_shape: ImageShape) -> Any:
    """Reshape the 3-D `images`, one image or a stack of greyscale images, to 4-D."""
    if images.shape[-1] <= MAX_CHANNEL_COUNT or images.shape == expected_shape:
        return images[None]
    if len(images) == 3:
        raise InputError(
            f"An array of shape {list(images.shape)} may be one colour image or three greyscale images. "
            "Pass a list of images."
        )
    return images[:, None]


def _convert_to_float_pixels(images: Tensor | np.ndarray) -> Tensor:
    images = images.detach() if isinstance(images, Tensor) else torch.from_numpy(images.copy())
    if images.dtype == torch.uint8:
        return images / 255
    if not images.is_floating_point():
        raise InputError(f"Images must be uint8, or floats from 0 to 1; got {images.dtype}.")
    return images


def _has_feature_shape(inputs: Any) -> bool:
    return (
        getattr(inputs, "ndim", None) == 2 or isinstance(inputs, NamedArray) or _has_1x1_spatial_shape(inputs)
    )


def _has_1x1_spatial_shape(inputs: Any) -> bool:
    """Return whether `inputs` has shape [..., row, feature, 1, 1], as `Split.images` returns features."""
    return getattr(inputs, "ndim", 0) > 3 and inputs.shape[-2:] == (1, 1)


def _convert_table(table: Any, feature_names: FeatureNames) -> tuple[Tensor, FeatureNames]:
    """Return `table` as vectors with the columns in the order of `feature_names`, and their names."""
    description = "This learner's inputs are features, which"
    if isinstance(table, list | tuple) and any(map(read_column_names, table)):
        items = []  # a data frame for each task, or a Series for each row
        for item in table:
            order, feature_names = match_columns(read_column_names(item), feature_names)
            items.append(item if order is None else np.asarray(item)[..., order])
        return convert_to_vectors(items, description), feature_names
    order, feature_names = match_columns(read_column_names(table), feature_names)
    vectors = convert_to_vectors(table.values if isinstance(table, NamedArray) else table, description)
    return vectors if order is None else vectors[..., order], feature_names


def _convert_features(
    features: Any, expected_shape: ImageShape | None, framing: Framing | None, feature_names: FeatureNames
) -> Inputs:
    if _has_1x1_spatial_shape(features):
        vectors, framing = convert_to_vectors(features[..., 0, 0]), None
    else:
        vectors, feature_names = _convert_table(features, feature_names)
    if expected_shape and vectors.shape[-1] != expected_shape.channels:
        raise InputError(f"This learner takes {expected_shape.description}; got {list(vectors.shape)}.")
    framing = framing or Framing.of_features(vectors.shape[-1])
    inputs = Inputs.from_tensor(framing.view_features(vectors))
    return inputs._replace(feature_names=feature_names, row_names=read_row_names(features))


def validate_pixel_range(images: Tensor) -> Tensor:
    """Return `images`, or raise `InputError` unless they are feature vectors or lie roughly in [0, 1]."""
    if ImageShape(*images.shape[-3:]).is_feature_vector:
        return images
    low, high = torch.stack(images.aminmax()).tolist()
    if not np.isfinite([low, high]).all():
        raise InputError("The images contain NaN or infinite values.")
    if low < -_MAX_OVERSHOOT or high > 1 + _MAX_OVERSHOOT:
        advice = (
            "Divide by 255"
            if low >= 0 and high > _UINT8_RANGE_THRESHOLD
            else "Leave any normalisation to the encoder"
        )
        raise InputError(
            f"Float images must be in [0, 1], but these range from {low:.3g} to {high:.3g}. {advice}."
        )
    return images
