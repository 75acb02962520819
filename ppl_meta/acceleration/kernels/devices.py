"""Which kernels a device can run. Each is imported at first use, as Numba and Triton are slow to load."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor


@cache
def supports_triton(device: torch.device) -> bool:
    """Return whether Triton kernels can run on `device`. Under Triton's interpreter, a CPU can run them."""
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        return False
    is_supported = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
    return is_supported and find_spec("triton") is not None


def get_numba_backend(allowed: bool, values: Tensor) -> Any:
    """Return the Numba backend if it is `allowed` and supports `values`, or else None."""
    if allowed and values.is_cpu and values.dtype == torch.float32 and not supports_triton(values.device):
        return import_module("ppl_meta.acceleration.kernels.cpu.operations")
    return None
