"""Inductor's reduction kernels compile for an H100 under every supported Triton, with no GPU."""

import re

import pytest
import torch
from timing import triton_build

from ppl_meta.acceleration import inductor
from ppl_meta.acceleration.codegen_patches import reorder_stores

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def enable_patches(monkeypatch):
    monkeypatch.setattr(inductor, "_has_reduction_bug", lambda: True)


def build_single_kernel(function, *layouts):
    inputs = [(shape, torch.empty(shape).stride(), dtype, "cuda:0") for shape, dtype in layouts]
    [(name, source)] = triton_build.generate_kernels(torch.fx.symbolic_trace(function), inputs).items()
    return triton_build.build_kernel(name, source)


@pytest.mark.slow
def test_reduction_with_chained_outputs_compiles():
    """The second derivative of batch norm folded into filters has this form."""

    def compute_chain(matrix, a, b, c, d):
        scaled_sum, square_sum = matrix.sum(1) * a, (matrix * matrix).sum(1)
        halved = scaled_sum * -0.5
        first, second = b * c + halved * d, a - (square_sum + a)
        return [square_sum, scaled_sum, halved, first, second, (b + second * c) + first * d]

    build = build_single_kernel(compute_chain, ([640, 27], "float32"), *[([640], "float32")] * 4)
    assert build.error is None
    stored = [int(number) for number in re.findall(r"tl\.store\(.*, tmp(\d+),", build.source)]
    assert len(stored) == 6 and stored[-4:] == sorted(stored[-4:], reverse=True)


def test_result_of_any_is_a_boolean_condition():
    def select_rows(mask, values):
        return [values.where(mask.any(1), 0.0)]

    build = build_single_kernel(select_rows, ([640, 27], "bool"), ([640], "float32"))
    assert build.error is None
    assert re.search(r"triton_helpers\.any\(.*\.to\(tl\.int1\)", build.source)


@pytest.mark.parametrize(("row_count", "is_tuned"), [(2**10, False), (2**16, True)])
def test_only_large_kernels_are_autotuned(row_count, is_tuned):
    module = torch.fx.symbolic_trace(lambda values: [values.sin()])
    layout = [row_count, 32], [32, 1], "float32", "cuda:0"
    [(name, source)] = triton_build.generate_kernels(module, [layout]).items()
    assert (len(triton_build.load_autotuner(name, source).configs) > 1) == is_tuned


@pytest.mark.parametrize(
    "source",
    [
        "    tl.store(out_ptr0 + (x0), tmp1, xmask)\n    tl.store(out_ptr0 + (x1), tmp2, xmask)\n",
        "        tl.store(out_ptr0 + (x0), tmp1, r0_mask)\n    tl.store(out_ptr1 + (x0), tmp2, None)\n",
        "    tl.store(out_ptr0 + (x0), tmp1, None)\n    tl.debug_barrier()\n"
        "    tmp2 = tl.load(out_ptr0 + (x1), None)\n    tl.store(out_ptr1 + (x0), tmp2, None)\n",
    ],
    ids=["same buffer", "end of a loop", "barrier before a load"],
)
def test_unsafe_reordering_is_skipped(source):
    assert reorder_stores(source) == source


def test_stores_are_reordered_across_barriers():
    first, second = (f"    tl.store(in_out_ptr{index} + (x0), tmp{index}, None)\n" for index in (1, 2))
    barrier = "    tl.debug_barrier()\n"
    assert reorder_stores(first + barrier + second) == barrier + second + first
    assert reorder_stores(barrier + first + barrier + second + barrier) == barrier + second + first + barrier
