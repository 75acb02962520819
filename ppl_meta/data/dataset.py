"""Few-shot data sets, each with three splits of disjoint classes."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, combinations
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from ppl_meta.data.augmentation import Augmentation, compute_crop_oversampling
from ppl_meta.data.columns import match_columns
from ppl_meta.data.framing import Framing
from ppl_meta.data.images.decode import ImageSource, UnreadableImagesError, find_common_image_size
from ppl_meta.data.side_information import convert_side_information
from ppl_meta.data.store import SplitData, decode_in_memory, decode_to_disk_cache
from ppl_meta.data.table_framing import attach_feature_names, get_feature_names
from ppl_meta.errors import InputError, create_unknown_name_error
from ppl_meta.structures.episode import EpisodeShape, ImageShape

SPLITS = ("train", "val", "test")
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
CUSTOM_DATASET_NAME, IN_MEMORY_DATASET_NAME = "own", "in-memory"

ImagesByClass = Mapping[str, Sequence[ImageSource]]
ClassNamesBySplit = Mapping[str, Sequence[str]]
"""The names of each split's classes."""


@dataclass(frozen=True, eq=False)
class Split:
    """The images of the training, validation or test classes. They are decoded on first use.

    Attributes:
        name: "train", "val" or "test".
        classes: The names of the classes.
        counts: The number of images in each class. Images are stored in class-major order.
        framing: The preprocessing that converts an image to an encoder's input.
        load: Decodes the images for a framing.
    """

    name: str
    classes: tuple[str, ...] = field(repr=False)
    counts: tuple[int, ...] = field(repr=False)
    framing: Framing
    load: Callable[[Framing], SplitData] = field(repr=False)
    augmentation: Augmentation | None = None
    """Replaces the resizing and cropping of `framing` in meta-training."""
    thinned: frozenset[str] = field(default=frozenset(), repr=False)
    """The classes from which duplicate images or extreme feature rows were dropped."""
    side: Tensor | None = field(default=None, repr=False)
    """[class, n]: the side information, if any."""
    source_side: Callable[[], int | None] = field(default=lambda: None, repr=False)
    """Returns the longer side of the original images if they all have one size, and otherwise None."""

    @classmethod
    def of_pictures(
        cls,
        name: str,
        classes: ImagesByClass,
        framing: Framing,
        augmentation: Augmentation | None,
        origin: object,
    ) -> "Split":
        """Create a split whose images are decoded on first use.

        Args:
            name: "train", "val" or "test".
            classes: The image sources of each class, by class name.
            framing: The preprocessing for evaluation.
            augmentation: The preprocessing for meta-training, if it differs.
            origin: Identifies the source in the disk cache. If None, the images are kept in memory.
        """
        sources = [source for class_sources in classes.values() for source in class_sources]
        decode = decode_in_memory if origin is None else partial(decode_to_disk_cache, (origin, name))
        load = partial(decode, sources, oversampling=compute_crop_oversampling(augmentation))
        counts, source_side = tuple(map(len, classes.values())), partial(find_common_image_size, sources)
        return cls(name, tuple(classes), counts, framing, load, augmentation, source_side=source_side)

    @classmethod
    def of_images(cls, name: str, images: Tensor, classes: Sequence[str], counts: Sequence[int]) -> "Split":
        """Create a split from decoded images, which are used with no resizing.

        Args:
            name: "train", "val" or "test".
            images: uint8 [image, channel, size, size], in class-major order.
            classes: The names of the classes.
            counts: The number of images in each class.
        """
        channels: Any = images.shape[1]
        pixels = SplitData(
            images, torch.ones(len(images)), hashlib.sha256(images.numpy().tobytes()).hexdigest()
        )
        framing = Framing(channels, images.shape[-1], images.shape[-1])
        return cls(name, tuple(classes), tuple(counts), framing, lambda _: pixels)

    @cached_property
    def pixels(self) -> SplitData:
        """The decoded images or feature vectors."""
        return self.load(self.framing)

    @property
    def image_shape(self) -> ImageShape:
        """The shape of one input after framing."""
        return self.framing.shape

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the class names, the class sizes and the content of the images."""
        return hashlib.sha256(
            ascii((self.classes, self.counts, self.pixels.fingerprint)).encode()
        ).hexdigest()[:16]

    def reframed(self, framing: Framing | None) -> "Split":
        """Return the split with `framing`, or `self` if that is None or unchanged.

        Raises:
            InputError: If the split's feature vectors do not match the shape or column names of `framing`.
        """
        if framing is None or framing == self.framing:
            return self
        _, feature_names = match_columns(get_feature_names(self.framing), get_feature_names(framing))
        if (framing.features or self.framing.features) and framing.shape != self.image_shape:
            raise InputError(
                f"This learner takes {framing.shape.description}, not {self.image_shape.description}."
            )
        framing = attach_feature_names(framing, feature_names)
        return self if framing == self.framing else replace(self, framing=framing)

    def rows_of(self, index: int) -> Tensor:
        """Return the indices of the images in the class at `index`."""
        return sum(self.counts[:index]) + torch.arange(self.counts[index])

    def images(self, rows: Any) -> Tensor:
        """Return the images at `rows`, preprocessed for evaluation: [image, channel, size, size] in [0, 1].

        Feature vectors have shape [row, feature, 1, 1], which `adapt` and `predict` accept.
        """
        return self.framing.view_stored(self.pixels.images[rows])

    def subset(self, classes: Sequence[int]) -> "Split":
        """Return a split of the classes at the indices `classes`."""
        starts = [0, *accumulate(self.counts)]
        rows = [row for index in classes for row in range(starts[index], starts[index + 1])]
        names, counts = zip(*((self.classes[index], self.counts[index]) for index in classes), strict=True)

        def load_subset(framing: Framing) -> SplitData:
            images, aspect_ratios, fingerprint, _ = self.reframed(framing).pixels
            return SplitData(images[rows], aspect_ratios[rows], fingerprint)

        side = None if self.side is None else self.side[list(classes)]
        return replace(self, classes=names, counts=counts, load=load_subset, side=side)

    def fitted(self, shape: EpisodeShape) -> tuple["Split", EpisodeShape]:
        """Return a split and an episode shape that are compatible despite any dropped examples.

        Classes in `thinned` that are too small for `shape` are excluded. If fewer than `shape.ways` would
        remain, the number of queries is reduced. If that fails too, or if a class outside `thinned` is too
        small, the split and `shape` are returned unchanged, for `check` to report.
        """
        sizes = dict(zip(self.classes, self.counts, strict=True))
        small_classes = {name for name, count in sizes.items() if count < shape.shots + shape.queries}
        if not small_classes or not small_classes <= self.thinned or len(sizes) < shape.ways:
            return self, shape
        queries = max(1, min(shape.queries, sorted(self.counts)[-shape.ways] - shape.shots))
        usable_indices = [index for index, count in enumerate(self.counts) if count >= shape.shots + queries]
        if len(usable_indices) < shape.ways:
            return self, shape
        return self.subset(usable_indices), shape._replace(queries=queries)

    def check(self, shape: EpisodeShape, advice_on_ways: str = "") -> None:
        """Raise `InputError` unless every class can appear in episodes of `shape`.

        `advice_on_ways` is appended to the message if there are fewer than `shape.ways` classes.
        """
        dropped_kind = "extreme rows" if self.framing.features else "identical images"
        qualifier = f" after dropping {dropped_kind}" if self.thinned else ""
        if len(self.classes) < shape.ways:
            raise InputError(
                f"{shape.ways}-way episodes need {shape.ways} classes, "
                f"but the {self.name} split has {len(self.classes)}{qualifier}.{advice_on_ways}"
            )
        required_count = shape.shots + shape.queries
        small_classes = sorted(
            pair for pair in zip(self.counts, self.classes, strict=True) if pair[0] < required_count
        )
        if small_classes:
            count, name = small_classes[0]
            remainder = (
                f" {len(small_classes) - 1} more classes are too small." if len(small_classes) > 1 else ""
            )
            raise InputError(
                f"Class {name!r} of the {self.name} split has {count} images{qualifier}, but "
                f"{shape.shots} shots and {shape.queries} queries need {required_count}.{remainder} "
                "Lower shots or queries."
            )


class DatasetManifest(Protocol):
    """The inputs from which a custom data set was built, which allow it to be split again."""

    @property
    def fingerprint(self) -> dict[str, str] | None:
        """The data set's fingerprint, or None if it consists of the splits' fingerprints."""

    def was_recorded_as(self, fingerprint: Mapping[str, str]) -> bool:
        """Return whether an earlier release would have computed `fingerprint` for these inputs."""

    def keeping(self, earlier: ClassNamesBySplit) -> "Dataset | None":
        """Return the data set with the class-to-split assignment `earlier`, or None if it is unchanged."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """Three splits of disjoint classes, as `load_dataset` returns them.

    Attributes:
        name: The built-in name, or "own" for your files, or "in-memory".
        train: The classes to meta-train on.
        val: The classes for model selection and calibration.
        test: The classes to report results on.
        listing: For a custom data set, the inputs from which it was built.
    """

    name: str
    train: Split
    val: Split
    test: Split
    path: Path | None = None
    """The location of the user's files. None for built-in, downloaded and in-memory data sets."""
    listing: DatasetManifest | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for first, second in combinations(map(self.split, SPLITS), 2):
            if shared_classes := sorted(set(first.classes) & set(second.classes)):
                raise InputError(
                    f"The {first.name} and {second.name} splits share {len(shared_classes)} classes, such as "
                    f"{shared_classes[0]!r}. Few-shot learning is tested on unseen classes, so each "
                    "class must belong to one split. For an automatic split by class, put all the class "
                    "directories in one directory, or drop the split column."
                )

    def split(self, name: str) -> Split:
        """Return the split called `name`: "train", "val" or "test"."""
        if name not in SPLITS:
            raise create_unknown_name_error("split", name, SPLITS)
        return getattr(self, name)

    def reframed(self, framing: Framing | None) -> "Dataset":
        """Return the data set with `Split.reframed(framing)` applied to each split."""
        train, val, test = (self.split(name).reframed(framing) for name in SPLITS)
        return replace(self, train=train, val=val, test=test)

    def with_side_information(self, vectors: Mapping[Any, Any]) -> "Dataset":
        """Return the data set with a vector for each class, for a prior that reads `support.side`.

        Args:
            vectors: A vector [n] for each class name, such as its attributes or an embedding of the name.
        """
        vectors_by_name = {str(name): vector for name, vector in vectors.items()}
        splits = [self.split(name) for name in SPLITS]
        side = convert_side_information(vectors_by_name, [name for split in splits for name in split.classes])
        chunks = side.split([len(split.classes) for split in splits])
        train, val, test = (replace(split, side=chunk) for split, chunk in zip(splits, chunks, strict=True))
        return replace(self, train=train, val=val, test=test)

    def keeping(self, earlier: ClassNamesBySplit | None) -> "Dataset":
        """Return the data set with each class in the split that it had in a previous run.

        `earlier` holds the class names by split. Standard and user-specified splits are not changed.
        """
        resplit = self.listing.keeping(earlier) if self.listing and earlier else None
        if resplit is None:
            return self
        if self.train.side is not None:
            splits: list[Any] = [self.split(name) for name in SPLITS]
            resplit = resplit.with_side_information(
                dict(pair for split in splits for pair in zip(split.classes, split.side, strict=True))
            )
        return resplit.reframed(self.train.framing)

    def was_recorded_as(self, fingerprint: Mapping[str, str]) -> bool:
        """Return whether a run that stored `fingerprint` was trained on this data set."""
        return self.fingerprint == fingerprint or bool(
            self.listing and self.listing.was_recorded_as(fingerprint)
        )

    @property
    def fingerprint(self) -> dict[str, str]:
        """The fingerprint of each split. All are decoded, so one error lists every unreadable image."""
        if self.listing and self.listing.fingerprint:
            return self.listing.fingerprint
        fingerprints, failures = {}, []
        for name in SPLITS:
            try:
                fingerprints[name] = self.split(name).fingerprint
            except UnreadableImagesError as error:
                failures += error.failures
        if failures:
            raise UnreadableImagesError(failures)
        return fingerprints
