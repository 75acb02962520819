"""Exceptions that the command line reports as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class PplMetaError(Exception):
    """Base class of the errors that the command line prints without a traceback."""


class InputError(PplMetaError, ValueError):
    """A setting, file or tensor is invalid."""


class IncompatibleError(InputError):
    """Components that are valid individually cannot be combined into a valid model."""


class DivergenceError(PplMetaError, ArithmeticError):
    """A loss or a prediction is not finite."""


def create_unknown_name_error(kind: str, name: object, valid_names: Iterable[str]) -> InputError:
    """Return an error for an unknown `name` of this `kind`. It lists `valid_names`, and the closest one."""
    choices = sorted(valid_names)
    close_matches = get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    choices_hint = f" Choose from: {', '.join(choices)}." if choices else " There are none."
    return InputError(f"Unknown {kind} {name!r}.{hint}{choices_hint}")


def summarize_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
