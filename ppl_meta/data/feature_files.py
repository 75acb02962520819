"""Read feature vectors from CSV, Parquet, .npy and .npz files."""

import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_meta.data.columns import FeatureNames
from ppl_meta.data.features import FeatureTable
from ppl_meta.data.files import normalize_unicode
from ppl_meta.data.framing import Framing
from ppl_meta.data.label_checks import reject_near_duplicate_labels
from ppl_meta.data.labeled_images import CSV_SUFFIXES, DELIMITERS, is_image_list
from ppl_meta.data.labels import reject_invisible_differences
from ppl_meta.data.table_framing import get_feature_names
from ppl_meta.data.tables import HEADER_HINT, classify_table_column, convert_frame
from ppl_meta.errors import InputError, summarize_error

if TYPE_CHECKING:
    import pandas as pd

MAX_NPZ_BYTES = 2**33
"""The limit on the total uncompressed size of the arrays in an .npz file."""

_FEATURE_FILE_SUFFIXES = (".npz", ".npy", ".parquet", ".pq", *CSV_SUFFIXES)


def is_feature_file(path: str | PathLike[str], framing: Framing | None = None) -> bool:
    """Return whether `path` names a file of feature vectors rather than images.

    For a CSV file, the learner's `framing` decides. Without one, the file is a list of images if it has a
    file and a label column.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() not in CSV_SUFFIXES:
        return path.suffix.lower() in _FEATURE_FILE_SUFFIXES
    return path.is_file() and (framing.features if framing else not is_image_list(path))


def read_features(
    path: Path, labelled: bool = True, framing: Framing | None = None, accepted_labels: Collection[str] = ()
) -> FeatureTable:
    """Return the table that `read_numbered_features` reads, without the row numbers."""
    return read_numbered_features(path, labelled, framing, accepted_labels)[0]


def read_numbered_features(
    path: Path, labelled: bool = True, framing: Framing | None = None, accepted_labels: Collection[str] = ()
) -> tuple[FeatureTable, Sequence[int] | None]:
    """Read and validate a file of feature vectors.

    Args:
        path: A CSV, Parquet, .npy or .npz file.
        labelled: Whether to read the labels and any splits.
        framing: The learner's framing, which has the expected column names.
        accepted_labels: The classes of a stored run, which are exempt from label validation.

    Returns:
        The table, and the number of each row for messages, which is None for a NumPy file.
    """
    suffix, expected_names = path.suffix.lower(), get_feature_names(framing)
    row_numbers = None
    try:
        if suffix == ".npz":
            table = _read_npz(path, labelled)
        elif suffix == ".npy":
            table = _read_npy(path, labelled, expected_names)
        else:
            frame = _read_csv(path, expected_names) if suffix in CSV_SUFFIXES else _read_parquet(path)
            table, row_numbers = convert_frame(frame, labelled, expected_names), frame.index
            reject_near_duplicate_labels("It", table.labels, accepted_labels)
        reject_invisible_differences(table.labels, accepted_labels)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except UnicodeDecodeError:
        advice = " Save it as CSV UTF-8." if suffix in CSV_SUFFIXES else ""
        raise InputError(f"{path} has text that is not UTF-8.{advice}") from None
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a readable {suffix} file ({summarize_error(error)}).") from error
    return table, row_numbers


def _read_csv(path: Path, expected_names: FeatureNames) -> "pd.DataFrame":
    """Return the non-empty rows of the file at `path`, indexed by their row numbers in a spreadsheet."""
    import pandas as pd

    with path.open(encoding="utf-8-sig") as file:
        header_index, header = next((item for item in enumerate(file) if item[1].strip()), (0, ""))
    if not header:
        raise InputError("It is empty.")
    delimiter = max(DELIMITERS, key=re.sub(r'"[^"]*"', "", header).count)
    read_rows = partial(
        pd.read_csv, path, sep=delimiter, header=None, skipinitialspace=True, keep_default_na=False
    )
    names = [
        normalize_unicode(name.strip())
        for name in read_rows(skiprows=header_index, nrows=1, dtype=str).iloc[0]
    ]
    names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes a header
    text_columns = [
        index for index, name in enumerate(names) if classify_table_column(name, expected_names) != "feature"
    ]
    try:
        frame = read_rows(
            skiprows=header_index + 1,
            names=range(len(names) + 1),  # without a spare column, pandas makes an index of surplus cells
            dtype=dict.fromkeys(text_columns, str),
            na_values=[""],
            skip_blank_lines=False,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise InputError(
            f"Its rows do not fit the header {header.strip()[:60]!r}, which must be the first row "
            f"({summarize_error(error)})."
        ) from None
    frame.index = pd.RangeIndex(header_index + 2, header_index + 2 + len(frame))
    if (has_surplus := frame.pop(len(names)).notna()).any():
        raise InputError(
            f"Row {has_surplus.idxmax()} has more cells than the header {header.strip()[:60]!r}. "
            "The header must be the first row, and a cell that holds the delimiter must be quoted."
        )
    for index, name in enumerate(names):
        # pandas leaves only its leading index columns unnamed.
        if not name and any(names[:index]) and frame[index].notna().any():
            raise InputError(f"Column {index + 1} has values but no name. {HEADER_HINT}")
    return frame.dropna(how="all").set_axis(names, axis=1)


def _read_parquet(path: Path) -> "pd.DataFrame":
    import pandas as pd

    frame = pd.read_parquet(path)
    levels = [name for name in frame.index.names if classify_table_column(str(name)) in ("label", "split")]
    frame = frame.reset_index(levels, allow_duplicates=True) if levels else frame
    return frame.reset_index(drop=True).rename(columns=str)


def _read_npz(path: Path, labelled: bool) -> FeatureTable:
    required = ["features", "labels"] if labelled else ["features"]
    with zipfile.ZipFile(path) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > MAX_NPZ_BYTES:
            raise InputError(f"It holds {size / 2**30:.1f} GiB, and the limit is {MAX_NPZ_BYTES >> 30} GiB.")
    with np.load(path, allow_pickle=False) as file:
        if not set(required) <= set(file):
            raise InputError(
                f"It needs arrays named {' and '.join(required)}, but has {', '.join(file) or 'none'}. "
                "Write it with numpy.savez(path, features=..., labels=...)."
            )
        if labelled and "splits" in file:  # ignoring it would silently give a random split
            raise InputError("Its array 'splits' must be named 'split'.")
        names = ("features", "labels", "split") if labelled else ("features",)
        arrays = {name: _load_array(partial(file.get, name), name) for name in names if name in file}
    return FeatureTable.from_arrays(arrays["features"], arrays.get("labels"), arrays.get("split"))


def _read_npy(path: Path, labelled: bool, expected_names: FeatureNames) -> FeatureTable:
    """Read a structured array as a table, or a matrix whose labels and splits are in files beside it."""
    features = _load_npy(path, "features")
    if features.dtype.names:
        import pandas as pd

        columns = {name: features[name] for name in features.dtype.names}
        frame = pd.DataFrame({name: [*item] if item.ndim > 1 else item for name, item in columns.items()})
        return convert_frame(frame, labelled, expected_names)
    if not labelled:
        return FeatureTable.from_arrays(features, None, None)
    arrays = {}
    for name in ("labels", "split"):
        if paths := [item for item in _list_sidecar_paths(path, name) if item.is_file()]:
            arrays[name] = _load_npy(paths[0], name)
    if "labels" not in arrays:
        raise InputError(
            f"It has no labels. Save one for each row in {_list_sidecar_paths(path, 'labels')[-1]}."
        )
    return FeatureTable.from_arrays(features, arrays["labels"], arrays.get("split"))


def _list_sidecar_paths(path: Path, array_name: str) -> list[Path]:
    """Return the candidate paths of the array `array_name` that accompanies the features at `path`."""
    stems = [f"{path.stem}_{array_name}", re.sub("features|embeddings", array_name, path.stem)]
    if array_name == "labels":
        stems.append(re.sub(r"(?<![^_.-])[Xx](?![^_.-])", "y", path.stem))  # X_train.npy and y_train.npy
    return [path.with_stem(stem) for stem in stems if stem != path.stem]


def _load_npy(path: Path, name: str) -> np.ndarray:
    with path.open("rb") as file:
        return _load_array(partial(np.lib.format.read_array, file, allow_pickle=False), name)


def _load_array(read: Callable[[], Any], name: str) -> np.ndarray:
    """Return the array `name` from `read()`, with byte strings decoded. Object arrays are rejected."""
    try:
        array = read()
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise InputError(
            f"Its array {name!r} holds Python objects, and loading those could run code. "
            f"Save numpy.array({name}, dtype={'float' if name == 'features' else 'str'}) instead."
        ) from None
    if name == "features":
        return array
    array = np.atleast_1d(array)
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
