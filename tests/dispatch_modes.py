"""Dispatch modes that detect the operations that a CUDA graph cannot capture."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class HostTraffic(TorchDispatchMode):
    """Collects in `found` the operations that read a value on the host or copy one from it."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.device, self.found = device, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        aten = torch.ops.aten
        host_ops = aten._local_scalar_dense.default, aten.nonzero.default, aten.lift_fresh.default
        if func in host_ops and args[0].device.type == self.device:
            self.found.add(func)
        return func(*args, **(kwargs or {}))


class MixedDevices(TorchDispatchMode):
    """Collects in `found` the operations whose tensors are on more than one device."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        if len({tensor.device for tensor in tensors}) > 1:
            self.found.add(func)
        return result
