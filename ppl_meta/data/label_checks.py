"""Detection of missing-value markers and misspelled labels, which would otherwise become classes."""

import logging
import re
import unicodedata
from collections.abc import Collection, Iterable

from ppl_meta.data.labels import find_equivalent_labels
from ppl_meta.errors import InputError

logger = logging.getLogger("ppl_meta")

# Spreadsheets' errors in several languages, then what R, pandas and databases write. "None" may be a class.
_MISSING_VALUE_PATTERN = re.compile(
    r"#(N/[AD]|N/B|NV|Н/Д|[¡¿]?[^\W\d]+(/0)?[!?])|Err:\d+|N/A|n/a|NA|<NA>|NaN|nan|NULL|null|\\N"
)
_INTEGER_PATTERN = re.compile(r"\+?0*(-?\d+?)([.,]0+)?")
_GROUPED_INTEGER_PATTERN = re.compile(r"[1-9]\d{0,2}([ ,.]\d{3})+")


def is_missing_value(label: str) -> bool:
    """Return whether `label` is a missing-value marker, such as "NA" or "#N/A"."""
    return _MISSING_VALUE_PATTERN.fullmatch(label) is not None


def _normalize_label(label: str) -> str:
    """Return a key for `label` that ignores case, spacing, trailing periods and number formatting."""
    if len(label) == 1:  # "a" and "A" are two classes of an alphabet
        return label
    text = " ".join(unicodedata.normalize("NFKC", label).rstrip(".").split())
    if _GROUPED_INTEGER_PATTERN.fullmatch(text):
        return re.sub(r"\D", "", text)
    number = _INTEGER_PATTERN.fullmatch(text)
    return number[1] if number else text.casefold() if len(text) > 1 else text or label


def reject_near_duplicate_labels(
    source: object, labels: Iterable[str], accepted_labels: Collection[str]
) -> None:
    """Raise `InputError` if two `labels` differ only in formatting, as "cat" and "Cat." or "1" and "1.0" do.

    If both are in `accepted_labels`, the classes of a stored run, only log a warning, so that the run still
    loads. The message starts with `source`.
    """
    for label, other_label in find_equivalent_labels(labels, _normalize_label):
        message = (
            f"{source} has both the labels {label!r} and {other_label!r}. Use one spelling for each class."
        )
        if label not in accepted_labels or other_label not in accepted_labels:
            raise InputError(message)
        logger.warning(message)
