"""Substitute a learner's weights in `pyro.param` statements, so that the global store is never used.

A parameter that declares an `event_dim` and has a task axis is local: it starts at its initial value in every
task, and the inner loop refines it. Any other is shared, and meta-learned.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro
from pyro.nn import PyroModule
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import transform_to

from ppl_meta.errors import IncompatibleError
from ppl_meta.utils.random import create_root_key, sample_normal


@contextmanager
def use_local_pyro_settings() -> Iterator[None]:
    """Disable Pyro's validation, which reads values on the host, and keep `PyroModule` parameters local."""
    with pyro.validation_enabled(False), pyro.settings.context(module_local_params=True):
        yield


def init_local_param_stores(root: nn.Module) -> None:
    """Give each `PyroModule` in `root` the local store that it needs inside `use_local_pyro_settings`."""
    for module in root.modules():
        if isinstance(module, PyroModule):
            vars(module._pyro_context).setdefault("param_state", {"params": {}, "constraints": {}})


def convert_to_weight_name(site: str) -> str:
    """Return the name under which the parameter of `site` is stored."""
    return site.replace(".", "/")  # a dot would name a submodule


def perturb_parameter(name: str, value: Tensor) -> Tensor:
    """Return `value` plus small noise that is a deterministic function of `name`."""
    return value + 0.05 * sample_normal(create_root_key(0, name, value.device), value.shape).to(value)


class LocalParamMessenger(Messenger):
    """Supplies the value of each `pyro.param`.

    Args:
        shared: The unconstrained values of the shared parameters. If None, every parameter takes its initial
            value, and is listed in `discovered_params`.
        offsets: Each local parameter's difference from its initial value.
        disturbed: Whether to perturb initial values, as a zero or an identity can hide a dependency.
    """

    def __init__(
        self, shared: Mapping[str, Tensor] | None, offsets: Mapping[str, Tensor], disturbed: bool = False
    ) -> None:
        super().__init__()
        self.shared_params, self.local_offsets, self.is_perturbed = shared, offsets, disturbed
        self.values: dict[str, Tensor] = {}
        self.discovered_params: dict[str, tuple[Tensor, int | None]] = {}

    def _pyro_param(self, msg: dict[str, Any]) -> None:
        if getattr(msg["fn"], "__self__", None) is not pyro.get_param_store():
            return  # a PyroModule announcing a weight of its own
        name = convert_to_weight_name(msg["name"])
        if name not in self.values or len(msg["args"]) > 1:
            to_constrained = transform_to(msg["kwargs"]["constraint"])
            self.values[name] = to_constrained(self._get_unconstrained_value(name, msg, to_constrained.inv))
        msg["value"] = self.values[name]

    def _get_unconstrained_value(self, name: str, msg: dict[str, Any], to_unconstrained: Any) -> Tensor:
        if self.shared_params is not None and name in self.shared_params:
            return self.shared_params[name]
        if len(msg["args"]) < 2:
            raise IncompatibleError(f"The first use of pyro.param({msg['name']!r}) needs an initial value.")
        initial = msg["args"][1]
        initial_value = to_unconstrained(initial() if callable(initial) else initial)
        if self.shared_params is None:
            self.discovered_params[name] = initial_value, msg["kwargs"]["event_dim"]
            return perturb_parameter(name, initial_value) if self.is_perturbed else initial_value
        if name not in self.local_offsets:
            raise IncompatibleError(
                f"pyro.param({msg['name']!r}) did not run when the learner was built, so it would never be "
                "trained. A program must declare the same parameters for every support set."
            )
        return initial_value + self.local_offsets[name]
