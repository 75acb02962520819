"""Match the columns of a feature table by name."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ppl_meta.errors import InputError

FeatureNames = tuple[str, ...]
"""The name of each column, or an empty tuple if the columns have no names."""

_MAX_LISTED_NAMES = 5
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def read_column_names(table: Any) -> FeatureNames:
    """Return the column names of a pandas or Polars data frame, an Arrow table, or one row as a Series."""
    for attribute in ("column_names", "columns", "index"):
        # Look on the class, because pandas also exposes a column or a cell as an instance attribute.
        if hasattr(type(table), attribute) and not callable(names := getattr(table, attribute)):
            return tuple(map(str, names))
    return ()


def read_row_names(table: Any) -> Sequence[Any] | None:
    """Return the index of a pandas data frame, or None for a table whose rows have no names."""
    if isinstance(table, NamedArray):
        return table.row_names
    return table.index if hasattr(type(table), "iloc") and table.ndim == 2 else None


def is_number(text: str) -> bool:
    """Return whether `text` is a decimal number, with an optional sign and exponent."""
    return _NUMBER_PATTERN.fullmatch(text) is not None


def is_positional(names: FeatureNames) -> bool:
    """Return whether `names` is empty or is 0, 1, 2, ..., which pandas assigns to an unnamed array."""
    return all(name == str(index) for index, name in enumerate(names))


def match_columns(actual: FeatureNames, expected: FeatureNames) -> tuple[list[int] | None, FeatureNames]:
    """Return the indices that put `actual` in the order of `expected`, and the names of the result.

    The indices are None if no reordering is needed. Columns are matched by position only if one side has
    no names.
    """
    if actual == expected:
        return None, expected
    if set(actual) == set(expected):
        if duplicates := [name for name, count in (Counter(actual) | Counter(expected)).items() if count > 1]:
            raise InputError(
                f"Cannot match the feature columns by name: duplicate names {format_names(duplicates)}."
            )
        indices = {name: index for index, name in enumerate(actual)}
        return [indices[name] for name in expected], expected
    if is_positional(actual):
        return None, expected or actual
    if is_positional(expected):
        return None, actual
    missing, unexpected = _subtract_names(expected, actual), _subtract_names(actual, expected)
    differences = [
        f"{kind} {format_names(names)}"
        for kind, names in (("missing", missing), ("unexpected", unexpected))
        if names
    ]
    raise InputError(
        f"The feature columns differ from those of the training data or support set: "
        f"{'; '.join(differences)}. Rename or drop columns, or pass an array to match them by position."
    )


def _subtract_names(names: FeatureNames, excluded: FeatureNames) -> list[str]:
    excluded_set = set(excluded)
    return [name for name in names if name not in excluded_set]


@dataclass(frozen=True, slots=True)
class NamedArray:
    """Feature vectors [row, feature] with their column names, as read from a file."""

    values: Any
    column_names: FeatureNames
    row_names: Sequence[Any] | None = None


def format_names(names: Sequence[str | int]) -> str:
    """Format the first few `names` for a message, followed by the number omitted."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    listed = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed
