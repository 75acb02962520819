"""Gradients through pooling. Only a tile's argmax has one, so they take a quarter of the products.

A filter's row and the pixels under it are each 3 × channel adjacent values, taken a vector at a time.
Filters are [task or job, block, output, row, lane], with zeros in the lanes past the row's end.
"""

import numpy as np

from ppl_meta.acceleration.kernels.block_in_torch import RELU_INACTIVE_INDEX
from ppl_meta.acceleration.kernels.cpu.simd import broadcast_scalar, load_vector, store_vector
from ppl_meta.acceleration.kernels.cpu.tiles import (
    TILE_CHUNK_SIZE,
    Array,
    JobRange,
    allocate_workspace,
    copy_images,
    jit_kernel,
)

LANE_COUNT = 32


@jit_kernel
def accumulate_filter_gradients(
    job_range: JobRange,
    maps: Array,
    cotangent: Array,
    argmax: Array,
    filters: Array,
    bias: Array,
    vector: tuple,
) -> None:
    """Add the gradients of the images in `job_range` to that job's rows of `filters` and `bias`.

    The length of the tuple `vector` is the number of SIMD lanes.
    """
    (_, height, width, tasks, channels), lanes = maps.shape, len(vector)
    row_stride = (width + 2) * channels
    tiles_per_image = (height // 2) * (width // 2)
    outputs = cotangent.shape[1]
    offsets = np.empty((TILE_CHUNK_SIZE, outputs + 16), np.int32)  # the padding avoids cache aliasing
    values = np.empty(offsets.shape, np.float32)
    job, task, begin, end = job_range
    chunk_size, padded, starts = allocate_workspace(maps, end - begin)
    sums, bias_sums = filters[job], bias[job]
    for first in range(begin, end, chunk_size):
        count = min(chunk_size, end - first)
        copy_images(maps, task, first, count, padded, False)
        for group in range(0, count * tiles_per_image, TILE_CHUNK_SIZE):
            tiles = min(TILE_CHUNK_SIZE, count * tiles_per_image - group)
            for tile in range(tiles):
                row, start = (first * tiles_per_image + group + tile) * tasks + task, starts[group + tile]
                for output in range(outputs):
                    corner_index = argmax[row, output]
                    offsets[tile, output] = (
                        start + (corner_index & 1) * channels + (corner_index >> 1 & 1) * row_stride
                    )
                for output in range(outputs):
                    values[tile, output] = cotangent[row, output] * np.float32(
                        argmax[row, output] != RELU_INACTIVE_INDEX
                    )
                for output in range(outputs):
                    bias_sums[output] += values[tile, output]
            for block in range(len(sums)):
                for output in range(outputs):
                    a = b = c = broadcast_scalar(0, vector)
                    for tile in range(tiles):
                        source, scale = offsets[tile, output] + block * lanes, values[tile, output]
                        a = a + broadcast_scalar(scale, vector) * load_vector(padded, source, vector)
                        b = b + broadcast_scalar(scale, vector) * load_vector(
                            padded, source + row_stride, vector
                        )
                        c = c + broadcast_scalar(scale, vector) * load_vector(
                            padded, source + 2 * row_stride, vector
                        )
                    target = (block * outputs + output) * 3 * lanes
                    store_vector(sums, target, a + load_vector(sums, target, vector))
                    store_vector(sums, target + lanes, b + load_vector(sums, target + lanes, vector))
                    store_vector(sums, target + 2 * lanes, c + load_vector(sums, target + 2 * lanes, vector))


@jit_kernel
def scatter_input_gradient(
    job_range: JobRange, filters: Array, cotangent: Array, argmax: Array, maps: Array
) -> None:
    """Write the input gradient of the images in `job_range` to `maps`."""
    _, height, width, tasks, channels = maps.shape
    row_stride = (width + 2) * channels
    tiles_per_image = (height // 2) * (width // 2)
    outputs = cotangent.shape[1]
    shifts = np.array([0, channels, row_stride, row_stride + channels])
    offsets = np.empty((TILE_CHUNK_SIZE, RELU_INACTIVE_INDEX + 1, outputs), np.int32)
    values, counts = np.empty(offsets.shape, np.float32), np.empty(offsets.shape[:2], np.uint32)
    _, task, begin, end = job_range
    chunk_size, padded, starts = allocate_workspace(maps, end - begin)
    task_filters = filters[task]
    for first in range(begin, end, chunk_size):
        count = min(chunk_size, end - first)
        padded[:] = 0
        for group in range(0, count * tiles_per_image, TILE_CHUNK_SIZE):
            tiles = min(TILE_CHUNK_SIZE, count * tiles_per_image - group)
            counts[:] = 0
            for tile in range(tiles):
                row = np.uint64((first * tiles_per_image + group + tile) * tasks + task)
                for output in range(outputs):
                    corner_index = argmax[row, output]
                    entry = counts[tile, corner_index]
                    offsets[tile, corner_index, entry] = output * 3 * LANE_COUNT
                    values[tile, corner_index, entry] = cotangent[row, output]
                    counts[tile, corner_index] = entry + 1
            for block in range(len(task_filters)):
                for tile in range(tiles):
                    for corner in range(4):
                        target = starts[group + tile] + shifts[corner] + block * LANE_COUNT
                        a = load_vector(padded, target, LANE_COUNT)
                        b = load_vector(padded, target + row_stride, LANE_COUNT)
                        c = load_vector(padded, target + 2 * row_stride, LANE_COUNT)
                        for entry in range(counts[tile, corner]):
                            source = offsets[tile, corner, entry] + block * outputs * 3 * LANE_COUNT
                            scale = values[tile, corner, entry]
                            a = a + broadcast_scalar(scale, LANE_COUNT) * load_vector(
                                task_filters, source, LANE_COUNT
                            )
                            b = b + broadcast_scalar(scale, LANE_COUNT) * load_vector(
                                task_filters, source + LANE_COUNT, LANE_COUNT
                            )
                            c = c + broadcast_scalar(scale, LANE_COUNT) * load_vector(
                                task_filters, source + 2 * LANE_COUNT, LANE_COUNT
                            )
                        store_vector(padded, target, a)
                        store_vector(padded, target + row_stride, b)
                        store_vector(padded, target + 2 * row_stride, c)
        copy_images(maps, task, first, count, padded, True)
