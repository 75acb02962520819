"""Loading of a data set by name or path."""

from os import PathLike

from ppl_meta.data.custom import load_dataset_from_files
from ppl_meta.data.dataset import CUSTOM_DATASET_NAME, Dataset
from ppl_meta.data.files import resolve_existing_path
from ppl_meta.errors import InputError
from ppl_meta.registry import resolve_builtin


def load_dataset(
    name: str | None = None, path: str | PathLike[str] | None = None, *, seed: int = 0
) -> Dataset:
    """Load a built-in or custom data set.

    Args:
        name: A built-in name, such as "glyphs" or "omniglot". Omit it for a custom data set.
        path: Your images, as a directory, an archive or a CSV list, or your features as a CSV, Parquet, .npy
            or .npz file. With a `name`, your copy of that data set, which is otherwise downloaded.
        seed: The seed of the random class split, for a custom data set that specifies no split.

    Returns:
        The training, validation and test splits.
    """
    if name is not None and name != CUSTOM_DATASET_NAME:
        return resolve_builtin("dataset", name)(None if path is None else resolve_existing_path(path))
    if path is None:
        raise InputError("Name a data set with --dataset, or give the path of your own images with --data.")
    return load_dataset_from_files(resolve_existing_path(path), seed)
