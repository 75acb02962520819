"""Validation of feature vectors, and their conversion to tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_meta.data.columns import read_column_names
from ppl_meta.errors import InputError, summarize_error

MAX_FEATURE_COUNT = 65_536
_MAX_MAGNITUDE = 1e36  # sums of a few such values do not overflow float32
_MAX_OFFSET_TO_RANGE_RATIO = 1000  # at this ratio, float32 still resolves 10,000 levels of the range


def convert_to_vectors(features: Any, description: str = "Features") -> Tensor:
    """Validate `features` and convert them to a tensor, with no loss of precision.

    Args:
        features: A tensor, array, sparse matrix or data frame, [row, feature] or [task, row, feature].
        description: The subject of error messages.

    Returns:
        A finite float32 or float64 tensor of the same shape.
    """
    column_names = read_column_names(features)
    if isinstance(features, Tensor):
        features = features.detach().to_dense()
        vectors = features if features.dtype == torch.float64 or features.is_complex() else features.float()
    else:
        vectors = _convert_array_to_tensor(
            features.toarray() if hasattr(features, "toarray") else features, description
        )
    if vectors.is_complex():
        raise InputError(f"{description} must be real numbers; got {vectors.dtype}.")
    if vectors.dim() not in (2, 3) or vectors.numel() == 0:
        raise InputError(
            f"{description} must have shape [row, feature], and not be empty; got {list(vectors.shape)}."
        )
    if vectors.shape[-1] > MAX_FEATURE_COUNT:
        raise InputError(
            f"{description} have {vectors.shape[-1]:,} columns, and the limit is {MAX_FEATURE_COUNT:,}."
        )
    max_magnitude = float(torch.stack(vectors.aminmax()).abs().max())
    if 0 < max_magnitude < 1 / _MAX_MAGNITUDE:
        raise InputError(
            f"{description} must reach a magnitude of {1 / _MAX_MAGNITUDE:g}, "
            f"but the largest is {max_magnitude:g}. Rescale them."
        )
    if not max_magnitude <= _MAX_MAGNITUDE:
        *_, row, column = index = (~(vectors.abs() <= _MAX_MAGNITUDE)).nonzero()[0].tolist()
        name = repr(column_names[column]) if column_names else column
        raise InputError(
            f"{description} must be finite and below {_MAX_MAGNITUDE:g}, but row {row}, column {name} is "
            f"{float(vectors[tuple(index)]):g}."
        )
    return vectors


def _convert_array_to_tensor(features: Any, description: str) -> Tensor:
    try:
        array = np.asarray(features)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"they are {array.dtype}")
        fits_float32 = array.dtype.kind != "O" and np.can_cast(array.dtype, np.float32)
        return torch.from_numpy(array.astype(np.float32 if fits_float32 else np.float64, order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        reason = _describe_non_numeric_cell(features) or summarize_error(error)
        raise InputError(f"{description} must be a table of numbers, [row, feature] ({reason}).") from None


def _describe_non_numeric_cell(table: Any) -> str | None:
    """Return the location and value of the first non-numeric cell, if `table` has named columns."""
    if not (column_names := read_column_names(table)):
        return None
    for (*row, column), cell in np.ndenumerate(np.asarray(table, object)):
        try:
            float(cell)
        except (TypeError, ValueError):
            return f"row {row[0] if row else 0}, column {column_names[column]!r} is {cell!r}"
    return None


def compute_origin(vectors: Tensor) -> tuple[float, ...]:
    """Return the offset to subtract from each column of `vectors` [row, feature] before casting to float32.

    The result is empty unless some column's offset is large relative to its range.
    """
    if vectors.dtype != torch.float64:
        return ()
    low, high = vectors.aminmax(dim=0)
    has_large_offset = (low.abs() > _MAX_OFFSET_TO_RANGE_RATIO * (high - low)) & (high > low)
    return tuple(low.where(has_large_offset, 0).tolist()) if has_large_offset.any() else ()
