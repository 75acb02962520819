"""Tuning of glibc's allocator for training and prediction on the CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
_TRIM_DISABLED, _DEFAULT_MMAP_MAX, _MAX_MMAP_THRESHOLD = -1, 65_536, 2**25


@contextmanager
def retain_freed_memory(device: torch.device) -> Iterator[None]:
    """Stop glibc from returning freed memory to the operating system, if `device` is the CPU.

    By default glibc unmaps each large block, so every update incurs the same page faults. Its dynamic
    thresholds cannot be re-enabled, so on exit they are set to the maximum that they would have reached.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_DISABLED)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_MMAP_THRESHOLD)
        libc.malloc_trim(0)
