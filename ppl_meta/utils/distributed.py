"""Collective operations over the processes that torchrun has launched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from ppl_meta.errors import InputError, PplMetaError, summarize_error


class PeerError(PplMetaError):
    """Another process in the process group has exited."""


def is_torchrun_launched() -> bool:
    """Return whether torchrun launched this process."""
    return distributed.is_available() and distributed.is_torchelastic_launched()


def is_main_process() -> bool:
    """Return whether this process has rank 0, or is the only one."""
    return not is_torchrun_launched() or os.environ["RANK"] == "0"


@contextmanager
def _wrap_peer_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerError(
            f"Another training process has stopped ({summarize_error(error)[:200]}). Continue with --resume."
        ) from error


@dataclass(frozen=True)
class ProcessGroup:
    """The processes of one training job. The default is a single process."""

    rank: int = 0
    world_size: int = 1

    def get_task_slice(self, task_count: int) -> slice:
        """Return the slice of a batch of `task_count` tasks that this rank computes."""
        if task_count < self.world_size:
            raise InputError(
                f"{self.world_size} processes cannot share {task_count} tasks. "
                "Increase `tasks`, or start fewer processes."
            )
        return slice(
            self.rank * task_count // self.world_size, (self.rank + 1) * task_count // self.world_size
        )

    def all_reduce(self, values: Tensor) -> None:
        """Sum `values` over all processes, in place."""
        with _wrap_peer_errors():
            distributed.all_reduce(values)

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """Return the maximum of each of `numbers` over all processes, with no GPU synchronization."""
        values = torch.tensor(numbers)
        if self.world_size > 1:
            with _wrap_peer_errors():
                distributed.all_reduce(values, distributed.ReduceOp.MAX)
        return values.tolist()

    def broadcast(self, tensors: list[Tensor]) -> None:
        """Overwrite `tensors` in place with their values on rank 0."""
        for tensor in tensors if self.world_size > 1 else []:
            with _wrap_peer_errors():
                distributed.broadcast(tensor, 0)


@contextmanager
def init_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    """Yield the process group for `device`, initializing `torch.distributed` if torchrun requires it."""
    if not is_torchrun_launched():
        yield ProcessGroup()
        return
    owns_group = not distributed.is_initialized()
    if owns_group:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size())
    finally:
        if owns_group:
            distributed.destroy_process_group()
