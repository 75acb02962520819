"""Validation and encoding of class labels."""

import re
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_meta.errors import InputError
from ppl_meta.structures.episode import UNLABELED_INDEX

NO_LABEL = -1
_ANSI_COLOR_PATTERN = re.compile(r"\x1b\[[0-9;]*m")


def remove_invisible_characters(label: str, separator: str = "") -> str:
    """Return `label` in NFC, without control characters, format characters or redundant spaces.

    Tabs and line breaks are replaced by `separator`. A label with no visible character is unchanged.
    """
    text = label
    if not text.isprintable():
        text = re.sub(r"[\t-\r]", separator, _ANSI_COLOR_PATTERN.sub("", text))
        text = "".join(character for character in text if unicodedata.category(character) not in ("Cc", "Cf"))
    return " ".join(unicodedata.normalize("NFC", text).split()) or label


def find_equivalent_labels(
    labels: Iterable[str], normalize: Callable[[str], str] = str
) -> Iterator[tuple[str, str]]:
    """Yield pairs of distinct `labels` that are equal after `remove_invisible_characters` and `normalize`."""
    spellings: dict[str, str] = {}
    for label in sorted(set(labels)):
        keys = {normalize(remove_invisible_characters(label, separator)) for separator in ("", " ")}
        for other in sorted({spellings.setdefault(key, label) for key in keys} - {label}):
            yield label, other


def reject_invisible_differences(labels: Iterable[Any], accepted: Collection[Any] = ()) -> None:
    """Raise `InputError` if two `labels` look identical, unless both are `accepted` stored classes."""
    for label, other in find_equivalent_labels(str(label) for label in labels if isinstance(label, str)):
        if label not in accepted or other not in accepted:
            raise InputError(
                f"The labels {label!a} and {other!a} differ only in control characters, spaces or Unicode "
                "form. Use one spelling for each class."
            )


def require_label(label: Any) -> Any:
    """Return `label`, or raise `InputError` if it is None, NaN or NA."""
    if label is None or str(label) == "<NA>" or label != label:  # pandas' NA cannot be compared
        raise InputError(f"A label is missing: it is {label}. Label that image, or leave it out.")
    return label


def _convert_to_object_array(labels: Any) -> np.ndarray:
    """Return `labels` as an object array, with any tensors converted to Python numbers."""
    values = np.array(labels.tolist() if isinstance(labels, Tensor) else labels, object)
    values.flat[:] = [value.item() if isinstance(value, Tensor) else value for value in values.flat]
    return values


def convert_labels_to_strings(labels: Any) -> list[str]:
    """Convert `labels` [row] or [row, 1] to strings. An integral float is formatted as an integer."""
    values = _convert_to_object_array(labels)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise InputError(f"There must be one label for each row; got labels of shape {list(values.shape)}.")
    return [
        str(int(label) if isinstance(label, float) and label.is_integer() else require_label(label))
        for label in values
    ]


def encode_labels(
    labels: Any,
    mask: Any,
    shape: Sequence[int],
    extra_classes: Iterable[Any] = (),
    accepted: Collection[Any] = (),
) -> tuple[Tensor, tuple[Hashable, ...]]:
    """Validate the labels of a support set, and convert them to class indices.

    Args:
        labels: Integers or strings. `NO_LABEL` marks an unlabelled image.
        mask: False for padding, or None if there is no padding.
        shape: The required shape of `labels` and `mask`: [image] or [task, image].
        extra_classes: Classes that need no image, because they have side information.
        accepted: Stored classes, which are exempt from `reject_invisible_differences`.

    Returns:
        The class indices, with -1 for padding and `UNLABELED_INDEX` for unlabelled images, and the sorted
        class names.
    """
    labels, mask = (value.cpu().numpy() if isinstance(value, Tensor) else value for value in (labels, mask))
    original_labels, labels, extra_classes = labels, np.asarray(labels), set(extra_classes)
    is_labeled = np.ones(shape, bool) if mask is None else np.asarray(mask, bool)
    for name, values in (("labels", labels), ("mask", is_labeled)):
        if values.shape != tuple(shape):
            raise InputError(f"The {name} must have shape {list(shape)}; got {list(values.shape)}.")
    if labels.dtype.kind in "UO":  # NumPy converts numbers and NaN to text in a list with strings
        original_labels = np.asarray(original_labels, object)
        for label in original_labels[is_labeled]:
            require_label(label)
    is_unlabeled = is_labeled & ((original_labels if labels.dtype.kind in "UO" else labels) == NO_LABEL)
    is_labeled = is_labeled & ~is_unlabeled
    if labels.dtype.kind not in "iubU" and not all(isinstance(label, str) for label in labels[is_labeled]):
        raise InputError(f"Labels must be integers or strings; got {labels.dtype}.")
    unique_labels, inverse = np.unique(labels[is_labeled], return_inverse=True)
    if len({isinstance(name, str) for name in [*unique_labels.tolist(), *extra_classes]}) > 1:
        raise InputError(
            "The labels and the names in the side information must be all integers or all strings."
        )
    names = tuple(sorted({*unique_labels.tolist(), *extra_classes}))
    reject_invisible_differences(names, accepted)
    if len(names) < 2:
        unlabeled_note = f", besides the label {NO_LABEL}, which marks an unlabelled image" * bool(
            is_unlabeled.any()
        )
        raise InputError(f"A support set needs at least 2 classes; got {len(names)}{unlabeled_note}.")
    indices = np.where(is_unlabeled, UNLABELED_INDEX, -1)
    indices[is_labeled] = np.searchsorted(names, unique_labels)[inverse] if extra_classes else inverse
    required_indices = [index for index, name in enumerate(names) if name not in extra_classes]
    for task, row in enumerate(indices.reshape(-1, shape[-1])):
        if len(missing := np.setdiff1d(required_indices, row)):
            raise InputError(
                f"Task {task} has no image of class {names[missing[0]]!r}. "
                "The tasks of one batch must use the same labels."
            )
    return torch.from_numpy(indices), names


def match_labels_to_classes(classes: Sequence[Hashable], labels: Any, count: int) -> list[Any]:
    """Return `count` labels, with each replaced by the member of `classes` that has the same `str`, if any.

    So the label "7" matches the class 7. A scalar `labels` is repeated `count` times.
    """
    labels = [labels] * count if np.isscalar(labels) else labels
    labels = _convert_to_object_array(labels)
    if labels.shape != (count,):
        raise InputError(f"The labels must have shape [{count}]; got {list(labels.shape)}.")
    classes_by_name = {str(name): name for name in classes}
    return [classes_by_name.get(str(require_label(label)), label) for label in labels]
