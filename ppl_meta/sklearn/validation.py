"""scikit-learn's input validation, which costs as much as a fit, with a fast path for NumPy arrays."""

import warnings
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import validate_data


def _is_finite_matrix(X: Any) -> bool:
    is_matrix = type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and X.dtype.char in "fd"
    return is_matrix and bool(np.isfinite(X).all())


def _is_label_vector(y: Any) -> bool:
    return type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuU"


def validate_examples(estimator: BaseEstimator, X: Any, y: Any, reset: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `X` in float64 and `y`. With `reset`, record the columns in `estimator`; else check them."""
    is_valid = _is_finite_matrix(X) and _is_label_vector(y) and len(X) == len(y)
    X, y = validate_data(estimator, X, y, reset=reset, skip_check_array=is_valid, dtype=np.float64)
    return X.astype(np.float64, copy=False), y


def validate_queries(estimator: BaseEstimator, X: Any) -> np.ndarray:
    """Return `X` in float64, after checking its columns against those recorded in `estimator`."""
    X = validate_data(estimator, X, reset=False, skip_check_array=_is_finite_matrix(X), dtype=np.float64)
    return X.astype(np.float64, copy=False)


def collect_classes(y: np.ndarray, *declared: Any) -> np.ndarray:
    """Return the sorted union of `y` and the arrays `declared`. Raise ValueError for regression targets."""
    if not declared and _is_label_vector(y):
        return np.unique(y)
    with warnings.catch_warnings():  # one example per class does not indicate regression targets here
        warnings.filterwarnings("ignore", "The number of unique classes")
        check_classification_targets(y)
        return unique_labels(y, *declared)
