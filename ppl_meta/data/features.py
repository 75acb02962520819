"""Data sets of feature vectors."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_meta.data.columns import FeatureNames, match_columns, read_column_names, read_row_names
from ppl_meta.data.dataset import (
    CUSTOM_DATASET_NAME,
    IN_MEMORY_DATASET_NAME,
    SPLITS,
    ClassNamesBySplit,
    Dataset,
    Split,
)
from ppl_meta.data.extreme_cells import find_extreme_cells
from ppl_meta.data.feature_validation import compute_origin, convert_to_vectors
from ppl_meta.data.framing import Framing
from ppl_meta.data.imputation import TableNames, impute_from_classes, log_extreme_cells
from ppl_meta.data.labels import convert_labels_to_strings, reject_invisible_differences
from ppl_meta.data.splitting import assign_example_splits, validate_splits
from ppl_meta.data.store import SplitData
from ppl_meta.data.table_framing import attach_feature_names, get_feature_names
from ppl_meta.errors import InputError


class FeatureTable(NamedTuple):
    """Validated feature vectors, with the label and the optional split of each row."""

    features: Tensor
    """[row, feature]"""
    labels: list[str]
    """Empty for queries."""
    splits: list[str | None]
    feature_names: FeatureNames = ()

    @classmethod
    def from_arrays(cls, features: Any, labels: Any, splits: Any) -> "FeatureTable":
        """Validate `features` [row, feature], and `labels` and `splits` [row], which may each be None."""
        vectors, feature_names = convert_to_vectors(features), read_column_names(features)
        if vectors.dim() != 2:
            raise InputError(f"Features must have shape [row, feature]; got {list(vectors.shape)}.")
        if labels is None:
            return cls(vectors, [], [], feature_names)
        names = convert_labels_to_strings(labels)
        splits = validate_splits(splits, len(vectors), len(names), "rows of features")
        return cls(vectors, names, splits, feature_names)


def _build_split(name: str, table: FeatureTable, row_splits: Sequence[str | None], framing: Framing) -> Split:
    """Build the split `name` from the rows of `table` that `row_splits` assigns to it."""
    rows_by_class = defaultdict(list)
    for row, (label, split_name) in enumerate(zip(table.labels, row_splits, strict=True)):
        if split_name == name:
            rows_by_class[label].append(row)
    classes = sorted(rows_by_class)
    vectors = table.features[[row for label in classes for row in rows_by_class[label]]]

    def load_vectors(framing: Framing) -> SplitData:
        order, _ = match_columns(table.feature_names, get_feature_names(framing))
        ordered = vectors if order is None else vectors[:, order]
        # Hashed after reordering, so that a run recognises its data in any column order.
        fingerprint = hashlib.sha256(ordered.numpy().tobytes()).hexdigest()
        return SplitData(framing.view_features(ordered).float(), torch.ones(len(ordered)), fingerprint)

    return Split(
        name, tuple(classes), tuple(len(rows_by_class[label]) for label in classes), framing, load_vectors
    )


def _build_splits(table: FeatureTable, row_splits: Sequence[str | None]) -> list[Split]:
    """Build the three splits of `table`. A row whose entry in `row_splits` is None is dropped."""
    framing = Framing.of_features(table.features.shape[1], compute_origin(table.features))
    framing = attach_feature_names(framing, table.feature_names)
    thinned_classes = frozenset(
        label for label, name in zip(table.labels, row_splits, strict=True) if name is None
    )
    splits = [_build_split(name, table, row_splits, framing) for name in SPLITS]
    return [replace(split, thinned=thinned_classes.intersection(split.classes)) for split in splits]


def _encode_labels(labels: Sequence[str]) -> np.ndarray:
    """Return the class index of each of `labels`, numbered in order of first occurrence."""
    indices: dict[str, int] = {}
    return np.array([indices.setdefault(label, len(indices)) for label in labels])


@dataclass(frozen=True, eq=False)
class _TableManifest:
    """The `DatasetManifest` of a feature data set."""

    table: FeatureTable
    """The table before imputation."""
    extreme_mask: np.ndarray | None
    path: Path | None
    seed: int
    row_splits: list[str]
    fingerprint: None = None

    def was_recorded_as(self, fingerprint: Mapping[str, str]) -> bool:
        """Return whether `fingerprint` matches the table before imputation, which earlier releases lacked."""
        return self.extreme_mask is not None and fingerprint == {
            split.name: split.fingerprint for split in _build_splits(self.table, self.row_splits)
        }

    def keeping(self, earlier: ClassNamesBySplit) -> Dataset | None:
        row_splits = assign_example_splits(self.table.labels, self.table.splits, self.seed, earlier)
        return None if row_splits == self.row_splits else replace(self, row_splits=row_splits).build_dataset()

    def build_dataset(self) -> Dataset:
        """Impute the extreme cells and build the splits."""
        table, mask = self.table, self.extreme_mask
        row_splits: list[str | None] = [*self.row_splits]
        if mask is not None:
            # Validation and test rows become queries, so their labels must not determine their values.
            labels = np.where(np.array(self.row_splits) == "train", _encode_labels(table.labels), -1)
            imputed = impute_from_classes(table.features.numpy(), mask, labels)
            table = table._replace(features=torch.from_numpy(imputed))
            # A training row stays as a duplicate, because training refuses a class that is too small.
            for row in np.flatnonzero(mask.all(1) & (labels < 0)):
                row_splits[row] = None
        train, val, test = _build_splits(table, row_splits)
        name = IN_MEMORY_DATASET_NAME if self.path is None else CUSTOM_DATASET_NAME
        return Dataset(name, train, val, test, self.path, self)


def build_dataset_from_table(
    table: FeatureTable,
    path: Path | None,
    seed: int,
    previous_splits: ClassNamesBySplit,
    row_names: Sequence[Any] | None = None,
) -> Dataset:
    """Split `table` by class, impute its extreme cells, and return it as a data set.

    Args:
        table: The labelled feature vectors.
        path: The file that the table was read from, if any.
        seed: The seed of the random class split.
        previous_splits: The class names in each split of a previous run. Those classes keep their splits.
        row_names: The name of each row, for the warning about extreme cells.
    """
    row_splits = assign_example_splits(table.labels, table.splits, seed, previous_splits)
    values = table.features.numpy()
    if (mask := find_extreme_cells(values, _encode_labels(table.labels))) is not None:
        log_extreme_cells(
            values, mask, TableNames(str(path or "the data set"), table.feature_names, row_names)
        )
    return _TableManifest(table, mask, path, seed, row_splits).build_dataset()


def dataset_from_features(features: Any, labels: Any, splits: Any = None, seed: int = 0) -> Dataset:
    """Create a data set from embeddings, or any other feature vectors.

    Args:
        features: An array, tensor or data frame [row, feature], of any scale and precision. A data frame's
            column names are kept, and later tables are matched by them.
        labels: The class of each row.
        splits: "train", "val" or "test" for each row. By default the classes are split at random.
        seed: The seed of the random class split.

    Returns:
        A data set with a copy of the features, in which extreme cells are imputed.
    """
    if labels is None:
        raise InputError("A data set needs a label for each row of features.")
    table = FeatureTable.from_arrays(features, labels, splits)
    reject_invisible_differences(table.labels)
    table = table._replace(features=table.features.to("cpu", copy=True))
    return build_dataset_from_table(table, None, seed, {}, read_row_names(features))
