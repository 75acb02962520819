"""Prefetching of training batches from a split that does not fit on the device."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ppl_meta.data.sampler import RawBatch


class Prefetcher:
    """Fetches the next update's batch on the host, in a thread, while the current update runs.

    Args:
        fetch_batch: Returns the batch for an update index.
        device: The device of `buffers`, whose addresses are fixed so that a CUDA graph can read them.
    """

    def __init__(self, fetch_batch: Callable[[int], RawBatch], device: torch.device) -> None:
        self.fetch_batch, self.device = fetch_batch, device
        self.buffers = RawBatch(*(torch.empty_like(tensor, device=device) for tensor in fetch_batch(0)))
        self._executor = ThreadPoolExecutor(1)
        self._pending_batches: dict[int, Future[RawBatch]] = {}

    def stage_batch(self, update: int) -> None:
        """Copy the batch for `update` to `buffers`, and start fetching the batch for `update + 1`."""
        future = self._pending_batches.get(update)
        batch = future.result() if future else self.fetch_batch(update)
        self._pending_batches = {update + 1: self._executor.submit(self.fetch_batch, update + 1)}
        for buffer, tensor in zip(self.buffers, batch, strict=True):
            # Pinned here, as a CUDA call from the worker could break a graph's capture.
            buffer.copy_(tensor.pin_memory() if self.device.type == "cuda" else tensor, non_blocking=True)
