"""The CPU, memory and cache resources of this process, including container and Slurm limits."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs
import psutil
import torch

_MEBIBYTE = 2**20


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _read_cgroup_memory_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of this process's cgroups (v1 and v2) and their ancestors, under `root`."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            cgroup_path = Path(group.lstrip("/"))
            for directory in (cgroup_path, *cgroup_path.parents):
                with suppress(OSError, ValueError):  # absent, or "max"
                    yield int((root / "sys/fs/cgroup" / mount / directory / name).read_text())


def _read_slurm_memory_limit() -> int:
    """Return the Slurm job's memory limit in bytes, or 0 if it has none. It may not be set in a cgroup."""
    memory_per_node, memory_per_cpu, cpu_count = (
        int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return _MEBIBYTE * (memory_per_node or memory_per_cpu * cpu_count)


def get_host_memory_limit(root: Path = Path("/")) -> int:
    """Return the least of the physical memory, the Slurm limit and the cgroup limits, in bytes.

    `root` is the directory that contains `proc` and `sys`.
    """
    limits = [psutil.virtual_memory().total, _read_slurm_memory_limit(), *_read_cgroup_memory_limits(root)]
    return min(filter(None, limits))


def get_free_memory(device: torch.device) -> int:
    """Return the number of bytes that are available for new tensors on `device`."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    remaining_bytes = get_host_memory_limit() - psutil.Process().memory_info().rss
    return max(0, min(psutil.virtual_memory().available, remaining_bytes))


def get_cache_directory() -> Path:
    """Return the directory that `PPL_META_CACHE` names, or else the platform's cache directory."""
    return Path(os.environ.get("PPL_META_CACHE") or platformdirs.user_cache_dir("ppl-meta"))
