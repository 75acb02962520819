"""A `Program` that wraps a plain Pyro model and an optional guide."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ppl_meta.component.settings import SideInformationSize
from ppl_meta.guides.automatic import AutomaticGuide, get_autoguide_settings
from ppl_meta.models.likelihoods import Likelihood
from ppl_meta.models.program import Program, get_guide_input
from ppl_meta.structures.gaussians import Support


class PyroPair(Program):
    """A user-defined Pyro model of a `Support`, which is used both for inference and to classify queries.

    Args:
        model: A function of the support set. Sites that all tasks share lie outside its task plate.
        guide: A function of the support set that samples some or all of the model's latents, or Pyro's
            `AutoNormal`, `AutoDelta`, `AutoMultivariateNormal` or `AutoLowRankMultivariateNormal`.
        likelihood: A closed form that classifies queries from the guide's site "prototypes". It is used only
            if it agrees with the model, or if the model cannot score a query.
        automatic: The settings of the guide that infers every continuous latent that `guide` omits.
        side_size: The length of each class's vector in `support.side`, if the model uses side information.
    """

    def __init__(
        self,
        model: Callable[[Support], Any],
        guide: Callable[[Support], Any] | None = None,
        likelihood: Likelihood | None = None,
        automatic: AutomaticGuide | None = None,
        side_size: SideInformationSize = 0,
    ) -> None:
        super().__init__()
        autoguide = automatic or AutomaticGuide()
        overrides = guide.settings if isinstance(guide, AutomaticGuide) else get_autoguide_settings(guide)
        if overrides is not None:
            guide, autoguide = None, autoguide.copy_with_settings(**overrides)
        model, guide = _wrap_as_named_function(model), guide and _wrap_as_named_function(guide)
        self.settings |= {"model": model, "guide": guide, "automatic": autoguide}
        self._model, self._guide = model, guide
        self.likelihood, self.automatic, self.side_size = likelihood, autoguide, side_size

    @property
    def has_own_guide(self) -> bool:
        return self._guide is not None

    def model(self, support: Support) -> None:
        with _get_device_context(support):
            self._model(support)

    def guide(self, support: Support) -> None:
        if self._guide is not None:
            with _get_device_context(support):
                self._guide(get_guide_input(support))


def _wrap_as_named_function(target: Any) -> Any:
    """Return `target` as a function with an importable name, under which a run can store it.

    A Pyro handler returns an object without a name, so the loaded modules are searched for one.
    """
    if inspect.isfunction(target) or isinstance(target, torch.nn.Module):
        return target

    def wrapper(support: Support) -> Any:
        return target(support)

    for module_name, module in list(sys.modules.items()):
        attributes = list(getattr(module, "__dict__", {}).items())
        if name := next((name for name, value in attributes if value is target), None):
            wrapper.__module__, wrapper.__qualname__ = module_name, name
            break
    return wrapper


def _get_device_context(support: Support) -> AbstractContextManager[Any]:
    """Return a context in which new tensors, as in `dist.Normal(0.0, 1.0)`, use the device of `support`."""
    return nullcontext() if support.loc.is_cpu else torch.device(support.loc.device)
