"""Convert a table from a file to features, labels and splits, by the names of its columns."""

import logging
import re
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_meta.data.columns import FeatureNames, format_names, is_number, is_positional, match_columns
from ppl_meta.data.dataset import SPLIT_ALIASES
from ppl_meta.data.feature_validation import convert_to_vectors
from ppl_meta.data.features import FeatureTable
from ppl_meta.data.files import normalize_unicode
from ppl_meta.data.label_checks import is_missing_value
from ppl_meta.data.labeled_images import get_column_role
from ppl_meta.data.labels import convert_labels_to_strings
from ppl_meta.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger("ppl_meta")

_EXTRA_ROLES = {"labels": "label", "target": "label", "splits": "split"}
_IDENTIFIER_PATTERN = re.compile(r"|id|index|idx|unnamed: \d+(\.\d+)*|level_\d+|(sample|row|image)[_ ]?id")
_LOCALIZED_NUMBER_PATTERN = re.compile(r"[+-]?\d[\d.]*[,\s][\d.,\s]+")
HEADER_HINT = "The first row must be the only header, and name the columns."


def classify_table_column(name: str, expected_names: FeatureNames = ()) -> str:
    """Return "label", "split", "identifier" or "feature". A name in `expected_names` is a feature."""
    if name in expected_names:
        return "feature"
    role = get_column_role(name) or _EXTRA_ROLES.get(name.lower())
    return (
        "identifier" if role == "file" or _IDENTIFIER_PATTERN.fullmatch(name.lower()) else role or "feature"
    )


def convert_frame(frame: "pd.DataFrame", labelled: bool, expected_names: FeatureNames) -> FeatureTable:
    """Validate `frame` and convert it to a feature table.

    Args:
        frame: The table. Its index holds the row numbers to show in error messages.
        labelled: Whether to read the labels and any splits.
        expected_names: The learner's column names. If there are any, exactly those columns are the features.
    """
    roles = [classify_table_column(name, expected_names) for name in frame.columns]
    selected = {
        role: frame.loc[:, [item == role for item in roles]] for role in ("label", "split", "feature")
    }
    if labelled and "label" not in roles:
        raise InputError(
            "It needs a header row with a column named label, class, category or target, but its first row "
            f"has {format_names([*frame])}. To list images, name the columns file and label."
        )
    for role in ("label", "split"):
        if labelled and roles.count(role) > 1:
            raise InputError(f"More than one column could be the {role}: {format_names([*selected[role]])}.")
    if frame.empty:
        raise InputError("It has no data rows.")
    features = _expand_vector_columns(selected["feature"])
    if not labelled and roles.count("feature") == len(roles):
        _require_header(tuple(features.columns), expected_names)
    features = _select_features(features, expected_names)
    if features.empty:
        raise InputError("It has no feature columns. To list images, name the columns file and label.")
    vectors, feature_names = convert_to_vectors(_convert_cells(features)), tuple(features.columns)
    if not labelled:
        return FeatureTable(vectors, [], [], feature_names)
    labels = _read_labels(selected["label"].iloc[:, 0])
    splits: list[str | None] = [None] * len(labels)
    if "split" in roles:
        splits = _read_splits(selected["split"].iloc[:, 0])
    if ignored := [
        name for name in frame.columns if name and classify_table_column(name, expected_names) == "identifier"
    ]:
        logger.info("Identifier columns are not used as features: %s", format_names(ignored))
    return FeatureTable(vectors, labels, splits, feature_names)


def _require_header(names: FeatureNames, expected_names: FeatureNames) -> None:
    """Raise `InputError` if the column `names` are numbers that look like the first row of data."""
    is_known = set(names) == set(expected_names) or set(names) == set(map(str, range(len(names))))
    if not is_known and all(map(is_number, names)):
        raise InputError(f"Its header holds only numbers: {format_names(names)}. {HEADER_HINT}")


def _expand_vector_columns(features: "pd.DataFrame") -> "pd.DataFrame":
    """Replace each column of lists, as Parquet stores embeddings, with one column per element."""
    import pandas as pd

    if not any(isinstance(cell, np.ndarray) for cell in features.iloc[0]):
        return features
    parts = []
    for name, column in features.items():
        if not isinstance(first := column.iloc[0], np.ndarray):
            parts.append(column.to_frame())
            continue
        for row, cell in column.items():
            if np.shape(cell) != (first.size,):
                raise InputError(f"Row {row}, column {name!r} is not a vector of {first.size} numbers.")
        template = "{index}" if features.shape[1] == 1 else "{name}[{index}]"
        names = [template.format(name=name, index=index) for index in range(first.size)]
        parts.append(pd.DataFrame(np.stack(column.tolist()), features.index, names))
    return pd.concat(parts, axis=1)


def _select_features(features: "pd.DataFrame", expected_names: FeatureNames) -> "pd.DataFrame":
    """Return the columns `expected_names` of `features`, matched case-insensitively, if both have names."""
    names: FeatureNames = tuple(features.columns)
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"It has duplicate column names: {format_names(duplicates)}. {HEADER_HINT}")
    if is_positional(expected_names) or is_positional(names):
        return features
    exact_names = set(names) & set(expected_names)
    spellings = {name.strip().casefold(): name for name in expected_names if name not in exact_names}
    names = tuple(name if name in exact_names else spellings.pop(name.casefold(), name) for name in names)
    if not set(expected_names) <= set(names):
        match_columns(names, expected_names)  # raises, and lists the differences
    if ignored := sorted(set(names) - set(expected_names)):
        logger.info(
            "Columns that are not among the learner's features are not used: %s", format_names(ignored)
        )
    return features.set_axis(names, axis=1)[list(expected_names)]


def _convert_cells(features: "pd.DataFrame") -> np.ndarray:
    """Return finite numbers [row, feature], or raise an error that names the first invalid cell."""
    import pandas as pd

    columns = []
    for name, column in features.items():
        numbers = column if column.dtype.kind in "biuf" else pd.to_numeric(_format_cells(column), "coerce")
        is_narrow = column.dtype.kind == "f" and column.dtype.itemsize <= 4
        values = numbers.to_numpy(np.float32 if is_narrow else np.float64, na_value=np.nan)
        if len(invalid_rows := np.flatnonzero(~np.isfinite(values))):
            raise InputError(_describe_invalid_cells(str(name), column.iloc[invalid_rows], len(column)))
        columns.append(values)
    return np.stack(columns, axis=1)


def _format_cells(column: "pd.Series") -> "pd.Series":
    """Return `column` as text for `to_numeric`, which would otherwise convert timestamps to nanoseconds."""
    return column.astype(str).str.strip().str.lower().replace({"true": "1", "false": "0"})


def _describe_invalid_cells(name: str, cells: "pd.Series", row_count: int) -> str:
    location, text = f"Row {cells.index[0]}, column {name!r}", str(cells.iloc[0]).strip()
    others = f" The column has {len(cells) - 1} more invalid cells." if len(cells) > 1 else ""
    if cells.isna().iloc[0] or not text or is_missing_value(text):
        return f"{location} is a missing value.{others} Fill it in, or remove the row."
    if _LOCALIZED_NUMBER_PATTERN.fullmatch(text):
        advice = "Write numbers with a decimal point and no thousands separators."
    elif len(cells) == row_count:
        advice = (
            "Remove the column, encode it as numbers, or name it id. "
            "To list images, name the columns file and label."
        )
    else:
        advice = "Correct the cell, or remove the row."
    return f"{location} is {text[:40]!r}, which is not a finite number.{others} {advice}"


def _read_text_cells(column: "pd.Series") -> list[str]:
    if (is_missing := column.isna()).any():
        raise InputError(f"Row {is_missing.idxmax()}, column {column.name!r} is empty.")
    cells: list[Any] = column.tolist()
    cells = [cell.decode() if isinstance(cell, bytes) else cell for cell in cells]
    return [normalize_unicode(name.strip()) for name in convert_labels_to_strings(cells)]


def _read_labels(column: "pd.Series") -> list[str]:
    labels = _read_text_cells(column)
    for row, label in zip(column.index, labels, strict=True):
        if not label or is_missing_value(label):
            raise InputError(
                f"Row {row}, column {column.name!r}: the label {label!r} marks a missing value. "
                "Label the row or remove it. If it is a class, give it another name."
            )
    if labels[-1].lower() in ("total", "totals", "sum") and labels.count(labels[-1]) == 1:
        raise InputError(f"Row {column.index[-1]} has the label {labels[-1]!r}. Remove the row of totals.")
    return labels


def _read_splits(column: "pd.Series") -> list[str | None]:
    names = _read_text_cells(column)
    for row, name in zip(column.index, names, strict=True):
        if name.lower() not in SPLIT_ALIASES:
            raise InputError(f"Row {row}, column {column.name!r}: {name!r} is not train, val or test.")
    return [SPLIT_ALIASES[name.lower()] for name in names]
