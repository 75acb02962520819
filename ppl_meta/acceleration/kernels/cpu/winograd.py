"""Dense 3×3 convolution by Winograd's F(2×2, 3×3): 16 products for a tile, in place of 36."""

from typing import Any

import numpy as np
import torch
from numba import njit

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

OUTPUT_BLOCK_SIZE = 32 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
"""The number of filters applied together, which fills two registers."""
MODE_MAX_POOL, MODE_GATHER, MODE_UNPOOLED = range(3)
"""What `forward` does with a tile: find its argmax, gather at a given one, or keep all four corners."""

jit_inline = njit(inline="always")


@jit_inline
def _load_four_vectors(values: Array, start: int, step: int) -> Any:
    return (
        load_vector(values, start, 8),
        load_vector(values, start + step, 8),
        load_vector(values, start + 2 * step, 8),
        load_vector(values, start + 3 * step, 8),
    )


@jit_inline
def _apply_input_transform(vectors: Any) -> Any:
    a, b, c, d = vectors
    return a - c, b + c, c - b, b - d


@jit_inline
def _apply_output_transform(vectors: Any) -> Any:
    a, b, c, d = vectors
    return a + b + c, b - c - d


@jit_kernel
def _transform_patch(
    padded: Array, start: int, row_stride: int, channels: int, patches: Array, tile: int
) -> None:
    step = patches.shape[1] * patches.shape[2]
    for channel in range(0, channels, 8):
        source = start + channel
        first = _apply_input_transform(_load_four_vectors(padded, source, channels))
        second = _apply_input_transform(_load_four_vectors(padded, source + row_stride, channels))
        third = _apply_input_transform(_load_four_vectors(padded, source + 2 * row_stride, channels))
        fourth = _apply_input_transform(_load_four_vectors(padded, source + 3 * row_stride, channels))
        for column in range(4):
            a, b, c, d = _apply_input_transform(
                (first[column], second[column], third[column], fourth[column])
            )
            target = column * step + tile * patches.shape[2] + channel
            store_vector(patches, target, a)
            store_vector(patches, target + 4 * step, b)
            store_vector(patches, target + 8 * step, c)
            store_vector(patches, target + 12 * step, d)


@jit_kernel
def _multiply_terms(patches: Array, filters: Array, products: Array) -> None:
    """Compute `products` [6 tiles, output] = `patches` @ `filters` for each of the 16 Winograd terms."""
    _, blocks, channels, _ = filters.shape
    outputs = blocks * OUTPUT_BLOCK_SIZE
    for term in range(16):
        for block in range(blocks):
            a = b = c = d = e = f = broadcast_scalar(0, OUTPUT_BLOCK_SIZE)
            for channel in range(channels):
                weights = load_vector(
                    filters,
                    ((term * blocks + block) * channels + channel) * OUTPUT_BLOCK_SIZE,
                    OUTPUT_BLOCK_SIZE,
                )
                a = a + weights * broadcast_scalar(patches[term, 0, channel], OUTPUT_BLOCK_SIZE)
                b = b + weights * broadcast_scalar(patches[term, 1, channel], OUTPUT_BLOCK_SIZE)
                c = c + weights * broadcast_scalar(patches[term, 2, channel], OUTPUT_BLOCK_SIZE)
                d = d + weights * broadcast_scalar(patches[term, 3, channel], OUTPUT_BLOCK_SIZE)
                e = e + weights * broadcast_scalar(patches[term, 4, channel], OUTPUT_BLOCK_SIZE)
                f = f + weights * broadcast_scalar(patches[term, 5, channel], OUTPUT_BLOCK_SIZE)
            target = term * 6 * outputs + block * OUTPUT_BLOCK_SIZE
            store_vector(products, target, a)
            store_vector(products, target + outputs, b)
            store_vector(products, target + 2 * outputs, c)
            store_vector(products, target + 3 * outputs, d)
            store_vector(products, target + 4 * outputs, e)
            store_vector(products, target + 5 * outputs, f)


@jit_kernel
def _transform_products(products: Array, tile: int, corners: Array) -> None:
    outputs = products.shape[2]
    step = 6 * outputs
    for output in range(0, outputs, 8):
        source = tile * outputs + output
        a, b = _apply_output_transform(_load_four_vectors(products, source, step))
        c, d = _apply_output_transform(_load_four_vectors(products, source + 4 * step, step))
        e, f = _apply_output_transform(_load_four_vectors(products, source + 8 * step, step))
        g, h = _apply_output_transform(_load_four_vectors(products, source + 12 * step, step))
        (top_left, bottom_left) = _apply_output_transform((a, c, e, g))
        (top_right, bottom_right) = _apply_output_transform((b, d, f, h))
        store_vector(corners, output, top_left)
        store_vector(corners, output + outputs, top_right)
        store_vector(corners, output + 2 * outputs, bottom_left)
        store_vector(corners, output + 3 * outputs, bottom_right)


@jit_kernel
def _pool_tile(
    corners: Array, bias: Array, pooled: Array, argmax: Array, row: int, finds_argmax: bool
) -> None:
    zero = np.float32(0)
    if finds_argmax:
        for output in range(len(bias)):
            a, b, c, d = corners[0, output], corners[1, output], corners[2, output], corners[3, output]
            top, bottom = b if b > a else a, d if d > c else c
            corner = np.int32(2 + (d > c)) if bottom > top else np.int32(b > a)
            maximum = (bottom if bottom > top else top) + bias[output] + zero * (a + b + c + d)  # keeps a NaN
            pooled[row, output] = zero if maximum <= zero else maximum
            argmax[row, output] = np.int32(RELU_INACTIVE_INDEX) if maximum <= zero else corner
    else:
        for output in range(len(bias)):
            a, b, c, d = corners[0, output], corners[1, output], corners[2, output], corners[3, output]
            corner_index = argmax[row, output]
            value = (
                a * np.float32(corner_index == 0)
                + b * np.float32(corner_index == 1)
                + c * np.float32(corner_index == 2)
            )
            pooled[row, output] = (
                value
                + d * np.float32(corner_index == 3)
                + bias[output] * np.float32(corner_index != RELU_INACTIVE_INDEX)
            )


@jit_inline
def _get_tile_pixel_index(tile: int, width: int) -> int:
    return 2 * tile + tile // (width // 2) * width


@jit_kernel
def _store_unpooled_tile(
    corners: Array, unpooled: Array, row: int, column_stride: int, row_stride: int
) -> None:
    for corner in range(4):
        target = row + (corner & 1) * column_stride + (corner >> 1) * row_stride
        for output in range(unpooled.shape[1]):
            unpooled[target, output] = corners[corner, output]


@jit_kernel
def forward(
    job_range: JobRange, maps: Array, filters: Array, bias: Array, result: Array, argmax: Array, mode: int
) -> None:
    """Convolve the images of `maps` in `job_range`, and write them to `result` as `mode` specifies."""
    _, height, width, tasks, channels = maps.shape
    row_stride = (width + 2) * channels
    tiles_per_image = (height // 2) * (width // 2)
    outputs = filters.shape[2] * OUTPUT_BLOCK_SIZE
    patches = np.zeros((16, 6, (channels + 7) // 8 * 8), np.float32)
    products, corners = np.empty((16, 6, outputs), np.float32), np.empty((4, outputs), np.float32)
    _, task, begin, end = job_range
    chunk_size, padded, starts = allocate_workspace(maps, end - begin)
    task_filters, task_bias = filters[task], bias[task]
    for first in range(begin, end, chunk_size):
        count = min(chunk_size, end - first)
        copy_images(maps, task, first, count, padded, False)
        for group in range(0, count * tiles_per_image, 6):
            tiles = min(6, count * tiles_per_image - group)
            for tile in range(tiles):
                _transform_patch(padded, starts[group + tile], row_stride, channels, patches, tile)
            _multiply_terms(patches, task_filters, products)
            for tile in range(tiles):
                _transform_products(products, tile, corners)
                tile_index = first * tiles_per_image + group + tile
                if mode == MODE_UNPOOLED:
                    pixel = _get_tile_pixel_index(tile_index, width)
                    _store_unpooled_tile(corners, result, pixel * tasks + task, tasks, width * tasks)
                else:
                    _pool_tile(
                        corners, task_bias, result, argmax, tile_index * tasks + task, mode == MODE_MAX_POOL
                    )


@jit_inline
def _apply_cotangent_transform(first: Any, second: Any) -> Any:
    return first, first + second, first - second, broadcast_scalar(0, 8) - second


@jit_kernel
def _transform_cotangent(
    cotangent: Array, start: int, column_stride: int, row_stride: int, terms: Array, tile: int
) -> None:
    _, tiles, outputs = terms.shape
    for output in range(0, outputs, 8):
        source = start + output
        top = _apply_cotangent_transform(
            load_vector(cotangent, source, 8), load_vector(cotangent, source + column_stride, 8)
        )
        bottom = _apply_cotangent_transform(
            load_vector(cotangent, source + row_stride, 8),
            load_vector(cotangent, source + row_stride + column_stride, 8),
        )
        for column in range(4):
            rows = _apply_cotangent_transform(top[column], bottom[column])
            for row in range(4):
                store_vector(terms, ((4 * row + column) * tiles + tile) * outputs + output, rows[row])


@jit_kernel
def _accumulate_products(patches: Array, terms: Array, tiles: int, sums: Array) -> None:
    """Add `patches` [input, tile] @ `terms` [tile, output] to `sums` for each of the 16 Winograd terms."""
    _, channels, outputs = sums.shape
    for term in range(16):
        for output in range(0, outputs, OUTPUT_BLOCK_SIZE):
            for channel in range(0, channels, 4):
                a = b = c = d = broadcast_scalar(0, OUTPUT_BLOCK_SIZE)
                for tile in range(tiles):
                    values = load_vector(
                        terms, (term * terms.shape[1] + tile) * outputs + output, OUTPUT_BLOCK_SIZE
                    )
                    a = a + values * broadcast_scalar(patches[term, tile, channel], OUTPUT_BLOCK_SIZE)
                    b = b + values * broadcast_scalar(patches[term, tile, channel + 1], OUTPUT_BLOCK_SIZE)
                    c = c + values * broadcast_scalar(patches[term, tile, channel + 2], OUTPUT_BLOCK_SIZE)
                    d = d + values * broadcast_scalar(patches[term, tile, channel + 3], OUTPUT_BLOCK_SIZE)
                target = (term * channels + channel) * outputs + output
                store_vector(sums, target, a + load_vector(sums, target, OUTPUT_BLOCK_SIZE))
                store_vector(
                    sums, target + outputs, b + load_vector(sums, target + outputs, OUTPUT_BLOCK_SIZE)
                )
                store_vector(
                    sums, target + 2 * outputs, c + load_vector(sums, target + 2 * outputs, OUTPUT_BLOCK_SIZE)
                )
                store_vector(
                    sums, target + 3 * outputs, d + load_vector(sums, target + 3 * outputs, OUTPUT_BLOCK_SIZE)
                )


@jit_kernel
def accumulate_filter_gradient(job_range: JobRange, maps: Array, cotangent: Array, sums: Array) -> None:
    """Add the filter gradient for an unpooled `cotangent` to `sums` [job, term, input, output]."""
    (_, height, width, tasks, channels), outputs = maps.shape, sums.shape[3]
    row_stride = (width + 2) * channels
    tiles_per_image = (height // 2) * (width // 2)
    column_stride = tasks * outputs
    patches = np.zeros((16, TILE_CHUNK_SIZE, sums.shape[2]), np.float32)
    terms = np.empty((16, TILE_CHUNK_SIZE, outputs), np.float32)
    job, task, begin, end = job_range
    chunk_size, padded, starts = allocate_workspace(maps, end - begin)
    for first in range(begin, end, chunk_size):
        count = min(chunk_size, end - first)
        copy_images(maps, task, first, count, padded, False)
        for group in range(0, count * tiles_per_image, TILE_CHUNK_SIZE):
            tiles = min(TILE_CHUNK_SIZE, count * tiles_per_image - group)
            for tile in range(tiles):
                start = (
                    _get_tile_pixel_index(first * tiles_per_image + group + tile, width) * column_stride
                    + task * outputs
                )
                _transform_patch(padded, starts[group + tile], row_stride, channels, patches, tile)
                _transform_cotangent(cotangent, start, column_stride, width * column_stride, terms, tile)
            _accumulate_products(patches, terms, tiles, sums[job])
