"""The base class of the components that a run stores and rebuilds from their settings."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import nn

from ppl_meta.component.settings import get_signature_parameters, validate_arguments


class Part(nn.Module):
    """A module that validates its constructor arguments against their annotations.

    Attributes:
        settings: Every constructor argument by name, including the defaults.
    """

    settings: dict[str, Any]

    kind: ClassVar[str]
    """The key of `REGISTRY` under which components of this kind are registered."""
    partners: ClassVar[Mapping[str, str]] = {}
    """The names of the built-in components, by kind, that are the defaults for use with this one."""

    def __init__(self) -> None:
        super().__init__()
        vars(self).setdefault("settings", {})

    def resolve_subpart(self, name: str, subpart: nn.Module | None, default: nn.Module | None) -> Any:
        """Return a deep copy of `subpart`, or `default` if it is None, and store it in `settings[name]`."""
        resolved = default if subpart is None else copy.deepcopy(subpart)
        if name in self.settings:  # a subclass's constructor may omit this argument
            self.settings[name] = resolved
        return resolved

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__init__" in vars(cls):
            cls.__init__ = _wrap_constructor(cls.__init__)  # type: ignore[method-assign]


def _wrap_constructor(constructor: Callable[..., None]) -> Callable[..., None]:
    """Return a wrapper of `constructor` that validates its arguments and stores them in `settings`."""

    @functools.wraps(constructor)
    def init_with_validated_settings(self: Part, *args: Any, **kwargs: Any) -> None:
        if "settings" in vars(self):  # called through super().__init__
            return constructor(self, *args, **kwargs)
        names = list(get_signature_parameters(constructor))
        if len(args) > len(names) or kwargs.keys() & set(names[: len(args)]):
            raise TypeError(f"{type(self).__name__} takes each of these arguments once: {', '.join(names)}")
        arguments = dict(zip(names, args, strict=False)) | kwargs
        vars(self)["settings"] = validate_arguments(constructor, arguments, type(self).__name__)
        constructor(self, **self.settings)

    return init_with_validated_settings
