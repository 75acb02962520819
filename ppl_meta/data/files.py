"""Listing of the files in a directory or an archive, excluding hidden and system files."""

import gc
import io
import logging
import os
import unicodedata
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ppl_meta.data.cache import extract_tar_archive, get_file_version
from ppl_meta.data.images.decode import ImageSource
from ppl_meta.data.images.formats import (
    IMAGE_SUFFIXES,
    SIDECAR_SUFFIXES,
    read_header,
    suppress_decompression_warning,
)
from ppl_meta.errors import InputError

logger = logging.getLogger("ppl_meta")

TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz")
_SYSTEM_FILE_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"}
_MAX_LOGGED_FILES = 20

FileIndex = dict[tuple[str, ...], ImageSource]
"""Files of any type, keyed by the components of their path relative to the root."""


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector, which would double the time to list a large directory."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def is_hidden_or_system_file(name: str) -> bool:
    """Return whether `name` is a dot file, or metadata that an operating system creates."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES


def has_image_suffix(name: str) -> bool:
    """Return whether `name` ends with one of `IMAGE_SUFFIXES`, in any case."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def _has_image_header(file: ImageSource) -> bool:
    if file.open is None or file.name.lower().endswith(SIDECAR_SUFFIXES):
        return False
    with suppress(Exception), file.open() as stream:  # Pillow's readers raise many exception types
        read_header(stream)
        return True
    return False


def filter_image_files(files: FileIndex) -> FileIndex:
    """Return the `files` that have an image suffix or header, sorted by path, and log the others."""
    images, skipped_names = {}, []
    with suppress_decompression_warning():
        for parts, file in sorted(files.items()):
            if has_image_suffix(parts[-1]) or _has_image_header(file):
                images[parts] = file
            else:
                skipped_names.append(file.name)
    if skipped_names:
        remainder = (
            f" and {len(skipped_names) - _MAX_LOGGED_FILES:,} more"
            if len(skipped_names) > _MAX_LOGGED_FILES
            else ""
        )
        logger.warning(
            "Leaving out files that do not open as images: %s%s",
            ", ".join(skipped_names[:_MAX_LOGGED_FILES]),
            remainder,
        )
    return images


def is_archive(name: str) -> bool:
    """Return whether `name` has the suffix of a zip or tar archive."""
    return name.lower().endswith((".zip", *TAR_SUFFIXES))


def normalize_unicode(name: str) -> str:
    """Return `name` in Unicode NFC. File names on macOS may be in NFD."""
    return unicodedata.normalize("NFC", name)


def create_image_source(path: str) -> ImageSource:
    """Return a lazy source for the file at `path`, which need not exist."""
    try:
        version = get_file_version(path)
    except OSError:  # for example a broken link, which is reported when the file is read
        version = None
    return ImageSource(path, version, Path(path).read_bytes, partial(io.FileIO, path))


def _walk_directory(
    directory: str, parts: tuple[str, ...], ancestors: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], ImageSource]]:
    """Yield the files under `directory`, keyed below `parts`. `ancestors` detects symbolic link cycles."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        raise InputError(f"{directory} is a link to a directory that contains it.")
    with os.scandir(directory) as entries:
        for entry in entries:
            if is_hidden_or_system_file(entry.name):
                continue
            if entry.is_dir():
                yield from _walk_directory(entry.path, (*parts, entry.name), (*ancestors, real_path))
            elif entry.is_file() or entry.is_symlink():  # reading a pipe could block forever
                yield (*parts, entry.name), create_image_source(entry.path)


def _walk_zip_archive(path: Path) -> Iterator[tuple[tuple[str, ...], ImageSource]]:
    try:
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is not a complete zip file.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"The names in {path} are not UTF-8. Extract it and pass the directory.") from error
    for entry in archive.infolist():
        parts = tuple(entry.filename.replace("\\", "/").split("/"))
        if parts[-1] and not any(map(is_hidden_or_system_file, parts)):
            read_member, open_member = partial(archive.read, entry), partial(archive.open, entry)
            yield (
                parts,
                ImageSource(
                    f"{path}/{entry.filename}", (entry.file_size, entry.CRC), read_member, open_member
                ),
            )


def list_files(path: Path) -> FileIndex:
    """Return the files in the directory or archive `path`, or else `path` itself, in arbitrary order."""
    if path.is_dir():
        return dict(_walk_directory(str(path), (), ()))
    if path.name.lower().endswith(TAR_SUFFIXES):
        return list_files(extract_tar_archive(path))
    if is_archive(path.name):
        return dict(_walk_zip_archive(path))
    return {(path.name,): create_image_source(str(path))}


def resolve_existing_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as an absolute path with `~` expanded, or raise `InputError` if it does not exist."""
    expanded_path = Path(path).expanduser()
    if not expanded_path.exists():
        raise InputError(f"The path {path} does not exist.")
    return expanded_path.resolve()
