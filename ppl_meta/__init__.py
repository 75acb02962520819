"""Bayesian few-shot image classification as Pyro programs.

Names load on first use, so that the command line starts without importing PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppl_meta import diagnostics as diagnostics
    from ppl_meta import studies as studies
    from ppl_meta import testing as testing
    from ppl_meta.api import *  # noqa: F403
    from ppl_meta.studies.sweeps import Sweep as Sweep
    from ppl_meta.studies.sweeps import sweep as sweep

__version__ = "0.1.0"

_SUBMODULES = (
    "acceleration",
    "api",
    "calibration",
    "cli",
    "component",
    "data",
    "diagnostics",
    "evaluation",
    "guides",
    "inference",
    "learners",
    "models",
    "sklearn",
    "structures",
    "studies",
    "testing",
    "training",
    "utils",
)
_NEED_ARVIZ = "Sweep", "sweep"  # which takes seconds to import, so they are not in `api`


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"ppl_meta.{name}")
    if name in _NEED_ARVIZ:
        return getattr(import_module("ppl_meta.studies.sweeps"), name)
    if name == "__all__" or not name.startswith("_"):
        api = import_module("ppl_meta.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module 'ppl_meta' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), *_NEED_ARVIZ, "__version__"]
