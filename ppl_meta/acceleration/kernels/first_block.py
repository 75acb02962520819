"""Triton kernels for a block on 1 to 3 channels. The unpooled maps are never written to memory.

A pooled pixel depends on a 4×4 window, which is four contiguous runs of the packed images. Each corner of the
pooled tile is then one matrix product of those windows with the filters, shifted to that corner.
"""

import triton
import triton.language as tl


@triton.jit
def _compute_pixel_indices(
    round_index: tl.tensor, rounds: tl.tensor, BLOCK: tl.constexpr, HUGE: tl.constexpr
) -> tl.tensor:
    block_index = tl.program_id(0) * rounds + round_index
    if HUGE:  # 32-bit offsets are faster where they suffice
        block_index = block_index.to(tl.int64)
    return block_index * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _load_windows(
    images: tl.tensor,
    pixels: tl.tensor,
    total: tl.tensor,
    TASKS: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Load the 4×4 window of each of the pooled `pixels`, as [pixel, row × column × lane]."""
    image, row, column = pixels // (H * W), pixels // W % H, pixels % W
    start = (((image * TASKS + tl.program_id(1)) * (2 * H + 2) + 2 * row) * (2 * W + 2) + 2 * column) * LANES
    k = tl.arange(0, 16 * LANES)
    window_offsets = k // (4 * LANES) * (2 * W + 2) * LANES + k % (4 * LANES)
    window_offsets = tl.max_contiguous(tl.multiple_of(window_offsets, 2 * LANES), 2 * LANES)
    offsets = tl.multiple_of(start, 2 * LANES)[:, None] + window_offsets[None, :]
    return tl.load(images + offsets, (pixels < total)[:, None], 0.0)


@triton.jit
def _maximum_propagate_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["total", "rounds"])
def forward(
    images: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    pooled: tl.tensor,
    argmax: tl.tensor,
    total: tl.tensor,
    rounds: tl.tensor,
    GIVEN: tl.constexpr,
    TASKS: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    LANES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """Write the block's output to `pooled`. `argmax` is read if `GIVEN`, and written otherwise.

    `taps` is [task, 5, 5, lane, output]: the filters with a border of zeros.
    """
    task, k = tl.program_id(1), tl.arange(0, 16 * LANES)
    outputs = tl.program_id(2) * SPAN + tl.arange(0, SPAN)
    output_mask = (outputs < OUTPUTS)[None, :]
    rows = (task * 5 + k // (4 * LANES)) * 5 * LANES + k % (4 * LANES)
    filter_pointers = taps + rows[:, None] * OUTPUTS + outputs[None, :]
    filters_a = tl.load(filter_pointers + 6 * LANES * OUTPUTS, output_mask, 0.0)
    filters_b = tl.load(filter_pointers + 5 * LANES * OUTPUTS, output_mask, 0.0)
    filters_c = tl.load(filter_pointers + LANES * OUTPUTS, output_mask, 0.0)
    filters_d = tl.load(filter_pointers, output_mask, 0.0)
    task_bias = tl.load(bias + task * OUTPUTS + outputs[None, :], output_mask, 0.0)
    for round_index in range(rounds):
        pixels = _compute_pixel_indices(round_index, rounds, BLOCK, HUGE)
        windows = _load_windows(images, pixels, total, TASKS, H, W, LANES)
        mask = (pixels < total)[:, None] & output_mask
        offsets = (pixels[:, None] * TASKS + task) * OUTPUTS + outputs[None, :]
        a = tl.dot(windows, filters_a, input_precision=PRECISION)
        b = tl.dot(windows, filters_b, input_precision=PRECISION)
        c = tl.dot(windows, filters_c, input_precision=PRECISION)
        d = tl.dot(windows, filters_d, input_precision=PRECISION)
        if GIVEN:
            corner = tl.load(argmax + offsets, mask, 4)
            selected = tl.where(corner < 2, tl.where(corner == 0, a, b), tl.where(corner == 2, c, d))
            result = tl.where(corner == 4, 0.0, selected + task_bias)
        else:
            top, bottom = _maximum_propagate_nan(a, b), _maximum_propagate_nan(c, d)
            result = _maximum_propagate_nan(top, bottom) + task_bias
            corner = tl.where(bottom > top, tl.where(d > c, 3, 2), tl.where(b > a, 1, 0))
            tl.store(argmax + offsets, tl.where(result <= 0, 4, corner).to(tl.uint8), mask)
            result = tl.where(result <= 0, 0.0, result)
        tl.store(pooled + offsets, result.to(pooled.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["total", "rounds"])
def filter_gradient_kernel(
    images: tl.tensor,
    cotangent: tl.tensor,
    argmax: tl.tensor,
    sums: tl.tensor,
    total: tl.tensor,
    rounds: tl.tensor,
    TASKS: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    LANES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """Write the partial filter gradients to `sums` [program, task, corner, 4, 4, lane, output].

    It uses no atomics, so the result is deterministic.
    """
    task, k = tl.program_id(1), tl.arange(0, 16 * LANES)
    outputs = tl.program_id(2) * SPAN + tl.arange(0, SPAN)
    output_mask = (outputs < OUTPUTS)[None, :]
    a = tl.zeros((16 * LANES, SPAN), tl.float32)
    b, c, d = a, a, a
    for round_index in range(rounds):
        pixels = _compute_pixel_indices(round_index, rounds, BLOCK, HUGE)
        windows = tl.trans(_load_windows(images, pixels, total, TASKS, H, W, LANES))
        mask = (pixels < total)[:, None] & output_mask
        offsets = (pixels[:, None] * TASKS + task) * OUTPUTS + outputs[None, :]
        gradient, corner = tl.load(cotangent + offsets, mask, 0.0), tl.load(argmax + offsets, mask, 4)
        zeros = tl.zeros_like(gradient)
        a = tl.dot(windows, tl.where(corner == 0, gradient, zeros), a, input_precision=PRECISION)
        b = tl.dot(windows, tl.where(corner == 1, gradient, zeros), b, input_precision=PRECISION)
        c = tl.dot(windows, tl.where(corner == 2, gradient, zeros), c, input_precision=PRECISION)
        d = tl.dot(windows, tl.where(corner == 3, gradient, zeros), d, input_precision=PRECISION)
    size: tl.constexpr = 16 * LANES * OUTPUTS
    sum_pointers = sums + (tl.program_id(0) * TASKS + task).to(tl.int64) * 4 * size
    sum_pointers += k[:, None] * OUTPUTS + outputs[None, :]
    tl.store(sum_pointers, a, output_mask)
    tl.store(sum_pointers + size, b, output_mask)
    tl.store(sum_pointers + 2 * size, c, output_mask)
    tl.store(sum_pointers + 3 * size, d, output_mask)
