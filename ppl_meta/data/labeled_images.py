"""Readers for labelled images in class directories, archives and CSV lists."""

import csv
import io
import os
import re
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from ppl_meta.data.columns import is_number
from ppl_meta.data.dataset import SPLIT_ALIASES
from ppl_meta.data.files import (
    create_image_source,
    filter_image_files,
    has_image_suffix,
    is_archive,
    is_hidden_or_system_file,
    list_files,
    normalize_unicode,
    pause_garbage_collection,
)
from ppl_meta.data.images.decode import ImageSource
from ppl_meta.data.label_checks import is_missing_value, reject_near_duplicate_labels
from ppl_meta.errors import InputError

CSV_SUFFIXES, DELIMITERS = (".csv", ".tsv"), ",;\t"
_MAX_HEADER_LINE = 100
_COLUMN_ROLES = {
    **dict.fromkeys(("file", "filename", "filepath", "path", "image", "imagepath"), "file"),
    **dict.fromkeys(("label", "class", "classname", "category"), "label"),
    "split": "split",
}


class LabeledImage(NamedTuple):
    """An image with its class label."""

    source: ImageSource
    label: str
    split: str | None = None
    """The split that the image is assigned to, if any."""


@pause_garbage_collection()
def read_labeled_images(path: Path, accepted_labels: Collection[str] = ()) -> list[LabeledImage]:
    """List the images at `path` with their labels and any splits, without decoding them.

    Args:
        path: A directory of class directories, a zip or tar archive of one, or a CSV list of files and
            labels.
        accepted_labels: The classes of a stored run, which are exempt from label validation.
    """
    if path.is_dir() or is_archive(path.name):
        items = _read_class_directories(path, accepted_labels)
    elif path.suffix.lower() in CSV_SUFFIXES:
        items = _read_image_list(path, accepted_labels)
    else:
        raise InputError(
            f"{path} must be a directory of class directories, a zip or tar of one, "
            "a CSV of file and label, "
            "or features as a CSV, Parquet, .npy or .npz file."
        )
    reject_near_duplicate_labels(path, (item.label for item in items), accepted_labels)
    return items


def _read_class_directories(root: Path, accepted_labels: Collection[str]) -> list[LabeledImage]:
    """Read the layout `root/class/image` or `root/split/class/image`."""
    files = filter_image_files(list_files(root))
    entries = sorted(
        ((tuple(map(normalize_unicode, parts)), file) for parts, file in files.items()), key=itemgetter(0)
    )
    if not entries:
        raise InputError(f"There are no images in {root}.")
    root_depth = 0  # skips enclosing directories, such as the one that an archive of a directory has
    while len({parts[root_depth] for parts, _ in entries}) == 1 and all(
        len(parts) > root_depth + 2 for parts, _ in entries
    ):
        root_depth += 1
    top_level_names = {parts[root_depth] for parts, _ in entries}
    has_nested_splits = any(
        len(parts) > root_depth + 2 and parts[root_depth].lower() in SPLIT_ALIASES for parts, _ in entries
    )
    has_splits = has_nested_splits and sum(name.lower() in SPLIT_ALIASES for name in top_level_names) > 1
    if has_splits and (
        unexpected_names := sorted(name for name in top_level_names if name.lower() not in SPLIT_ALIASES)
    ):
        raise InputError(
            f"{root} has train, val or test directories, but also {unexpected_names[0]!r}. "
            "Move it into one of them, or remove it."
        )
    depth = root_depth + has_splits
    items = []
    for parts, file in entries:
        if len(parts) < depth + 2:
            raise InputError(f"{file.name} is not in a class directory. Use one directory for each class.")
        label = parts[depth] if parts[depth] in accepted_labels else parts[depth].strip() or parts[depth]
        items.append(
            LabeledImage(file, label, SPLIT_ALIASES[parts[root_depth].lower()] if has_splits else None)
        )
    if root.is_dir():
        _reject_empty_classes(root, depth, {parts[: depth + 1] for parts, _ in entries})
    return items


def _reject_empty_classes(root: Path, depth: int, nonempty_directories: set[tuple[str, ...]]) -> None:
    """Raise `InputError` if a class directory, `depth` levels below `root`, contains no images."""
    parents = {parts[:-1] for parts in nonempty_directories}
    for directory in sorted(root.glob("/".join("*" * (depth + 1)))):
        parts = tuple(map(normalize_unicode, directory.relative_to(root).parts))
        if (
            directory.is_dir()
            and parts[:-1] in parents
            and parts not in nonempty_directories
            and not is_hidden_or_system_file(directory.name)
        ):
            raise InputError(f"The class directory {directory} has no images.")


def get_column_role(column_name: str) -> str | None:
    """Return "file", "label" or "split" if `column_name` is a spelling of one, and otherwise None."""
    return _COLUMN_ROLES.get("".join(filter(str.isalnum, column_name.lower())))


def is_image_list(path: Path) -> bool:
    """Return whether the CSV file at `path` has a header with a file and a label column."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:  # the readers report a wrong encoding
        rows = (re.split(f"[{DELIMITERS}]", line) for line in islice(file, _MAX_HEADER_LINE))
        return any({"file", "label"} <= set(map(get_column_role, row)) for row in rows)


def _parse_csv_records(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the starting line number and the stripped cells of each record in `text`."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            yield line, [cell.strip() for cell in row]
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Is a quote not closed?") from None


def _read_csv_rows(path: Path) -> Iterator[tuple[int, dict[str | None, str]]]:
    """Return the line number and the cells by role of each row below the header of the file at `path`.

    The delimiter is the first of `DELIMITERS` that gives a header with a file and a label column.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8. Save it as CSV UTF-8.") from None
    for delimiter in DELIMITERS:
        records = _parse_csv_records(path, text, delimiter)
        for _, header in records:
            roles = [get_column_role(column_name) for column_name in header]
            if "file" in roles and "label" in roles:
                if duplicate_roles := [name for name in ("file", "label", "split") if roles.count(name) > 1]:
                    raise InputError(
                        f"{path} has more than one column that could be the {duplicate_roles[0]}."
                    )
                return _map_records_to_columns(path, records, roles, delimiter)
    raise InputError(f"{path} needs a header row with the columns file and label, and optionally split.")


def _map_records_to_columns(
    path: Path, records: Iterator[tuple[int, list[str]]], roles: list[str | None], delimiter: str
) -> Iterator[tuple[int, dict[str | None, str]]]:
    """Validate `records` and yield their cells keyed by `roles`, skipping blank rows and repeated headers."""

    def contains_image_path(line: str) -> bool:
        names = [cell.strip(' "') for cell in line.split(delimiter)]
        return len(names) > 1 and any(
            has_image_suffix(name) or os.path.isfile(path.parent / name) for name in names
        )

    for line, cells in records:
        for role, cell in zip_longest(roles, cells, fillvalue=""):
            # Only an unused column may span lines, and only if those lines do not look like rows.
            if "\n" in cell and (role or any(map(contains_image_path, cell.split("\n")[1:]))):
                raise InputError(f"{path}, line {line}: a quote is not closed on this line.")
        if any(cells[len(roles) :]):
            raise InputError(f"{path}, line {line}: more cells than columns. Quote names with commas.")
        if any(cells) and [get_column_role(cell) for cell in cells] != roles:
            yield line, dict(zip(roles, cells + [""] * len(roles), strict=False))


def _read_image_list(path: Path, accepted_labels: Collection[str]) -> list[LabeledImage]:
    """Read the CSV list at `path`, and return its images sorted by path."""
    items: dict[str, LabeledImage] = {}
    has_numeric_column = True
    for line, row in _read_csv_rows(path):
        has_numeric_column = has_numeric_column and is_number(row.get(None, ""))
        if empty_roles := [name for name in ("file", "label", "split") if row.get(name) == ""]:
            raise InputError(f"{path}, line {line}: the {empty_roles[0]} is empty.")
        if is_missing_value(row["label"]) and row["label"] not in accepted_labels:
            raise InputError(
                f"{path}, line {line}: the label {row['label']!r} marks a missing value. "
                "Label the image or remove the row. If it is a class, give it another name."
            )
        if "split" in row and row["split"].lower() not in SPLIT_ALIASES:
            raise InputError(f"{path}, line {line}: the split {row['split']!r} is not train, val or test.")
        file = os.path.normpath(path.parent / row["file"].replace("\\", "/"))
        item = LabeledImage(
            create_image_source(file),
            normalize_unicode(row["label"]),
            SPLIT_ALIASES.get(row.get("split", "").lower()),
        )
        if items.setdefault(file, item)[1:] != item[1:]:
            raise InputError(
                f"{path}, line {line}: {row['file']} is listed before with another label or split."
            )
    if not items:
        raise InputError(f"{path} lists no images.")
    if has_numeric_column and not any(map(os.path.exists, items)):
        raise InputError(
            f"{path} lists images, but none exists, such as {min(items)}. Paths are relative to the list. "
            "If its other columns are features, rename the column of file names to id."
        )
    return [items[file] for file in sorted(items, key=lambda file: Path(file).parts)]
