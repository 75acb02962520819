"""Expand the values to vary into a grid of variants."""

import itertools
import math
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, NamedTuple

from torch import nn

from ppl_meta.errors import InputError
from ppl_meta.studies.code import InMemoryUserCode
from ppl_meta.studies.jobs import Settings
from ppl_meta.training.specs import merge_settings, serialize_setting
from ppl_meta.utils.command_line import expand_dotted_key

MAX_VARIANT_COUNT = 1000

SettingValues = Iterable[Any] | Mapping[str, Any]


class Variant(NamedTuple):
    """One combination of the varied settings.

    Attributes:
        label: The text "key=value, ..." that identifies it.
        display_values: The value of each varied key, as JSON data.
        overrides: The varied and the shared settings, nested.
    """

    label: str
    display_values: dict[str, Any]
    overrides: Settings


def serialize_settings(value: Any, code: InMemoryUserCode) -> Any:
    """Convert `value` to JSON data, with dotted keys nested and user classes registered in `code`."""
    if isinstance(value, Mapping):
        nested = (expand_dotted_key(key, serialize_settings(item, code)) for key, item in value.items())
        return reduce(merge_settings, nested, Settings())
    return code.create_reference(value) if isinstance(value, type) else serialize_setting(value, code)


def _to_display_value(value: Any, code: InMemoryUserCode) -> Any:
    """Convert `value` to JSON data for display. A module becomes the string "Class(key=value, ...)"."""
    if isinstance(value, Mapping):
        return {key: _to_display_value(item, code) for key, item in value.items()}
    if isinstance(value, nn.Module):
        settings = getattr(value, "settings", {})
        arguments = ", ".join(f"{key}={_to_display_value(item, code)}" for key, item in settings.items())
        return type(value).__name__ + f"({arguments})" * bool(arguments)
    return value.__name__ if hasattr(value, "__name__") else serialize_setting(value, code)


def _list_axis_values(key: str, values: SettingValues, code: InMemoryUserCode) -> list[tuple[str, Any, Any]]:
    """Return `(key, display_value, value)` for each of `values`."""
    if key == "seed":
        raise InputError(
            "The seed cannot be varied. Use --seeds, so that the intervals include its variance."
        )
    if isinstance(values, str | nn.Module) or not isinstance(values, Iterable):
        raise InputError(f"The values of {key} must be a list; got {values!r}.")
    if isinstance(values, Mapping):
        return [(key, str(name), value) for name, value in values.items()]
    python_values = (value.item() if hasattr(value, "item") else value for value in values)  # NumPy scalars
    return [
        (key, _to_display_value(value, code), value)
        for value in itertools.islice(python_values, MAX_VARIANT_COUNT + 1)
    ]


def expand_variant_grid(
    vary: Mapping[str, SettingValues], shared_settings: Settings, code: InMemoryUserCode
) -> list[Variant]:
    """Return a variant for each element of the Cartesian product of `vary`, merged into `shared_settings`."""
    axes = [_list_axis_values(key, values, code) for key, values in vary.items()]
    if not axes or not all(axes):
        raise InputError(
            "Each varied setting requires at least one value, as in --vary prior=gaussian,student-t."
        )
    if math.prod(map(len, axes)) > MAX_VARIANT_COUNT:
        raise InputError(f"A sweep supports at most {MAX_VARIANT_COUNT} combinations. Vary fewer settings.")
    for axis in axes:
        if len({str(display_value) for _, display_value, _ in axis}) < len(axis):
            raise InputError(f"Two values of {axis[0][0]} have the same name. Remove one of them.")
    return [
        Variant(
            ", ".join(f"{key}={display_value}" for key, display_value, _ in combination),
            {key: display_value for key, display_value, _ in combination},
            merge_settings(
                shared_settings, serialize_settings({key: value for key, _, value in combination}, code)
            ),
        )
        for combination in itertools.product(*axes)
    ]
