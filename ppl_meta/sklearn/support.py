"""Convert the estimator's examples to a support set."""

import numpy as np
import torch

from ppl_meta.errors import InputError
from ppl_meta.structures.episode import SupportImages
from ppl_meta.utils.duplicates import compute_duplicate_mask

MAX_GRAM_SIZE = 8192
"""The limit on the number of examples or of features, whichever is smaller."""
_MAX_EXPECTED_COLLISIONS = 0.01


def build_support(features: np.ndarray, labels: np.ndarray) -> SupportImages:
    """Return a one-task support set from float64 `features` [row, feature] and class indices `labels`."""
    if min(features.shape) > MAX_GRAM_SIZE:
        raise InputError(
            f"There are {len(features):,} examples of {features.shape[1]:,} features. "
            f"One of these counts must be at most {MAX_GRAM_SIZE:,}."
        )
    rows = _select_distinct_rows(features, labels)
    return SupportImages.from_labels(
        torch.from_numpy(features[rows])[None], torch.from_numpy(labels[rows])[None], int(labels.max()) + 1
    )


def _select_distinct_rows(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return row indices without each class's duplicates, unless rows are likely to repeat by chance."""
    is_duplicate = compute_duplicate_mask(torch.tensor(features)[..., None, None], torch.tensor(labels))
    rows = np.flatnonzero(~is_duplicate)
    if len(rows) == len(labels):
        return rows
    expected_collisions = len(rows) ** 2 / 2  # if the columns were independent
    for column in features[rows].T:
        frequencies = np.unique(column, return_counts=True)[1] / len(rows)
        expected_collisions *= float(frequencies @ frequencies)
        if expected_collisions <= _MAX_EXPECTED_COLLISIONS:
            return rows
    return np.arange(len(labels))
