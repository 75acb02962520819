"""Treat the extreme cells of a feature table as missing values: impute them, and log which they are."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl_meta.data.columns import FeatureNames, format_names
from ppl_meta.data.extreme_cells import compute_medians, find_extreme_cells, find_extreme_queries

logger = logging.getLogger("ppl_meta")

_MAX_LISTED_ROWS = 10


class TableNames(NamedTuple):
    """The names of a table, its columns and its rows, for warnings. By default indices from 0 are used."""

    table: str
    columns: FeatureNames = ()
    rows: Sequence[Any] | None = None


class ImputationResult(NamedTuple):
    """The result of `impute_table`."""

    values: np.ndarray
    """[row, column]: the input itself if no cell is extreme, and otherwise an imputed copy."""
    mask: np.ndarray | None
    """[row, column]: True at each extreme cell, or None if there is none."""


def impute_table(
    values: np.ndarray,
    names: TableNames,
    labels: np.ndarray | None = None,
    reference: np.ndarray | None = None,
) -> ImputationResult:
    """Impute the extreme cells of a support set or of queries, and log one warning that names them.

    Args:
        values: Finite floats [row, column]. They are not modified.
        names: The names of the table, its columns and its rows.
        labels: For a support set, each row's class index, which is negative for an unlabelled row.
        reference: For queries, the imputed support set. No query affects the result for another.
    """
    if reference is not None:
        mask = find_extreme_queries(values, reference)
        imputed = values if mask is None else impute_from_neighbors(values, mask, reference)
    else:
        labels = np.full(len(values), -1) if labels is None else labels
        mask = find_extreme_cells(values, labels)
        imputed = values if mask is None else impute_from_classes(values, mask, labels)
    if mask is not None:
        log_extreme_cells(values, mask, names)
    return ImputationResult(imputed, mask)


def impute_from_classes(values: np.ndarray, mask: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `values` with the cells in `mask` set to the median of their class, or else of their column.

    A wholly missing row becomes a duplicate of another in its class, which a support set counts once.
    """
    medians = compute_medians(values, mask)
    imputed = np.where(mask, np.nan_to_num(medians), values)
    for label in np.unique(labels[mask.any(1) & (labels >= 0)]):
        rows = np.flatnonzero(labels == label)
        class_medians = compute_medians(values[rows], mask[rows])
        imputed[rows] = np.where(mask[rows] & ~np.isnan(class_medians), class_medians, imputed[rows])
        is_missing = mask[rows].all(1)
        imputed[rows[is_missing]] = imputed[rows[is_missing.argmin()]]
    return imputed


def impute_from_neighbors(queries: np.ndarray, mask: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return `queries` with the cells in `mask` copied from the nearest row of `reference`.

    The distance is the standardized L1 distance over the other columns. A row with no usable column gets the
    column means.
    """
    imputed, reference = queries.copy(), reference.astype(np.float64)
    means, stds = reference.mean(0), reference.std(0)
    inverse_scales = np.divide(1, stds, out=np.zeros_like(stds), where=stds > 0)
    for row in np.flatnonzero(mask.any(1)):
        weights = inverse_scales * ~mask[row]
        distances = np.abs(reference - queries[row]) @ weights
        imputed[row, mask[row]] = (reference[distances.argmin()] if weights.any() else means)[mask[row]]
    return imputed


def log_extreme_cells(values: np.ndarray, mask: np.ndarray, names: TableNames) -> None:
    """Log one warning with the location, by `names`, of the cells of `values` in `mask`."""
    rows = np.flatnonzero(mask.any(1))
    descriptions = [_describe_row(values[row], mask[row], int(row), names) for row in rows[:_MAX_LISTED_ROWS]]
    if len(rows) > _MAX_LISTED_ROWS:
        descriptions.append(f"and {len(rows) - _MAX_LISTED_ROWS} more rows")
    logger.warning(
        "Extreme cells in %s are treated as missing values: %s.", names.table, "; ".join(descriptions)
    )


def _describe_row(cells: np.ndarray, mask: np.ndarray, row: int, names: TableNames) -> str:
    columns = np.flatnonzero(mask).tolist()
    if mask.all():
        location = "all columns"
    else:
        column_names = [names.columns[index] for index in columns] if names.columns else columns
        location = f"column{'s' * (len(columns) > 1)} {format_names(column_names)}"
    return f"row {row if names.rows is None else names.rows[row]}, {location} ({max(cells[mask], key=abs):g})"
