"""Train the modules that a program registers with `pyro.module`.

The learner owns a copy of each, so it stores, moves and trains the weights like any others. While the program
runs, the user's module reads the copy's tensors; afterwards its own are restored.
"""

import copy
import inspect
import warnings
from contextlib import ExitStack
from typing import Any

import pyro
from pyro.params.param_store import _MODULE_NAMESPACE_DIVIDER
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from ppl_meta.errors import IncompatibleError
from ppl_meta.inference.params import convert_to_weight_name, init_local_param_stores, perturb_parameter
from ppl_meta.utils.parameters import get_weights, swap_parameters
from ppl_meta.utils.torch_private import reparametrize_module


def _find_registered_module() -> tuple[str, nn.Module] | None:
    """Return the arguments of the running `pyro.module` call. Its messages carry only the parameters."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not pyro.module.__code__:
        frame = frame.f_back
    return None if frame is None else (frame.f_locals["name"], frame.f_locals["nn_module"])


class ModuleCopies(nn.ModuleDict):
    """The learner's copies, by registered name."""

    def __init__(self) -> None:
        super().__init__()
        self.keys_by_name: dict[str, str] = {}
        """Several names have one key if they register the same module."""


class ModuleMessenger(Messenger):
    """Substitutes the weights of `copies` in `pyro.module`.

    Enter it inside `LocalParamMessenger`, with the owner's weights in place.

    Args:
        owner: The module whose own submodules need no copy.
        copies: The owner's copies.
        like: While the learner is built, a tensor with the dtype and device for new copies. Otherwise None.
    """

    def __init__(self, owner: nn.Module, copies: ModuleCopies, like: Tensor | None = None) -> None:
        super().__init__()
        self.owner, self.copies, self.template_tensor = owner, copies, like
        self._exit_stack = ExitStack()
        self._keys_by_module: dict[nn.Module, str] = {}

    def __exit__(self, *exception: Any) -> None:
        self._exit_stack.close()
        self._keys_by_module.clear()
        super().__exit__(*exception)

    def _pyro_param(self, msg: dict[str, Any]) -> None:
        if _MODULE_NAMESPACE_DIVIDER not in msg["name"] or not (registered := _find_registered_module()):
            return
        # With the module's own tensor as the value, `update_module_params` has nothing to overwrite.
        msg["value"], msg["done"], msg["stop"] = msg["args"][1], True, True
        name, module = registered
        if module in self._keys_by_module:
            self.copies.keys_by_name.setdefault(name, self._keys_by_module[module])
            return
        if not self._keys_by_module:  # Pyro warns of detached weights, which a prediction has
            self._exit_stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".* was not registered in the param store")
        if not any(module in parent.modules() for parent in (self.owner, *self._keys_by_module)):
            self._swap_weights(name, module)

    def _swap_weights(self, name: str, module: nn.Module) -> None:
        """Give `module` the weights of the copy registered as `name`, until this messenger exits."""
        init_local_param_stores(module)
        if name not in self.copies.keys_by_name:
            self._add_copy(name, module)
        key = self._keys_by_module[module] = self.copies.keys_by_name[name]
        weights = get_weights(self.copies[key])
        if self.template_tensor is not None:  # an initial zero or identity could hide what a weight does
            weights |= {
                path: perturb_parameter(path, value) for path, value in self.copies[key].named_parameters()
            }
        # In training, each submodule keeps the mode that the user gave it.
        self._exit_stack.enter_context(
            reparametrize_module(module, weights)
            if self.owner.training
            else swap_parameters(module, weights, training=False)
        )

    def _add_copy(self, name: str, module: nn.Module) -> None:
        if self.template_tensor is None:
            raise IncompatibleError(
                f"pyro.module({name!r}) did not run when the learner was built, so it would never be "
                "trained. A program must register the same modules for every support set."
            )
        # The suffix keeps a name such as "train" apart from ModuleDict's attributes.
        key = self.copies.keys_by_name[name] = f"{convert_to_weight_name(name)}/module"
        self.copies[key] = copy.deepcopy(module).to(self.template_tensor)
