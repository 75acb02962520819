"""Functional calls of modules, with parameters and buffers passed as a dictionary of tensors."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ppl_meta.utils.torch_private import reparametrize_module

Weights = dict[str, Tensor]

# Matched by name, as transformers replaces the functions of `nn.init` with wrappers.
_RANDOM_INITIALIZERS = "normal_", "uniform_", "kaiming_uniform_"


def get_weights(module: nn.Module) -> Weights:
    """Return the parameters and buffers of `module` by name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def detach_weights(module: nn.Module) -> Weights:
    """Return `get_weights(module)` as new autograd leaves that share storage with `module`."""
    return {
        name: value.detach().requires_grad_(value.requires_grad)
        for name, value in get_weights(module).items()
    }


def compute_checksum(weights: Mapping[str, Tensor]) -> str:
    """Return a 16-digit hexadecimal digest of the names and values in `weights`."""
    digest = hashlib.sha256()
    for name, value in sorted(weights.items()):
        digest.update(name.encode())
        digest.update(value.detach().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]


def select_by_prefix(prefix: str, weights: Mapping[str, Tensor]) -> Weights:
    """Return the entries of `weights` for the submodule `prefix`, with that prefix removed from the names."""
    dotted_prefix = prefix + "."
    return {
        name.removeprefix(dotted_prefix): value
        for name, value in weights.items()
        if name.startswith(dotted_prefix)
    }


@contextmanager
def swap_parameters(module: nn.Module, weights: Weights, training: bool) -> Iterator[None]:
    """Temporarily give `module` the tensors `weights` and the mode `training`.

    Anything that reads the module's parameters lazily must be evaluated inside the block.
    """
    changed_modules = [child for child in module.modules() if child.training != training]
    for child in changed_modules:
        child.training = training
    try:
        with reparametrize_module(module, weights):
            yield
    finally:
        for child in changed_modules:
            child.training = not training


def call_with_parameters[Result](
    module: nn.Module, weights: Weights, training: bool, function: Callable[[], Result]
) -> Result:
    """Return `function()`, evaluated inside `swap_parameters(module, weights, training)`."""
    with swap_parameters(module, weights, training):
        return function()


class ZeroInitialization(TorchFunctionMode):
    """A context that fills parameters with zeros instead of random numbers, before weights are loaded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if getattr(func, "__name__", None) in _RANDOM_INITIALIZERS and isinstance(target, nn.Parameter):
            target.detach().zero_()
            return target
        return func(*args, **kwargs)
