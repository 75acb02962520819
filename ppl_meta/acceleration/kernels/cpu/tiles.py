"""Tiling utilities of the CPU kernels.

Maps are [image, row, column, task, channel]. A tile is the 2×2 outputs that pool into one. A job copies its
images in cache-sized chunks to a workspace with a border of zeros.
"""

from typing import Any

import numpy as np
from numba import njit

from ppl_meta.acceleration.kernels.cpu.simd import load_vector, store_vector

Array = Any
JobRange = tuple[int, int, int, int]
"""A job's index, its task, and the start and end of its images."""

TILE_CHUNK_SIZE = 32
_MAX_WORKSPACE_SIZE = 2**16
_WORKSPACE_PADDING = 32  # a vector may run past the last pixel

jit_kernel = njit(cache=True, nogil=True, error_model="numpy")


@jit_kernel
def allocate_workspace(maps: Array, images: int) -> tuple[int, Array, Array]:
    """Return the images per chunk (at most `images`), a zeroed workspace, and each tile's offset in it."""
    _, height, width, _, channels = maps.shape
    size = (height + 2) * (width + 2) * channels
    count = max(1, min(images, _MAX_WORKSPACE_SIZE // size))
    starts = np.empty((count, height // 2, width // 2), np.int64)
    for image, row, column in np.ndindex(starts.shape):
        starts[image, row, column] = image * size + 2 * (row * (width + 2) + column) * channels
    return count, np.zeros(count * size + _WORKSPACE_PADDING, np.float32), starts.ravel()


@jit_kernel
def copy_images(maps: Array, task: int, first: int, count: int, padded: Array, into_maps: bool) -> None:
    """Copy `count` images of `task`, from index `first`, from `maps` to `padded`, or back if `into_maps`."""
    _, height, width, tasks, channels = maps.shape
    flat, vector_channels = maps.ravel(), channels // 8 * 8
    for image in range(count):
        for row in range(height):
            for column in range(width):
                padded_index = ((image * (height + 2) + row + 1) * (width + 2) + column + 1) * channels
                maps_index = ((((first + image) * height + row) * width + column) * tasks + task) * channels
                for channel in range(0, vector_channels, 8):
                    if into_maps:
                        store_vector(
                            flat, maps_index + channel, load_vector(padded, padded_index + channel, 8)
                        )
                    else:
                        store_vector(
                            padded, padded_index + channel, load_vector(flat, maps_index + channel, 8)
                        )
                for channel in range(vector_channels, channels):
                    if into_maps:
                        flat[maps_index + channel] = padded[padded_index + channel]
                    else:
                        padded[padded_index + channel] = flat[maps_index + channel]
