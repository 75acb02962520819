"""Reading of side information from files."""

from os import PathLike

import numpy as np

from ppl_meta.data.files import resolve_existing_path
from ppl_meta.utils.atomic_io import wrap_read_errors


def read_side_information(path: str | PathLike[str]) -> dict[str, np.ndarray]:
    """Return the vector of each class name in the file that `numpy.savez(path, **vectors)` wrote."""
    with wrap_read_errors(file := resolve_existing_path(path)), np.load(file, allow_pickle=False) as arrays:
        return dict(arrays)
