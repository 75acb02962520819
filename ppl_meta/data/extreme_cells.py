"""Detect the cells of a feature table that are missing-value codes or gross errors.

A cell is extreme if it is many times farther from its column's median than all the ordinary cells are.
The test is for a gap and not for a quantile, so a heavy tail passes. docs/data.md gives the thresholds.
"""

from typing import NamedTuple

import numpy as np

_MIN_RATIO = 20
_COINCIDENCE_PROBABILITY = 1e-6  # per table, that a few ordinary cells are that close together by chance
_HEAVY_TAIL_RATIO = 5000  # divided by the number of inliers, since a larger sample leaves smaller gaps
_SHARED_SCALE_COLUMN_COUNT, _SHARED_SCALE_RATIO, _MIXED_SCALE_RATIO = 32, 10, 1e4
_SINGLETON_RATIO, _FEW_CLASS_COUNT, _FEW_CLASS_SINGLETON_RATIO = 100, 3, 1e4
_SAMPLE_FRACTIONS = np.arange(15) * 0.618034 % 1  # the golden ratio avoids any period in the rows
_SENTINEL_MAGNITUDES = np.array([999, 999.9, 9999, 9999.9, 99_999, 999_999, 9_999_999])
_NEGATIVE_SENTINEL_RATIO, _POSITIVE_SENTINEL_RATIO = 1, 10  # 999 is also a common price


class _InlierStatistics(NamedTuple):
    """Statistics [..., column] of the ordinary cells."""

    medians: np.ndarray
    radii: np.ndarray
    """The largest distance from the median."""
    counts: np.ndarray
    """The number of cells that differ from the median."""
    is_nonnegative: np.ndarray
    is_nonpositive: np.ndarray

    def compute_limits(self, all_radii: np.ndarray, table_radius: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the largest ordinary distances below and above the median. `all_radii` is by column."""
        radii, counts = self.radii.astype(np.float64), np.maximum(self.counts, 1)
        if _has_shared_scale(all_radii, table_radius):
            limits = np.maximum(_MIN_RATIO * radii, _SHARED_SCALE_RATIO * table_radius)
            return limits, limits
        # n uniform values all fall in the first 1 / ratio of their range with probability ratio ** -n.
        ratios = (len(all_radii) / _COINCIDENCE_PROBABILITY) ** (1 / counts)
        limits = np.where(radii > 0, np.maximum(ratios, _MIN_RATIO) * radii, np.inf)
        # A column of one sign may have a heavy tail, as amounts do, or a second mode nearer to zero.
        tail_ratios, magnitudes = _HEAVY_TAIL_RATIO / counts, np.abs(self.medians)
        outward = np.maximum(limits, tail_ratios * (magnitudes + radii))
        inward = np.maximum(limits, np.minimum(tail_ratios * radii, magnitudes))
        lower = np.select([self.is_nonpositive, self.is_nonnegative], [outward, inward], limits)
        upper = np.select([self.is_nonnegative, self.is_nonpositive], [outward, inward], limits)
        table_limits = np.maximum(_MIN_RATIO * radii, _MIXED_SCALE_RATIO * table_radius or np.inf)
        return np.minimum(lower, table_limits), np.minimum(upper, table_limits)


def find_extreme_cells(values: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    """Return a mask of the extreme cells in `values` [row, column], or None if there are none.

    `labels` holds each row's class index, which is negative for an unlabelled row.
    """
    low, high = values.min(0), values.max(0)
    has_sentinel = _is_sentinel(np.concatenate([low, high])).any()
    outliers = _find_outliers(values, labels, low, high)
    if outliers is None and not has_sentinel:
        return None
    mask = np.zeros(values.shape, bool) if outliers is None else outliers
    is_sentinel = _is_sentinel(values)
    is_inlier = ~(is_sentinel | mask)
    sentinel_mask = is_sentinel & _is_outside_sentinel_limits(
        values,
        values.min(0, where=is_inlier, initial=np.inf),
        values.max(0, where=is_inlier, initial=-np.inf),
    )
    if sentinel_mask.any():  # frequent sentinels can mask other outliers
        filled = np.where(sentinel_mask, compute_medians(values, sentinel_mask), values)
        outliers = _find_outliers(filled, labels, filled.min(0), filled.max(0))
        mask |= sentinel_mask if outliers is None else sentinel_mask | outliers
    return _extend_mask_along_rows(values, mask)


def find_extreme_queries(queries: np.ndarray, reference: np.ndarray) -> np.ndarray | None:
    """Return a mask of the cells of `queries` that are extreme relative to `reference`, or None."""
    low, high = reference.min(0), reference.max(0)
    query_low, query_high = queries.min(0), queries.max(0)
    mask = None
    if max(-query_low.min(), query_high.max()) >= _SENTINEL_MAGNITUDES[0]:
        mask = _is_sentinel(queries) & _is_outside_sentinel_limits(queries, low, high)
    # Upper bounds on the distances from the median, and lower bounds on the radii.
    extents, half_ranges = np.maximum(query_high - low, high - query_low), (high - low) / 2
    table_radius = float(half_ranges.max())
    if _has_shared_scale(half_ranges, 2 * table_radius):
        is_candidate = extents > _SHARED_SCALE_RATIO * table_radius
    else:
        is_candidate = extents > _MIN_RATIO * half_ranges
    if is_candidate.any():
        medians = _compute_lower_medians(reference)
        radii = np.abs(reference - medians).max(0)
        inliers = _InlierStatistics(medians, radii, (reference != medians).sum(0), low >= 0, high <= 0)
        lower, upper = inliers.compute_limits(radii, float(radii.max()))
        outliers = (medians - queries > lower) | (queries - medians > upper)
        mask = outliers if mask is None else mask | outliers
    return None if mask is None else _extend_mask_along_rows(queries, mask)


def compute_medians(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return each column's median over the cells outside `mask`, or NaN if it has no such cell."""
    ordered, counts = np.sort(np.where(mask, np.nan, values), axis=0), (~mask).sum(0)
    columns = np.arange(values.shape[1])
    return (ordered[(counts - 1) // 2, columns] + ordered[counts // 2, columns]) / 2


def _compute_lower_medians(values: np.ndarray) -> np.ndarray:
    return np.sort(values, axis=0)[(len(values) - 1) // 2]


def _is_sentinel(values: np.ndarray) -> np.ndarray:
    """Return where `values` equal a conventional missing-value code, such as -999."""
    magnitudes = np.abs(values)
    mask = magnitudes >= _SENTINEL_MAGNITUDES[0]
    if mask.any():
        with np.errstate(over="ignore"):  # a magnitude beyond float32 is no sentinel
            candidates = magnitudes[mask].astype(np.float32)
        mask[mask] = np.isin(candidates, _SENTINEL_MAGNITUDES.astype(np.float32))
    return mask


def _is_outside_sentinel_limits(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return where `values` are too far outside the range of their column to be valid.

    `low` and `high` bound each column's other values, and are infinite if it has none.
    """
    has_values = low <= high
    low, high = np.where(has_values, low, 0), np.where(has_values, high, 0)
    scale = np.maximum(high - low, np.minimum(np.abs(low), np.abs(high)) * (np.sign(values) == np.sign(low)))
    distances = np.maximum(low - values, values - high)
    return has_values & (
        distances > np.where(values < 0, _NEGATIVE_SENTINEL_RATIO, _POSITIVE_SENTINEL_RATIO) * scale
    )


def _find_outliers(
    values: np.ndarray, labels: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray | None:
    """Return a mask of the cells of `values` that a gap separates from the rest of their column, or None.

    `low` and `high` are the minimum and maximum of each column.
    """
    if (row_count := len(values)) < 3:
        return None
    max_count = max(1, min(row_count // 4, 5), row_count // 10)
    columns, radii, row_radius = _screen_columns(values, low, high, max_count)
    if not len(columns):
        return None
    candidates = values[:, columns]
    medians = _compute_lower_medians(candidates)
    distances = np.abs(candidates - medians)
    # Each of the largest distances is tested as the first outlier, with all smaller ones as the inliers.
    order = np.argsort(distances, axis=0)
    ordered = np.take_along_axis(candidates, order, axis=0)
    tail = np.take_along_axis(distances, order[-max_count - 1 :], axis=0)
    if not (tail[1:] > _MIN_RATIO * tail[:-1]).any():
        return None
    radii[columns], inlier_rows = tail[0], slice(-max_count - 1, -1)
    inliers = _InlierStatistics(
        medians,
        tail[:-1],
        np.cumsum(ordered != medians, axis=0)[inlier_rows],
        np.minimum.accumulate(ordered)[inlier_rows] >= 0,
        np.maximum.accumulate(ordered)[inlier_rows] <= 0,
    )
    lower, upper = inliers.compute_limits(radii, max(float(radii.max()), row_radius))
    is_gap = tail[1:] > np.where(ordered[-max_count:] < medians, lower, upper)
    inlier_radii = np.where(is_gap, tail[:-1], np.inf).min(0)
    outliers = distances > inlier_radii
    if not outliers.any():
        return None
    _exempt_distant_classes(outliers, labels, distances, inlier_radii)
    mask = np.zeros(values.shape, bool)
    mask[:, columns] = outliers
    return mask


def _screen_columns(
    values: np.ndarray, low: np.ndarray, high: np.ndarray, max_count: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the columns that may have outliers, each column's radius, and a typical row's largest distance.

    Distances are from the median of a fixed number of rows, so the cost is linear.
    """
    sample = (
        values
        if len(values) <= 2 * len(_SAMPLE_FRACTIONS)
        else values[(_SAMPLE_FRACTIONS * len(values)).astype(int)]
    )
    centers = _compute_lower_medians(sample)
    radii = np.maximum(high - centers, centers - low)
    row_radius = float(_compute_lower_medians(np.abs(sample - centers).max(1)))
    if radii.max() <= _SHARED_SCALE_RATIO * row_radius and _has_shared_scale(radii, row_radius):
        return np.empty(0, int), radii, row_radius
    # With a gap, inliers are within 2 inlier radii of the centre, and the outlier is beyond _MIN_RATIO - 1.
    margins = radii * (2 / (_MIN_RATIO - 1))
    distant_counts = ((values > centers + margins) | (values < centers - margins)).sum(0, dtype=np.int32)
    return np.flatnonzero((distant_counts <= max_count) & (radii > 0)), radii, row_radius


def _has_shared_scale(radii: np.ndarray, table_radius: float) -> bool:
    """Return whether many columns have about the table's radius, as those of embeddings do."""
    return int(np.count_nonzero(radii > table_radius / _SHARED_SCALE_RATIO)) >= _SHARED_SCALE_COLUMN_COUNT


def _exempt_distant_classes(
    outliers: np.ndarray, labels: np.ndarray, distances: np.ndarray, inlier_radii: np.ndarray
) -> None:
    """Clear `outliers` where they may be what distinguishes a class."""
    class_sizes = np.bincount(labels[labels >= 0])
    # With few classes, the inlier radius says little about the distance between classes.
    has_few_classes = np.count_nonzero(class_sizes) <= _FEW_CLASS_COUNT
    singleton_ratio = _FEW_CLASS_SINGLETON_RATIO if has_few_classes else _SINGLETON_RATIO
    rows = np.flatnonzero(outliers.any(1) & (labels >= 0))
    for label in np.unique(labels[rows]):
        members = rows[labels[rows] == label]
        if class_sizes[label] == 1:
            outliers[members] &= distances[members] / singleton_ratio > inlier_radii
        else:
            outliers[members] &= 2 * outliers[members].sum(0) <= class_sizes[label]


def _extend_mask_along_rows(values: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
    """Extend `mask` to `values` that equal a masked cell of their row, and to rows over half masked."""
    rows = np.flatnonzero(mask.any(1))
    for row in rows:
        cells = values[row]
        # Zero is extreme in a column with a large offset, but says nothing about other columns.
        mask[row] |= np.isin(cells, cells[mask[row]]) & (np.abs(cells) >= _SENTINEL_MAGNITUDES[0])
        mask[row] |= 2 * mask[row].sum() > len(cells)
    return mask if len(rows) else None
