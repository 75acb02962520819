"""Read pickled arrays without executing code from the file.

Arrays are rebuilt here from their bytes. NumPy's own unpickling is never called, as it trusts its input.
"""

import io
import pickle
from collections import OrderedDict
from typing import Any

import numpy as np

from ppl_meta.errors import InputError, summarize_error


class _DtypeProxy:
    """Replaces `numpy.dtype` during unpickling, and rejects object and structured types."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufSU":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _read_array_from_buffer(
    data: Any, dtype_proxy: _DtypeProxy, shape: Any = (), order: Any = "C"
) -> np.ndarray:
    raw = data.encode("latin1") if isinstance(data, str) else data  # Python 2 wrote bytes as text
    return np.frombuffer(raw, dtype_proxy.dtype).reshape(shape, order=order)


class _ArrayProxy:
    """Replaces `numpy.ndarray` during unpickling. The array is in `value`."""

    def __init__(self, *_: Any) -> None:
        self.value = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype_proxy, is_fortran_order, data = state[-4:]
        self.value = _read_array_from_buffer(data, dtype_proxy, shape, "F" if is_fortran_order else "C")


_ALLOWED_GLOBALS = {
    ("numpy", "dtype"): _DtypeProxy,
    ("numpy", "ndarray"): _ArrayProxy,
    ("numpy", "_reconstruct"): _ArrayProxy,
    ("numpy", "_frombuffer"): _read_array_from_buffer,
    ("numpy", "scalar"): lambda dtype_proxy, data: _read_array_from_buffer(data, dtype_proxy).item(),
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    ("collections", "OrderedDict"): OrderedDict,
    ("collections", "defaultdict"): lambda *_: {},
    ("builtins", "list"): list,
    ("__builtin__", "list"): list,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (replacement := _ALLOWED_GLOBALS.get((module.partition(".")[0], name))) is None:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return replacement


def _unwrap_proxies(value: Any) -> Any:
    """Return `value` with each `_ArrayProxy` replaced by its array, and byte-string keys decoded."""
    if isinstance(value, dict):
        return {
            key.decode() if isinstance(key, bytes) else key: _unwrap_proxies(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_unwrap_proxies(item) for item in value]
    return value.value if isinstance(value, _ArrayProxy) else value


def load_restricted_pickle(content: Any, name: str) -> Any:
    """Unpickle the bytes `content`, which may hold only arrays, scalars and plain containers.

    Raises:
        InputError: If `content` is truncated or refers to any other global. The message gives `name`.
    """
    try:
        return _unwrap_proxies(_RestrictedUnpickler(io.BytesIO(content), encoding="latin1").load())
    except MemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} is not a complete pickle of plain arrays and lists ({summarize_error(error)})."
        ) from error
