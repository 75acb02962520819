"""Loading of a benchmark from any supported layout, with its standard class split."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import resources
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from ppl_meta.data.augmentation import Augmentation
from ppl_meta.data.benchmark_formats import read_layout
from ppl_meta.data.cache import RemoteFile
from ppl_meta.data.dataset import SPLITS, Dataset, ImagesByClass, Split
from ppl_meta.data.files import FileIndex, has_image_suffix, is_archive, list_files, pause_garbage_collection
from ppl_meta.data.framing import Framing
from ppl_meta.data.images.decode import ImageSource
from ppl_meta.data.labeled_images import LabeledImage
from ppl_meta.errors import InputError
from ppl_meta.utils.resources import get_cache_directory


class BenchmarkNotFoundError(InputError):
    """A path contains none of a benchmark's classes."""


@dataclass(frozen=True)
class Benchmark:
    """The definition of a standard data set, whose class lists are in `splits/<name>.json`."""

    name: str
    framing: Framing
    augmentation: Augmentation | None
    downloads: tuple[RemoteFile, ...]
    get_class_key: Callable[[str], str]
    """Extracts a class identifier from a standard class name, a directory path or a file name."""
    layouts: tuple[str, ...] = ()
    """The keys of `benchmark_formats.LAYOUTS` to try in order, before individual image files."""
    suffixes: tuple[str, ...] | None = None
    """The suffixes of its images, if a copy may contain other images, such as segmentation masks."""
    max_images_per_class: int | None = None

    @pause_garbage_collection()
    def __call__(self, path: Path | None) -> Dataset:
        """Load the benchmark from the directory or archive `path`, or download it if `path` is None."""
        source = path or self._download_files()
        class_lists = json.loads(
            (resources.files("ppl_meta.data") / "splits" / f"{self.name}.json").read_text()
        )
        standard_classes = {
            self.get_class_key(name): (split, name) for split in SPLITS for name in class_lists[split]
        }
        files = list_files(source)
        items = self._read_items(files, standard_classes)
        if not items and source.is_dir():
            archives = sorted(parts for parts in files if is_archive(parts[-1]))
            files = {
                (*archive_parts, *parts): file
                for archive_parts in archives
                for parts, file in list_files(source.joinpath(*archive_parts)).items()
            }
            items = self._read_items(files, standard_classes)
        images_by_split = self._group_by_split(items, standard_classes, source)
        train, val, test = (
            Split.of_pictures(
                split,
                images_by_split[split],
                self.framing,
                self.augmentation if split == "train" else None,
                (self.name, source),
            )
            for split in SPLITS
        )
        return Dataset(self.name, train, val, test, path)

    def _download_files(self) -> Path:
        """Download the files, and return the path of the only one or of their directory."""
        directory = get_cache_directory() / "downloads"
        paths = [
            download.download_to(directory / self.downloads[0].name.partition(".")[0])
            for download in self.downloads
        ]
        return paths[0] if len(paths) == 1 else paths[0].parent

    def _read_items(
        self, files: FileIndex, standard_classes: dict[str, tuple[str, str]]
    ) -> list[LabeledImage]:
        """Return the images in `files`. `standard_classes` maps each class key to its split and name."""
        non_image_files = {parts: file for parts, file in files.items() if not has_image_suffix(parts[-1])}
        for layout in self.layouts:
            if items := read_layout(layout, non_image_files):
                return items
        get_cached_key, items = cache(self.get_class_key), []
        # Sorted by file name regardless of directory, so that every layout gives the same episodes.
        names = sorted((parts[-1], parts) for parts in files if parts not in non_image_files)
        for name, same_name_files in groupby(names, itemgetter(0)):
            group_start = len(items)
            for _, parts in same_name_files:
                label = get_cached_key("/".join(parts[:-1]))
                if label not in standard_classes:  # in a flat directory, the file name contains the class
                    label = self.get_class_key(name)
                has_wrong_suffix = self.suffixes and not name.lower().endswith(self.suffixes)
                if label not in standard_classes or has_wrong_suffix:
                    continue
                # Some tools store a second copy of the directory tree.
                candidates = [item.source for item in items[group_start:] if item.label == label]
                if not candidates or files[parts].read() not in [other.read() for other in candidates]:
                    items.append(LabeledImage(files[parts], label))
        return items

    def _group_by_split(
        self, items: list[LabeledImage], standard_classes: dict[str, tuple[str, str]], source: Path
    ) -> dict[str, ImagesByClass]:
        """Group `items` by split and class, and validate the numbers of classes and images.

        If no label is a standard class name, the splits that the files specify are used.
        """
        if not items:
            raise BenchmarkNotFoundError(f"{source} holds no copy of {self.name} in a known layout.")
        grouped: dict[tuple[str | None, str], list[ImageSource]] = defaultdict(list)
        split_and_name_by_label = {
            label: standard_classes.get(self.get_class_key(label)) for label in {item.label for item in items}
        }
        has_standard_names = any(split_and_name_by_label.values())
        for image, label, split in items:
            if split_and_name := split_and_name_by_label[label] if has_standard_names else (split, label):
                grouped[split_and_name].append(image)
        missing = [name for split, name in standard_classes.values() if (split, name) not in grouped]
        if has_standard_names and missing:
            raise InputError(
                f"{source} lacks {len(missing)} of {self.name}'s {len(standard_classes)} classes, "
                f"such as {missing[0]}."
            )
        images_by_split: dict[str, ImagesByClass] = {
            split: {
                name: grouped[split, name]
                for name in sorted(name for class_split, name in grouped if class_split == split)
            }
            for split in SPLITS
        }
        for split, classes in images_by_split.items():
            expected_count = sum(class_split == split for class_split, _ in standard_classes.values())
            if len(classes) != expected_count:
                raise InputError(
                    f"{source} has {len(classes)} {split} classes, and {self.name} has {expected_count}."
                )
            for name, images in classes.items():
                if self.max_images_per_class and len(images) > self.max_images_per_class:
                    raise InputError(
                        f"{source} has {len(images)} images of {name}, and {self.name} has "
                        f"{self.max_images_per_class}. Is it a larger data set, or more than one copy?"
                    )
        return images_by_split
