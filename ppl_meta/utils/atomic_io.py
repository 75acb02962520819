"""Atomic file writes, and error messages for failed reads and writes."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ppl_meta.errors import InputError, summarize_error


@contextmanager
def wrap_disk_full_errors(path: Path) -> Iterator[Path]:
    """Yield `path`, and add it to the message of any disk-full, quota or file-size error."""
    try:
        yield path
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        message = f"There is no room to write {path}: {error.strerror}. Existing files are intact."
        raise OSError(error.errno, message) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block raises no exception."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with wrap_disk_full_errors(path):
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(path: Path) -> None:
    """Remove the temporary files of interrupted writes to `path`. No write may be in progress."""
    for temporary_path in path.parent.glob(f".{path.name}.*.tmp"):
        temporary_path.unlink()


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[Path]:
    """Yield `path`, and convert read and parse errors to an `InputError` that names it."""
    try:
        yield path
    except InputError:
        raise
    except (OSError, KeyError, TypeError, ValueError, SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged ({summarize_error(error)}).") from error
