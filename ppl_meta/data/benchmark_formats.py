"""Readers for the pickle, NumPy, HDF5 and JSON layouts in which benchmarks are distributed.

Each reader takes a file whose name matches its pattern in `LAYOUTS`, the split in that name, and a function
that returns another file of the same directory.
"""

import io
import json
import re
import threading
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from ppl_meta.data.cache import load_cached_json
from ppl_meta.data.dataset import SPLIT_ALIASES
from ppl_meta.data.files import FileIndex, create_image_source
from ppl_meta.data.images.decode import ImageSource
from ppl_meta.data.labeled_images import LabeledImage
from ppl_meta.data.restricted_pickle import load_restricted_pickle
from ppl_meta.errors import InputError, summarize_error

SiblingResolver = Callable[[str], ImageSource]


def _get_path_or_buffer(file: ImageSource) -> str | io.BytesIO:
    """Return the path of `file`, or its content in a buffer if it is a member of a zip archive."""
    return file.name if Path(file.name).exists() else io.BytesIO(cast(bytes, file.read()))


def _load_pickle(file: ImageSource) -> Any:
    return load_restricted_pickle(file.read(), file.name)


def _iter_packed_images(
    file: ImageSource,
    split: str | None,
    read_labels: Callable[[], Sequence[Any]],
    read_images: Callable[[], Any],
    *dependencies: ImageSource,
) -> Iterator[LabeledImage]:
    """Yield a lazy `LabeledImage` for each image in `file`, which holds many.

    The result of `read_labels` is cached on disk until `file` or one of `dependencies` changes, and
    `read_images` is called on first use. So a file whose decoded images are cached is never opened.
    """
    lock = threading.Lock()
    loaded: list[Any] = []

    def read_image(index: int) -> bytes | np.ndarray:
        with lock, _wrap_layout_errors(file):
            if not loaded:
                loaded.append(read_images())
            image = loaded[0][index]
        return image.tobytes() if image.size == len(image) else image  # a 1-D array is an encoded file

    version = tuple(source.version for source in (file, *dependencies))
    cached_labels = load_cached_json(file.name, version, lambda: list(map(str, read_labels())))
    for index, label in enumerate(cached_labels):
        yield LabeledImage(
            ImageSource(f"{file.name}[{index}]", version, partial(read_image, index)), label, split
        )


def _read_mini_imagenet_cache(
    file: ImageSource, split: str, get_sibling: SiblingResolver
) -> Iterator[LabeledImage]:
    def read_labels() -> list[str]:
        label_by_row = {
            int(row): name for name, rows in _load_pickle(file)["class_dict"].items() for row in rows
        }
        return [label_by_row[row] for row in range(len(label_by_row))]

    return _iter_packed_images(file, split, read_labels, lambda: _load_pickle(file)["image_data"])


def _read_integer_label_pickle(
    file: ImageSource, split: str, get_sibling: SiblingResolver
) -> Iterator[LabeledImage]:
    def read_labels() -> list[str]:  # each file may number its classes from 0
        return [f"{split}-{int(label)}" for label in _load_pickle(file)["labels"]]

    return _iter_packed_images(file, split, read_labels, lambda: _load_pickle(file)["data"])


def _read_tiered_imagenet(
    file: ImageSource, split: str, get_sibling: SiblingResolver
) -> Iterator[LabeledImage]:
    label_file = get_sibling(f"{split}_labels.pkl")

    def read_labels() -> list[str]:
        data = _load_pickle(label_file)
        if "labels" in data:
            return [f"{split}-{int(label)}" for label in data["labels"]]
        return [f"{split}-{label} {data['label_specific_str'][label]}" for label in data["label_specific"]]

    def read_images() -> Any:
        if file.name.endswith(".pkl"):
            return _load_pickle(file)
        pixels = np.load(_get_path_or_buffer(file))["images"]
        return pixels if "labels" in _load_pickle(label_file) else pixels[..., ::-1]  # Ren et al. wrote BGR

    return _iter_packed_images(file, split, read_labels, read_images, label_file)


def _read_official_cifar(file: ImageSource, _: str, get_sibling: SiblingResolver) -> Iterator[LabeledImage]:
    meta_file = get_sibling("meta")

    def read_labels() -> list[str]:
        names = _load_pickle(meta_file)["fine_label_names"]
        return [names[label] for label in _load_pickle(file)["fine_labels"]]

    return _iter_packed_images(
        file,
        None,
        read_labels,
        lambda: _load_pickle(file)["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1),
        meta_file,
    )


def _read_hdf5(file: ImageSource, split: str | None, get_sibling: SiblingResolver) -> Iterator[LabeledImage]:
    import h5py

    def list_datasets() -> list[tuple[str, Any]]:
        root = h5py.File(_get_path_or_buffer(file))
        names: list[str] = []
        root.visit(names.append)
        return [(name, root[name]) for name in names if isinstance(root[name], h5py.Dataset)]

    def read_labels() -> list[str]:
        return [name for name, dataset in list_datasets() for _ in range(len(dataset))]

    return _iter_packed_images(
        file, split, read_labels, lambda: [image for _, dataset in list_datasets() for image in dataset[:]]
    )


def _read_json_list(file: ImageSource, split: str, get_sibling: SiblingResolver) -> Iterator[LabeledImage]:
    directory = Path(file.name).parent
    split = {"base": "train", "novel": "test"}.get(split, split)
    for name in json.loads(cast(bytes, file.read()))["image_names"]:
        yield LabeledImage(create_image_source(str(directory / name)), Path(name).parent.name, split)


_SPLIT_PATTERN = "(train|val|validation|test)"
LAYOUTS = {
    "mini-imagenet-cache": (rf"mini-imagenet-cache-{_SPLIT_PATTERN}\.pkl", _read_mini_imagenet_cache),
    # The files named train_phase_val and train_phase_test hold more images of the training classes.
    "category-split": (
        r"miniImageNet_category_split_(?:train_phase_(?=train))?(train|val|test)\.pickle",
        _read_integer_label_pickle,
    ),
    "tiered-png": (rf"{_SPLIT_PATTERN}_images_png\.pkl", _read_tiered_imagenet),
    "tiered-npz": (rf"{_SPLIT_PATTERN}_images\.npz", _read_tiered_imagenet),
    "cifar": (r"(train|test)", _read_official_cifar),
    "fc100": (rf"FC100_{_SPLIT_PATTERN}\.pickle", _read_integer_label_pickle),
    "cifar-fs": (rf"CIFAR_FS_{_SPLIT_PATTERN}\.pickle", _read_integer_label_pickle),
    "pickles": (rf"{_SPLIT_PATTERN}\.pickle", _read_integer_label_pickle),
    "hdf5": (rf"(?:{_SPLIT_PATTERN}_)?data\.hdf5", _read_hdf5),
    "json": (r"(base|val|novel)\.json", _read_json_list),
}


@contextmanager
def _wrap_layout_errors(file: ImageSource) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        KeyError,
        IndexError,
        TypeError,
        ValueError,
        AttributeError,
        OSError,
        zipfile.BadZipFile,
    ) as error:
        raise InputError(
            f"{file.name} does not have the expected layout ({summarize_error(error)})."
        ) from error


def read_layout(layout: str, files: FileIndex) -> list[LabeledImage]:
    """Return the images in those `files` whose names match `layout`, a key of `LAYOUTS`."""
    pattern, reader = LAYOUTS[layout]
    name_pattern = re.compile(f"(tiered-imagenet-)?{pattern}")
    items: list[LabeledImage] = []
    for parts, match in sorted(
        (parts, match) for parts in files if (match := name_pattern.fullmatch(parts[-1]))
    ):
        get_sibling = partial(_get_sibling_file, files, parts[:-1], match[1] or "")
        with _wrap_layout_errors(files[parts]):
            images = reader(files[parts], match[2], get_sibling)
            items += [item._replace(split=SPLIT_ALIASES.get(item.split or "", item.split)) for item in images]
    return items


def _get_sibling_file(files: FileIndex, directory: tuple[str, ...], prefix: str, name: str) -> ImageSource:
    if (*directory, prefix + name) not in files:
        raise InputError(f"{prefix + name} is missing from {'/'.join(directory) or 'the data'}.")
    return files[(*directory, prefix + name)]
