"""Detect whether a subclass has invalidated the methods that it inherits."""


def is_builtin_class(cls: type) -> bool:
    """Return whether this package defines `cls`. A user's subclass of a built-in class is not built in."""
    return cls.__module__.startswith("ppl_meta.")


def is_method_stale(cls: type, derived_method: str, model_method: str) -> bool:
    """Return whether `cls` overrides `model_method` later than the `derived_method` that depends on it."""
    owner = next(base for base in cls.__mro__ if vars(base).keys() & {derived_method, model_method})
    return derived_method not in vars(owner)
