"""Custom image data sets, from files, arrays or a `torch.utils.data.Dataset`."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ppl_meta.data.augmentation import CropFlipJitter
from ppl_meta.data.dataset import (
    CUSTOM_DATASET_NAME,
    IN_MEMORY_DATASET_NAME,
    SPLITS,
    ClassNamesBySplit,
    Dataset,
    Split,
)
from ppl_meta.data.duplicates import find_leaked_indices
from ppl_meta.data.feature_files import is_feature_file, read_numbered_features
from ppl_meta.data.features import build_dataset_from_table
from ppl_meta.data.files import has_image_suffix
from ppl_meta.data.framing import Framing
from ppl_meta.data.images.decode import ImageContent, ImageSource, find_common_image_size
from ppl_meta.data.images.sources import convert_to_image_content
from ppl_meta.data.labeled_images import LabeledImage, read_labeled_images
from ppl_meta.data.labels import reject_invisible_differences, require_label
from ppl_meta.data.splitting import assign_example_splits, validate_splits

MAX_IMAGE_SIZE, MIN_IMAGE_SIZE = 84, 16
_READ_LOCK = threading.Lock()
# Mild crops, since evaluation uses the whole image. No flips, since they may change a custom class.
_TRAIN_AUGMENTATION = CropFlipJitter(smallest_area=0.5, mirror=False)


def _group_by_class(items: Iterable[LabeledImage]) -> dict[str, list[ImageSource]]:
    classes = defaultdict(list)
    for item in items:
        classes[item.label].append(item.source)
    return dict(sorted(classes.items()))


def _list_classes(class_names: ClassNamesBySplit | None) -> set[str]:
    return {name for names in (class_names or {}).values() for name in names}


def _assign_item_splits(
    items: list[LabeledImage], seed: int, previous_splits: ClassNamesBySplit
) -> list[LabeledImage]:
    """Return `items` with the split of each set by `assign_example_splits`."""
    example_splits = assign_example_splits(
        [item.label for item in items], [item.split for item in items], seed, previous_splits
    )
    return [item._replace(split=split) for item, split in zip(items, example_splits, strict=True)]


def _build_dataset(name: str, items: list[LabeledImage], path: Path | None, origin: object) -> Dataset:
    """Build a data set from `items`, which have splits. `origin` is the cache key, or None for no cache."""
    source_size = find_common_image_size([item.source for item in items]) or MAX_IMAGE_SIZE
    size = max(MIN_IMAGE_SIZE, min(source_size, MAX_IMAGE_SIZE))
    train, val, test = (
        Split.of_pictures(
            split,
            _group_by_class(item for item in items if item.split == split),
            Framing(3, size, size),
            _TRAIN_AUGMENTATION if split == "train" else None,
            origin,
        )
        for split in SPLITS
    )
    return Dataset(name, train, val, test, path)


@dataclass(frozen=True, eq=False)
class _ImageManifest:
    """The `DatasetManifest` of a custom image data set."""

    name: str
    path: Path | None
    seed: int
    input_items: list[LabeledImage]
    assigned_items: list[LabeledImage]
    fingerprint: dict[str, str]
    """The fingerprint of each split before deduplication."""

    def was_recorded_as(self, fingerprint: Mapping[str, str]) -> bool:
        """Return whether `fingerprint` matches the files with an image suffix, the only ones in format 1."""
        items_with_suffix = [item for item in self.assigned_items if has_image_suffix(item.source.name)]
        if self.path is None or len(items_with_suffix) == len(self.assigned_items):
            return False
        return (
            _build_dataset(self.name, items_with_suffix, self.path, (self.path, "named")).fingerprint
            == fingerprint
        )

    def keeping(self, earlier: ClassNamesBySplit) -> Dataset | None:
        if _assign_item_splits(self.input_items, self.seed, earlier) == self.assigned_items:
            return None
        return _build_deduplicated_dataset(self.name, self.input_items, self.path, self.seed, earlier)


def _build_deduplicated_dataset(
    name: str, items: list[LabeledImage], path: Path | None, seed: int, previous_splits: ClassNamesBySplit
) -> Dataset:
    """Split and decode `items`, and drop duplicate images from the validation and test splits."""
    reject_invisible_differences((item.label for item in items), _list_classes(previous_splits))
    assigned_items = _assign_item_splits(items, seed, previous_splits)
    dataset = _build_dataset(name, assigned_items, path, path)
    manifest = _ImageManifest(name, path, seed, items, assigned_items, dataset.fingerprint)
    sorted_items = sorted(assigned_items, key=lambda item: (SPLITS.index(str(item.split)), item.label))
    pixel_hashes = torch.cat([cast(Tensor, dataset.split(split).pixels.pixel_hashes) for split in SPLITS])
    leaked_indices = find_leaked_indices(sorted_items, pixel_hashes.tolist())
    retained_items = [item for row, item in enumerate(sorted_items) if row not in leaked_indices]

    def drop_leaked_images(split: Split) -> Split:
        thinned_classes = frozenset(
            sorted_items[row].label for row in leaked_indices if sorted_items[row].split == split.name
        )
        if not thinned_classes:
            return split
        classes = _group_by_class(item for item in retained_items if item.split == split.name)
        deduplicated = Split.of_pictures(
            split.name, classes, split.framing, None, path and (path, "distinct")
        )
        deduplicated = replace(deduplicated, thinned=thinned_classes)
        if path is None:
            _ = deduplicated.pixels  # decode now, because the caller may modify the arrays later
        return deduplicated

    return replace(
        dataset, val=drop_leaked_images(dataset.val), test=drop_leaked_images(dataset.test), listing=manifest
    )


def load_dataset_from_files(
    path: Path, seed: int = 0, earlier: ClassNamesBySplit | None = None, framing: Framing | None = None
) -> Dataset:
    """Load a custom data set of images or feature vectors.

    Args:
        path: A directory, an archive, a CSV list of images, or a feature file.
        seed: The seed of the random class split.
        earlier: The class names in each split of a previous run. Those classes keep their splits.
        framing: The framing of the run that will read the data, if any. It selects a table's columns.
    """
    accepted_labels = _list_classes(earlier)
    if is_feature_file(path, framing):
        table, row_numbers = read_numbered_features(path, True, framing, accepted_labels)
        return build_dataset_from_table(table, path, seed, earlier or {}, row_numbers)
    return _build_deduplicated_dataset(
        CUSTOM_DATASET_NAME, read_labeled_images(path, accepted_labels), path, seed, earlier or {}
    )


def _convert_label_to_string(value: Any) -> str:
    return str(require_label(value.item() if isinstance(value, Tensor | np.ndarray) else value))


def dataset_from_arrays(images: Any, labels: Any, splits: Any = None, seed: int = 0) -> Dataset:
    """Create a data set from images in memory.

    Args:
        images: Arrays, tensors or Pillow images. Values are uint8 or in [0, 1], with channels first or last.
        labels: The class of each image.
        splits: "train", "val" or "test" for each image. By default the classes are split at random.
        seed: The seed of the random class split.

    Returns:
        A data set with a decoded copy of the images. Duplicates are dropped from validation and test.
    """
    example_splits = validate_splits(splits, len(images), len(labels), "images")
    items = [
        LabeledImage(
            ImageSource(f"image {index}", None, partial(convert_to_image_content, image)),
            _convert_label_to_string(label),
            split,
        )
        for index, (image, label, split) in enumerate(zip(images, labels, example_splits, strict=True))
    ]
    return _build_deduplicated_dataset(IN_MEMORY_DATASET_NAME, items, None, seed, {})


def dataset_from_torch(source: Any, seed: int = 0) -> Dataset:
    """Create a data set from a torch `Dataset`, and split its classes at random.

    Args:
        source: A `Dataset` of (image, label). Its `classes` attribute, if any, names the integer labels.
        seed: The seed of the random class split.

    Returns:
        A data set with a decoded copy of the images. Duplicates are dropped from validation and test.
    """
    names = getattr(source, "classes", None)

    def get_class_name(label: Any) -> str:
        return names[int(label)] if names and not isinstance(label, str) else _convert_label_to_string(label)

    if isinstance(source, IterableDataset):
        source = list(source)
    # Each item is read twice, so that the full-size images are never all in memory.
    items = [
        LabeledImage(
            ImageSource(f"item {index}", None, partial(_read_item_image, source, index)),
            get_class_name(source[index][1]),
        )
        for index in range(len(source))
    ]
    return _build_deduplicated_dataset(IN_MEMORY_DATASET_NAME, items, None, seed, {})


def _read_item_image(source: Any, index: int) -> ImageContent:
    with _READ_LOCK:  # a Dataset need not be thread-safe
        image = source[index][0]
    return convert_to_image_content(image)
