"""Batch size limits and out-of-memory handling."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ppl_meta.errors import PplMetaError
from ppl_meta.utils.resources import get_free_memory, get_host_memory_limit

MAX_HOST_MEMORY_FRACTION = 0.4
"""The fraction of host memory for tensors saved for backward. Temporaries need about as much again."""

# Pixels per encoder call: few enough to fit a CPU's cache, and enough to saturate a GPU.
_MAX_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**24}  # of a batch of episodes
_MAX_SUPPORT_PIXELS = {"cpu": 2**21, "cuda": 2**24}  # of a large support set
MAX_QUERY_PIXELS = 2**19
_BYTES_PER_PIXEL = 2048  # eight float32 maps of 64 channels
_OOM_MESSAGES = ("can't allocate memory", "STATUS_ALLOC_FAILED", "CUDA error: out of memory")


class NotEnoughMemoryError(PplMetaError, MemoryError):
    """An operation ran out of memory. The message names the settings to lower."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation on the host, on a GPU or in a CUDA library."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(message in str(error) for message in _OOM_MESSAGES)
    )


def get_max_batch_pixels(device: torch.device) -> int:
    """Return the maximum number of pixels in a batch that is encoded on `device` without gradients.

    The result is a power of two, so that small changes in free memory seldom change it.
    """
    available_pixels = max(1, get_free_memory(device) // _BYTES_PER_PIXEL)
    return min(_MAX_BATCH_PIXELS[device.type], 1 << available_pixels.bit_length() - 1)


def get_support_chunk_size(images: Tensor) -> int:
    """Return how many images per task to encode in one call, for `images` [task, image, channel, ...]."""
    return max(1, _MAX_SUPPORT_PIXELS["cpu" if images.is_cpu else "cuda"] // images[:, 0, 0].numel())


def map_batches_with_oom_retry[Result](
    items: Tensor, batch_size: int, function: Callable[[Tensor, int], Result]
) -> Iterator[Result]:
    """Yield `function(batch, start_index)` for consecutive batches of `items`.

    After an out-of-memory error, `batch_size` is halved and the batch is retried.
    """
    start = 0
    while start < len(items):
        batch = items[start : start + batch_size]
        try:
            result = function(batch, start)
        except Exception as error:
            if len(batch) == 1 or not is_out_of_memory(error):
                raise
            batch_size = len(batch) // 2
        else:
            start += len(batch)
            yield result


@contextmanager
def wrap_oom_errors(operation: str, settings: str) -> Iterator[None]:
    """Convert out-of-memory errors to a `NotEnoughMemoryError` that names `operation` and `settings`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, PplMetaError) or not is_out_of_memory(error):
            raise
        raise NotEnoughMemoryError(f"{operation} ran out of memory. Lower {settings}.") from error


@contextmanager
def limit_host_memory(process_count: int) -> Iterator[None]:
    """Raise `MemoryError` if the tensors saved for backward exceed this process's memory budget.

    The budget is `MAX_HOST_MEMORY_FRACTION` of the host's limit, divided by `process_count`. Without this
    check, the operating system would swap or kill the process.
    """
    limit = MAX_HOST_MEMORY_FRACTION * get_host_memory_limit() / process_count
    storage_pointers: set[int] = set()
    saved_bytes = 0

    def count_saved_bytes(tensor: Tensor) -> Tensor:
        nonlocal saved_bytes
        storage = tensor.untyped_storage()
        saved_bytes += 0 if storage.data_ptr() in storage_pointers else storage.nbytes()
        storage_pointers.add(storage.data_ptr())
        if saved_bytes > limit:
            raise MemoryError
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count_saved_bytes, lambda tensor: tensor):
        yield
