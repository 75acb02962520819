"""The private PyTorch APIs that the package uses.

Each key of `_IMPORT_PATHS` is an attribute of this module, as in `torch_private.tree_flatten`. It is resolved
on access, so a rename in PyTorch raises `PrivateApiError` at the point of use, where the caller can fall
back, and cannot break `import ppl_meta`.
"""

import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

_IMPORT_PATHS = {
    "CompiledArtifact": "torch._inductor:CompiledArtifact",
    "DisableTorchFunction": "torch._C:DisableTorchFunction",
    "FakeTensor": "torch._subclasses:FakeTensor",
    "OpOverload": "torch._ops:OpOverload",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "TritonKernel": "torch._inductor.codegen.triton:TritonKernel",
    "disable_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "end_allocate_to_pool": "torch._C:_cuda_endAllocateToPool",
    "get_inductor_cache_directory": "torch._inductor.runtime.cache_dir_utils:cache_dir",
    "reparametrize": "torch.nn.utils.stateless:_reparametrize_module",
    "standalone_compile": "torch._inductor:standalone_compile",
    "standard_gamma": "torch:_standard_gamma",
    "tree_flatten": "torch.utils._pytree:tree_flatten",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
}


class PrivateApiError(ImportError):
    """The installed PyTorch lacks a private API."""


def __getattr__(name: str) -> Any:
    """Import and return the private API `name`."""
    if name not in _IMPORT_PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return pkgutil.resolve_name(_IMPORT_PATHS[name])
    except (ImportError, AttributeError) as error:
        path = _IMPORT_PATHS[name].replace(":", ".")
        raise PrivateApiError(f"PyTorch {torch.__version__} does not provide {path}") from error


def reparametrize_module(module: nn.Module, weights: dict[str, Tensor]) -> AbstractContextManager[None]:
    """Return a context in which `module` has these `weights`, as inside `torch.func.functional_call`."""
    return __getattr__("reparametrize")(module, weights, tie_weights=True)


def create_dispatch_mode(handler: Callable[[Any, Any, dict[str, Any]], Any]) -> AbstractContextManager[Any]:
    """Return a context in which each ATen call is replaced by `handler(operator, args, kwargs)`."""
    base_class: Any = __getattr__("TorchDispatchMode")

    class DispatchMode(base_class):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handler(func, args, kwargs or {})

    return DispatchMode()


def create_constant_folding_mode() -> AbstractContextManager[Any]:
    """Return a context in which `torch.export` traces only the calls that depend on its inputs.

    Any other call runs eagerly on real tensors, so its result is a constant of the exported graph.
    """
    traced_types = __getattr__("FakeTensor"), torch.SymInt, torch.SymFloat, torch.SymBool
    flatten, disable_dispatch_modes, disable_function_modes = map(
        __getattr__, ("tree_flatten", "disable_dispatch_modes", "DisableTorchFunction")
    )

    def is_traced(value: Any) -> bool:
        if isinstance(value, slice):
            return any(map(is_traced, (value.start, value.stop, value.step)))
        return isinstance(value, traced_types)

    class ConstantFoldingMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if any(map(is_traced, flatten((args, kwargs))[0])):
                return func(*args, **kwargs or {})
            with disable_dispatch_modes(), disable_function_modes():
                return func(*args, **kwargs or {})

    return ConstantFoldingMode()
