"""Rewrite the source of Inductor's kernels, to compile fewer variants and to avoid Triton 3.6's bugs."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from ppl_meta.utils import torch_private

# Inductor numbers its temporaries in topological order.
_STORE_PATTERN = re.compile(
    r"(?P<indent> +)tl\.store\((?P<pointer>\w+) \+ .*, tmp(?P<number>\d+)\b[^,]*, [\w &]+\)\n"
)
_BARRIER = "tl.debug_barrier()\n"
_ANY_RESULT_PATTERN = re.compile(r"= triton_helpers\.any\(.*[^)\n]$", re.MULTILINE)
_SIZE_HINTS_PATTERN = re.compile(r"size_hints=\{(.*?)\}")
_MAX_UNTUNED_ELEMENT_COUNT = 2**20


def disable_autotuning_if_small(source: str) -> str:
    """Return `source` with one launch configuration, if it has at most `_MAX_UNTUNED_ELEMENT_COUNT` elements.

    Inductor otherwise compiles and times up to six, although launch latency dominates such a kernel's time.
    """
    hints = _SIZE_HINTS_PATTERN.search(source)
    if not hints or math.prod(map(int, re.findall(r": (\d+)", hints[1]))) > _MAX_UNTUNED_ELEMENT_COUNT:
        return source
    # This hint selects the candidate that reduces up to 2048 elements without a loop.
    source = source.replace("ReductionHint.DEFAULT", "ReductionHint.OUTER_TINY")
    return source.replace("'autotune_pointwise': True", "'autotune_pointwise': False")


def reorder_stores(source: str) -> str:
    """Return `source` with each run of consecutive stores in reverse topological order of their values.

    A store after a reduction converts its value's layout. Triton's `RemoveLayoutConversions` pass reuses that
    conversion for the values of later stores, even in operations that precede it, and then fails with
    "operand does not dominate this use". Storing dependent values first leaves it nothing to reuse.

    A barrier between two stores orders the second after the preceding loads, so it moves to the run's start.
    """
    lines: list[str] = []
    for indent, group in groupby(source.splitlines(keepends=True), _get_store_indent):
        run, barrier = list(group), f"{indent}{_BARRIER}"
        stores = [match for line in run if (match := _STORE_PATTERN.fullmatch(line))]
        if stores and len({store["pointer"] for store in stores}) == len(
            stores
        ):  # otherwise they may overlap
            sorted_stores = [store[0] for store in sorted(stores, key=lambda store: -int(store["number"]))]
            run = [barrier] * (barrier in run[:-1]) + sorted_stores + [barrier] * (run[-1] == barrier)
        lines += run
    return "".join(lines)


def _get_store_indent(line: str) -> str | None:
    """Return the indent of `line` if it is a store or a barrier."""
    statement = line.lstrip(" ")
    return line.removesuffix(statement) if statement == _BARRIER or _STORE_PATTERN.fullmatch(line) else None


def cast_any_to_bool(source: str) -> str:
    """Cast the int8 result of each looped `any` to int1. `tl.where` deprecates int8, and `~1` is nonzero."""
    return _ANY_RESULT_PATTERN.sub(r"\g<0>.to(tl.int1)", source)


@contextmanager
def patch_kernels(has_reduction_bug: bool) -> Iterator[None]:
    """Rewrite the kernels generated inside the block. Add the workarounds if `has_reduction_bug`."""
    from unittest import mock

    generate_source = torch_private.TritonKernel.codegen_kernel

    def generate_patched_source(kernel: Any, *args: Any, **kwargs: Any) -> str:
        source = disable_autotuning_if_small(generate_source(kernel, *args, **kwargs))
        needs_workarounds = has_reduction_bug and kernel.features.is_reduction()
        return cast_any_to_bool(reorder_stores(source)) if needs_workarounds else source

    with mock.patch.object(torch_private.TritonKernel, "codegen_kernel", generate_patched_source):
        yield
