"""Validation of settings against the type annotations of a constructor."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from ppl_meta.errors import InputError, create_unknown_name_error

PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, lt=1)]
EpisodeCount = Annotated[int, Field(ge=2, le=1_000_000)]
LayerWidth = Annotated[int, Field(ge=1, le=4096)]
SideInformationSize = Annotated[int, Field(ge=0, le=65_536)]
SampleCount = Annotated[int, Field(ge=1, le=10_000)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


@cache
def get_signature_parameters(constructor: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters of `constructor` by name, excluding `self`, `*args` and `**kwargs`."""
    return {
        name: parameter
        for name, parameter in inspect.signature(constructor, eval_str=True).parameters.items()
        if name != "self" and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


@cache
def _get_type_adapter(annotation: Any) -> TypeAdapter[Any]:
    # Pydantic rejects `config` for a bare dataclass, so the annotation is wrapped in a tuple.
    config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    return TypeAdapter(tuple[annotation], config=config)


def validate_setting(name: str, annotation: Any, value: Any) -> Any:
    """Return `value` converted to the type `annotation`.

    Raises:
        InputError: If `value` is invalid. The message gives `name` and the violated constraint.
    """
    try:
        return _get_type_adapter(annotation).validate_python((value,))[0]
    except ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input", "it")
        value_repr = repr(value).partition("\n")[0]
        raise InputError(f"Bad value {value_repr} for {name}: {reason}.") from None


def validate_arguments(
    constructor: Callable[..., Any], values: Mapping[str, Any], owner: str = ""
) -> dict[str, Any]:
    """Validate `values` against the signature of `constructor`.

    Args:
        constructor: A callable whose annotated parameters declare the settings.
        values: The arguments by name.
        owner: The name of the component, for error messages.

    Returns:
        A value for every parameter: the converted argument, or else the default.

    Raises:
        InputError: If an argument is unknown, invalid, or required and missing.
    """
    parameters = get_signature_parameters(constructor)
    suffix = f" of {owner}" if owner else ""
    for name in values:
        if name not in parameters:
            raise create_unknown_name_error(f"setting{suffix}", name, parameters)
    arguments = {}
    for name, parameter in parameters.items():
        value = values.get(name, parameter.default)
        if value is parameter.empty:
            raise InputError(f"The setting {name!r}{suffix} is required.")
        if name in values and parameter.annotation is not parameter.empty:
            value = validate_setting(name + suffix, parameter.annotation, value)
        arguments[name] = value
    return arguments
