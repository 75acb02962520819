"""Wall-clock timing with warm-up and device synchronization."""

import statistics
import time
from collections.abc import Callable

import torch

from ppl_meta.acceleration.cuda_graph import WARMUP_CALL_COUNT


def measure_milliseconds(function: Callable[[], object], device: torch.device, repeats: int) -> float:
    """Return the median duration of `repeats` calls of `function` on `device`, after a warm-up."""
    is_cuda = device.type == "cuda"
    warmup_count, durations = WARMUP_CALL_COUNT + 2 if is_cuda else 1, []
    for _ in range(warmup_count + repeats):
        start_time = time.perf_counter()
        function()
        if is_cuda:
            torch.cuda.synchronize(device)
        durations.append(time.perf_counter() - start_time)
    return round(1000 * statistics.median(durations[warmup_count:]), 2)
