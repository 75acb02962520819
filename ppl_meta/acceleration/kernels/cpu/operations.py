"""The Numba backend: converts tensors to the kernels' layouts, and divides the work among threads."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_meta.acceleration.kernels.cpu import sparse, winograd
from ppl_meta.acceleration.kernels.cpu.sparse import LANE_COUNT
from ppl_meta.acceleration.kernels.cpu.threads import run_jobs
from ppl_meta.acceleration.kernels.cpu.winograd import (
    MODE_GATHER,
    MODE_MAX_POOL,
    MODE_UNPOOLED,
    OUTPUT_BLOCK_SIZE,
)

_WINOGRAD_FILTER_TRANSFORM = torch.tensor(
    [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], dtype=torch.float32
)
_WINOGRAD_FILTER_TRANSFORM_2D = torch.kron(_WINOGRAD_FILTER_TRANSFORM, _WINOGRAD_FILTER_TRANSFORM)
_COST_PER_PIXEL, _MIN_COST_PER_THREAD = 8, 2**15  # in input values


class _JobPartition:
    """Divides each task's images into `jobs_per_task` ranges, so that all threads get equal work."""

    def __init__(self, maps: torch.Size, tasks: int) -> None:
        self.image_count, self.task_count = maps[0], tasks
        cost = maps.numel() + _COST_PER_PIXEL * tasks * maps[0] * maps[2] * maps[3]
        self.thread_count = max(1, min(torch.get_num_threads(), cost // _MIN_COST_PER_THREAD))
        self.jobs_per_task = min(self.image_count, self.thread_count // math.gcd(self.thread_count, tasks))

    def run_kernel(self, kernel: Callable[..., None], *arguments: Any) -> None:
        def run_job(job: int) -> None:
            task, part = divmod(job, self.jobs_per_task)
            begin, end = (bound * self.image_count // self.jobs_per_task for bound in (part, part + 1))
            kernel((job, task, begin, end), *arguments)

        run_jobs(run_job, self.task_count * self.jobs_per_task, self.thread_count)

    def create_accumulators(self, *shape: int) -> np.ndarray:
        """Return a zero accumulator of this `shape` for each job."""
        return np.zeros((self.task_count * self.jobs_per_task, *shape), np.float32)

    def sum_by_task(self, sums: np.ndarray) -> Tensor:
        values = torch.from_numpy(sums)
        return (
            values
            if self.jobs_per_task == 1
            else values.unflatten(0, (self.task_count, self.jobs_per_task)).sum(1)
        )


def _to_numpy(values: Tensor) -> np.ndarray:
    return values.detach().contiguous().numpy()


def _to_task_layout(maps: Tensor, tasks: int) -> np.ndarray:
    values = _to_numpy(maps.permute(0, 2, 3, 1))
    return values.reshape(*values.shape[:3], tasks, -1)


def _to_row_layout(maps: Tensor, tasks: int) -> np.ndarray:
    return _to_task_layout(maps, tasks).reshape(-1, maps.shape[1] // tasks)


def _allocate_channels_last(images: int, channels: int, height: int, width: int, dtype: type) -> Tensor:
    """Allocate channels-last maps with NumPy, whose huge pages avoid PyTorch's page faults."""
    return torch.from_numpy(np.empty((images, height, width, channels), dtype)).permute(0, 3, 1, 2)


def _run_winograd_forward(
    maps: Tensor, filters: Tensor, bias: Tensor, result: Tensor, argmax: Tensor, mode: int
) -> None:
    tasks, outputs = bias.shape
    assert filters.shape == (tasks, outputs, maps.shape[1] / tasks, 3, 3), "the kernels check no bounds"
    blocks = F.pad(filters.flatten(3), (0, 0, 0, 0, 0, -outputs % OUTPUT_BLOCK_SIZE)).unflatten(
        1, (-1, OUTPUT_BLOCK_SIZE)
    )
    transformed = _WINOGRAD_FILTER_TRANSFORM_2D @ blocks.transpose(2, 3).reshape(tasks, -1, 9).mT
    weights = _to_numpy(transformed.unflatten(2, (blocks.shape[1], -1, OUTPUT_BLOCK_SIZE))), _to_numpy(bias)
    arguments = (
        _to_task_layout(maps, tasks),
        *weights,
        _to_row_layout(result, tasks),
        _to_row_layout(argmax, tasks),
        mode,
    )
    _JobPartition(maps.shape, tasks).run_kernel(winograd.forward, *arguments)


def forward(maps: Tensor, filters: Tensor, bias: Tensor, argmax: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the pooled maps and their argmax. If `argmax` is given, it selects the corners."""
    shape = len(maps), bias.numel(), maps.shape[2] // 2, maps.shape[3] // 2
    pooled = _allocate_channels_last(*shape, np.float32)
    mode = MODE_MAX_POOL if argmax is None else MODE_GATHER
    argmax = _allocate_channels_last(*shape, np.uint8) if argmax is None else argmax
    _run_winograd_forward(maps, filters, bias, pooled, argmax, mode)
    return pooled, argmax


def _pad_to_even_size(maps: Tensor) -> Tensor:
    height, width = maps.shape[2:]
    return F.pad(maps, (0, width % 2, 0, height % 2)) if height % 2 or width % 2 else maps


def compute_convolution(maps: Tensor, filters: Tensor) -> Tensor:
    """Convolve `maps` with `filters` without pooling, for a block that computes batch norm statistics."""
    (images, _, height, width), bias = maps.shape, filters.new_zeros(filters.shape[:2])
    maps = _pad_to_even_size(maps)
    unpooled = _allocate_channels_last(images, bias.numel(), maps.shape[2], maps.shape[3], np.float32)
    _run_winograd_forward(
        maps, filters, bias, unpooled, _allocate_channels_last(1, bias.numel(), 1, 1, np.uint8), MODE_UNPOOLED
    )
    return unpooled[..., :height, :width].contiguous(memory_format=torch.channels_last)


def compute_dense_filter_gradient(maps: Tensor, cotangent: Tensor, tasks: int) -> Tensor:
    """Return the filter gradient [task × out, in, 3, 3] of `compute_convolution`, given its `cotangent`."""
    inputs = maps.shape[1] // tasks
    outputs = cotangent.shape[1] // tasks
    jobs = _JobPartition(maps.shape, tasks)
    rows = _to_row_layout(_pad_to_even_size(cotangent), tasks)
    rows = np.pad(rows, ((0, 0), (0, -outputs % OUTPUT_BLOCK_SIZE))) if outputs % OUTPUT_BLOCK_SIZE else rows
    sums = jobs.create_accumulators(16, inputs + -inputs % 8, rows.shape[1])
    jobs.run_kernel(
        winograd.accumulate_filter_gradient, _to_task_layout(_pad_to_even_size(maps), tasks), rows, sums
    )
    terms = jobs.sum_by_task(sums)
    filters = (_WINOGRAD_FILTER_TRANSFORM_2D.T @ terms.flatten(2)).view(tasks, 3, 3, *terms.shape[2:])
    return filters[..., :inputs, :outputs].permute(0, 4, 3, 1, 2).flatten(0, 1)


def compute_filter_gradients(
    maps: Tensor, cotangent: Tensor, argmax: Tensor, shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the filters, of this `shape`, and of the bias, given the pooled `cotangent`."""
    (tasks, outputs, inputs), jobs = shape[:3], _JobPartition(maps.shape, shape[0])
    lanes = next((lanes for lanes in (4, 16) if lanes >= 3 * inputs), LANE_COUNT)
    sums = jobs.create_accumulators(math.ceil(3 * inputs / lanes), outputs, 3, lanes)
    bias_sums = jobs.create_accumulators(outputs)
    arguments = (
        _to_task_layout(maps, tasks),
        _to_row_layout(cotangent, tasks),
        _to_row_layout(argmax, tasks),
        sums,
        bias_sums,
    )
    jobs.run_kernel(sparse.accumulate_filter_gradients, *arguments, (0,) * lanes)
    rows = jobs.sum_by_task(sums).permute(0, 2, 3, 1, 4).flatten(3)[..., : 3 * inputs]
    return rows.unflatten(3, (3, inputs)).permute(0, 1, 4, 2, 3).contiguous(), jobs.sum_by_task(bias_sums)


def compute_input_gradient(filters: Tensor, cotangent: Tensor, argmax: Tensor, shape: torch.Size) -> Tensor:
    """Return the gradient of the maps, of this `shape`, given the pooled `cotangent`."""
    (tasks, _, inputs), images = filters.shape[:3], shape[0]
    rows = F.pad(filters.permute(0, 1, 3, 4, 2).flatten(3), (0, -3 * inputs % LANE_COUNT))
    packed = _to_numpy(rows.unflatten(3, (-1, LANE_COUNT)).permute(0, 3, 1, 2, 4))
    maps = _allocate_channels_last(images, shape[1], shape[2], shape[3], np.float32)
    arguments = (
        packed,
        _to_row_layout(cotangent, tasks),
        _to_row_layout(argmax, tasks),
        _to_task_layout(maps, tasks),
    )
    _JobPartition(shape, tasks).run_kernel(sparse.scatter_input_gradient, *arguments)
    return maps
