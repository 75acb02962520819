"""The on-disk cache of downloads, extracted archives, decoded images and features."""

import hashlib
import json
import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from ppl_meta.errors import InputError, summarize_error
from ppl_meta.utils.resources import get_cache_directory


def _hash_repr(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="surrogatepass")).hexdigest()[:24]


def get_or_create_cache_entry(
    kind: str, identity: object, version: object, write_entry: Callable[[Path], object]
) -> Path:
    """Return the directory of a cache entry, creating it atomically under a file lock if it is missing.

    Args:
        kind: The subdirectory of the cache, such as "images".
        identity: Identifies the entry, by its `repr`.
        version: Identifies the content, by its `repr`. A new version replaces all older ones.
        write_entry: Writes the content to the empty directory that it is passed.
    """
    versions_directory = get_cache_directory() / kind / _hash_repr(identity)
    directory = versions_directory / _hash_repr(version)
    if not directory.exists():
        versions_directory.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(versions_directory.with_suffix(".lock")):
            if not directory.exists():
                for stale_directory in versions_directory.iterdir():  # existing memory maps stay valid
                    shutil.rmtree(stale_directory, ignore_errors=True)
                with tempfile.TemporaryDirectory(dir=versions_directory) as temporary_directory:
                    (staging_directory := Path(temporary_directory, "new")).mkdir()
                    write_entry(staging_directory)
                    staging_directory.rename(directory)
    return directory


def get_file_version(path: str | Path) -> tuple[int, int, int]:
    """Return the size, mtime and ctime of `path`. A copy can preserve the first two, but not the ctime."""
    stat_result = os.stat(path)
    return stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns


def load_cached_json(identity: object, version: object, compute: Callable[[], Any]) -> Any:
    """Return the JSON-serializable result of `compute()`, cached under `identity` and `version`."""
    directory = get_or_create_cache_entry(
        "labels",
        identity,
        version,
        lambda staging_directory: (staging_directory / "value.json").write_text(json.dumps(compute())),
    )
    return json.loads((directory / "value.json").read_text())


def extract_tar_archive(archive: Path) -> Path:
    """Extract the tar file `archive`, which has no random access, to the cache. Return the directory."""

    def extract_files(directory: Path) -> None:
        try:
            with tarfile.open(archive) as tar_file:
                tar_file.extractall(directory, filter="data")
        except (tarfile.TarError, EOFError) as error:
            raise InputError(f"Cannot unpack {archive} ({summarize_error(error)}).") from error

    return get_or_create_cache_entry("unpacked", archive, get_file_version(archive), extract_files)


class RemoteFile(NamedTuple):
    """A file to download."""

    name: str
    url: str
    checksum: str
    """The algorithm and the digest, such as "md5:…"."""

    def download_to(self, directory: Path) -> Path:
        """Download the file to `directory` and verify its checksum, unless it exists. Return its path."""
        import pooch

        if (directory / self.name).exists():
            return directory / self.name
        try:
            return Path(pooch.retrieve(self.url, self.checksum, self.name, directory, progressbar=True))
        except (OSError, ValueError) as error:
            raise InputError(
                f"Could not download {self.url} ({summarize_error(error)[:200]}). "
                f"Download it manually to {directory / self.name}, or pass the path of a copy with --data."
            ) from error
