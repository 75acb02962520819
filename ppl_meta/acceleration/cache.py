"""A disk cache of recordings, as JSON, so that a repeated run need not trace again.

A key covers this package's source, the libraries' versions, and every setting that the region can reach. A
region that reaches other code is not cached, because the inputs of that code are unknown.
"""

import hashlib
import inspect
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import ppl_meta
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.graph import SerializedGraph, UntraceableError
from ppl_meta.acceleration.inductor import get_triton_version
from ppl_meta.acceleration.kernels.backends import get_backend_name
from ppl_meta.acceleration.partition import Stage
from ppl_meta.utils.atomic_io import write_atomically
from ppl_meta.utils.resources import get_cache_directory

_CACHEABLE_PACKAGES = ("ppl_meta", "torch", "pyro")


class _UncacheableError(Exception):
    pass


@cache
def _compute_code_hash() -> str:
    digest = hashlib.sha256(
        repr([*map(version, ("torch", "pyro-ppl", "higher")), get_triton_version()]).encode()
    )
    for directory, _, names in sorted(os.walk(Path(ppl_meta.__file__).parent, followlinks=True)):
        for name in sorted(name for name in names if name.endswith(".py")):
            digest.update(Path(directory, name).read_bytes())
    return digest.hexdigest()


def _build_cache_key(value: Any, visited: dict[int, int]) -> Any:
    """Return plain data that identifies `value`. `visited` numbers the objects seen so far, by id."""
    if value is None or isinstance(value, bool | int | float | str | torch.dtype | torch.device):
        return value
    if isinstance(value, torch.Tensor):  # a recording that captures a tensor's values is never cached
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, Execution):
        return value.mode, value.convolution_dtype, value.kernels
    if isinstance(value, Mapping):
        return [_build_cache_key(item, visited) for item in value.items()]
    if isinstance(value, list | tuple):
        return [_build_cache_key(item, visited) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_build_cache_key(item, visited)) for item in value)
    if inspect.ismethod(value):
        return _build_cache_key((value.__func__, value.__self__), visited)
    definition = value if inspect.isfunction(value) or inspect.isclass(value) else type(value)
    if definition.__module__.partition(".")[0] not in _CACHEABLE_PACKAGES or getattr(
        definition, "__closure__", None
    ):
        raise _UncacheableError
    if definition is value:
        return definition.__module__, definition.__qualname__
    if not hasattr(value, "__dict__"):
        raise _UncacheableError
    if id(value) in visited:
        return visited[id(value)]
    visited[id(value)] = len(visited)
    return _build_cache_key((definition, vars(value)), visited)


def get_recording_path(call: Any, execution: Execution, device: torch.device) -> Path | None:
    """Return the cache file for `call` under `execution` on `device`, or None if it cannot be cached."""
    try:
        key = (
            _build_cache_key((call, execution), {}),
            get_backend_name(execution.kernels, device),
            _compute_code_hash(),
        )
    except _UncacheableError:
        return None
    return (
        get_cache_directory() / "recordings" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
    )


def save_stages(path: Path, stages: list[Stage]) -> None:
    """Write `stages` to `path`, ignoring file system errors."""
    content = [
        (stage.graph, stage.input_names, stage.read_names, stage.write_names, sorted(stage.live_out_names))
        for stage in stages
    ]
    with suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(content))


def load_stages(path: Path) -> list[Stage] | None:
    """Return the stages stored at `path`, or None if the file is missing or invalid."""
    with suppress(OSError, ValueError, TypeError, LookupError, AttributeError, UntraceableError):
        rows = json.loads(path.read_bytes())
        return [
            Stage(SerializedGraph.from_json_data(graph), inputs, reads, writes, set(live_out))
            for graph, inputs, reads, writes, live_out in rows
        ]
    return None
