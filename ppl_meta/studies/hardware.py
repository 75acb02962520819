"""Identify the hardware on which a result was measured."""

import platform
from contextlib import suppress
from pathlib import Path

import torch


def describe_hardware(device: torch.device) -> str:
    """Return the GPU model of `device`, or the CPU model and the number of threads."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].partition("\n")[0]
    return f"{name}, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
