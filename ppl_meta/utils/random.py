"""Counter-based random number generation.

A key is a 32-bit integer in an int64 tensor. A sample is a pure function of its key, so it is the same on
every device and in every batch, and it can be traced like any other arithmetic.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ppl_meta.utils.threads import LEARNER_LOCK

_UINT32_MASK = 2**32 - 1


def _mix_bits(bits: Tensor) -> Tensor:
    # A xorshift-multiply bijection. Both factors are below 2³¹, so no product overflows int64.
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & _UINT32_MASK
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & _UINT32_MASK
    return bits ^ (bits >> 15)


def derive_keys(keys: Tensor, value: Tensor | int | str) -> Tensor:
    """Hash `value` into `keys`, giving keys that are independent of `keys` and of those for other values."""
    if isinstance(value, str):
        value = zlib.crc32(value.encode()) >> 1
    return _mix_bits(_mix_bits((keys + value + 1) & _UINT32_MASK) ^ keys)


def create_root_key(seed: int, purpose: str, device: torch.device) -> Tensor:
    """Return a scalar key on `device` for `seed`. Each `purpose` gives an independent stream."""
    return derive_keys(torch.full((), seed, dtype=torch.int64, device=device), purpose)


def split_keys(keys: Tensor, shape: Sequence[int]) -> Tensor:
    """Derive independent keys of shape [*keys.shape, *shape] from `keys`."""
    counter = torch.arange(math.prod(shape), device=keys.device)
    return derive_keys(keys[..., None], counter).reshape((*keys.shape, *shape))


def sample_uniform(keys: Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Return float32 samples from the open interval (0, 1), of shape [*keys.shape, *shape]."""
    return ((split_keys(keys, shape) >> 9).float() + 0.5) / 2**23


def convert_uniform_to_normal(uniforms: Tensor) -> Tensor:
    """Apply the inverse CDF of the standard normal distribution to `uniforms`."""
    return math.sqrt(2) * torch.erfinv(2 * uniforms - 1)


def sample_normal(keys: Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Return float32 standard normal samples of shape [*keys.shape, *shape]."""
    return convert_uniform_to_normal(sample_uniform(keys, shape))


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch's global generators for the CPU and `device` with `seed`, and restore them on exit.

    The block holds `LEARNER_LOCK`, so other threads cannot use a learner until it exits.
    """
    generators = [torch.default_generator]
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    with LEARNER_LOCK:
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(seed)
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
