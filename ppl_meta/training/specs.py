"""Convert between parts and specs: a name, or JSON data such as `{"name": "student-t", "df": 4}`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, get_args, get_origin

from torch import nn

from ppl_meta.component.base import Part
from ppl_meta.component.settings import get_signature_parameters
from ppl_meta.component.user_code import IN_MEMORY_MODULE, UserCode
from ppl_meta.errors import InputError
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.models.encoders.pretrained import is_pretrained_name
from ppl_meta.models.hyperpriors import Hyperprior
from ppl_meta.registry import REGISTRY, resolve_builtin

Spec = dict[str, Any]


def get_part_name(part: nn.Module, code: UserCode) -> str:
    """Return the registered name of the class of `part`, or else a reference to its source code."""
    kind = getattr(part, "kind", "") if isinstance(part, Part) else ""
    names = (name for name in REGISTRY.get(kind, ()) if resolve_builtin(kind, name) is type(part))
    return next(names, None) or code.create_reference(type(part))


def serialize_setting(value: Any, code: UserCode) -> Any:
    """Return `value`, a part or one of its settings, as JSON data. `code` records referenced source files."""
    if isinstance(value, nn.Module):
        return _serialize_part(value, code)
    if isinstance(value, list | tuple):
        return [serialize_setting(item, code) for item in value]
    if inspect.isfunction(value):
        return code.create_reference(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return {"name": f"{IN_MEMORY_MODULE}:{type(value).__qualname__}"}


def _serialize_part(part: nn.Module, code: UserCode) -> Spec:
    settings = vars(part).get("settings")
    if settings is None and inspect.signature(type(part).__init__).parameters.keys() != {"self"}:
        return {"name": f"{IN_MEMORY_MODULE}:{type(part).__qualname__}"}  # its arguments are unknown
    if "name" in (settings or {}):
        raise InputError(f"{type(part).__name__} has a setting called 'name', which is reserved. Rename it.")
    return {"name": get_part_name(part, code)} | {
        key: serialize_setting(item, code) for key, item in (settings or {}).items()
    }


def restore_stored_damping(learner: Part, stored: Spec) -> None:
    """Replace an "auto" `inner.damping` of `learner` with the value in the spec `stored`.

    A format 1 spec may have no damping, which means 0. That default is added to `stored` in place.
    """
    inner = learner.settings.get("inner")
    if inner is None or "damping" not in inner.settings or not stored.get("inner"):
        return
    recorded = stored["inner"].setdefault("damping", 0.0)
    if inner.damping == "auto":
        inner.damping = inner.settings["damping"] = recorded


def restore_inference_version(learner: Part, stored: Spec) -> None:
    """Give `learner` the `inference_version` of the spec `stored`, and the automatic guide's defaults for it.

    A spec of formats 1 and 2 has none, which means 1. That default is added to `stored` in place.
    """
    if isinstance(learner, PrototypeLearner) and stored.setdefault("inference_version", 1) == 1:
        learner.set_inference_version(1)
        guide_spec = (stored.get("program") or {}).get("automatic") or stored.get("guide") or {}
        if guide_spec.get("name") == "automatic":
            learner.head.program.automatic.replace_defaults(guide_spec)


def fill_missing_defaults(stored: Spec, part: nn.Module) -> Spec:
    """Return the spec `stored` with defaults for the settings that `part` has gained since."""
    settings = vars(part).get("settings") or {}
    parameters = get_signature_parameters(type(part).__init__) if isinstance(part, Part) else {}
    defaults = {
        key: serialize_setting(parameters[key].default, UserCode())
        for key in parameters.keys() & settings.keys()
    }
    return defaults | {
        key: fill_missing_defaults(value, settings[key])
        if isinstance(value, dict) and isinstance(settings.get(key), nn.Module)
        else value
        for key, value in stored.items()
    }


def merge_settings(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Spec:
    """Return `base` recursively updated with `changes`.

    Changing a part's name discards the old part's settings. The exceptions are the settings common to all
    hyperpriors, such as `rate_scale`, which belong to the method.
    """
    result = dict(base)
    for key, new in changes.items():
        old = result.get(key)
        if isinstance(old, Mapping) or isinstance(new, Mapping):
            old, new = ({"name": spec} if isinstance(spec, str) else spec for spec in (old, new))
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            is_replaced = "name" in old and new.get("name", old["name"]) != old["name"]
            if is_replaced:
                shared = get_signature_parameters(Hyperprior.__init__) if key == "hyperprior" else {}
                new = {
                    name: value for name, value in old.items() if name in shared and value is not None
                } | dict(new)
            else:
                new = merge_settings(old, new)
        result[key] = new
    return result


def _get_parameter_kind(parameter: inspect.Parameter | None) -> str | None:
    """Return the part kind that `parameter` is annotated with, "function", or None for plain data."""
    annotation = parameter.annotation if parameter else None
    for option in (annotation, *get_args(annotation)):
        if get_origin(option) is Callable:
            return "function"
        if _is_subclass(option, nn.Module):
            return getattr(option, "kind", "encoder")
    return None


def create_part(kind: str, spec: Any, code: UserCode) -> Any:
    """Create a part of `kind`, such as "prior", from `spec`. `code` resolves references to user code."""
    settings = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name = settings.pop("name", next(iter(REGISTRY[kind]), None))
    if not isinstance(name, str):
        raise InputError(f"The {kind} must be a name or a table of settings; got {name!r}.")
    if kind == "encoder" and is_pretrained_name(name):
        name, settings = "pretrained", settings | {"model": name}
    constructor = code.resolve_reference(name) if ":" in name else resolve_builtin(kind, name)
    is_part = _is_subclass(constructor, Part)
    if kind == "encoder" and callable(constructor) and not is_part:
        return _create_torch_encoder(name, constructor, settings)
    if not is_part or getattr(constructor, "kind", None) != kind:
        raise InputError(f"{name} is not a {kind}: it must be a subclass of ppl_meta.{kind.title()}.")

    parameters = get_signature_parameters(constructor.__init__)
    kinds = {
        key: _get_parameter_kind(parameters.get(key)) for key, value in settings.items() if value is not None
    }

    def construct_part(arguments: Spec) -> Any:
        return constructor(
            **{key: _deserialize_argument(kinds.get(key), value, code) for key, value in arguments.items()}
        )

    # A nested spec without a name applies to the default part, which may depend on the earlier parameters.
    unnamed_keys = [
        key
        for key in parameters
        if isinstance(settings.get(key), Mapping)
        and "name" not in settings[key]
        and len(REGISTRY.get(kinds[key] or "", ())) > 1
    ]
    for index, key in enumerate(unnamed_keys):
        named_settings = {name: value for name, value in settings.items() if name not in unnamed_keys[index:]}
        default = construct_part(named_settings).settings[key]
        settings[key] = merge_settings(serialize_setting(default, code) or {}, settings[key])
    return construct_part(settings)


def _is_subclass(value: Any, base: type) -> bool:
    return inspect.isclass(value) and issubclass(value, base)


def _deserialize_argument(kind: str | None, value: Any, code: UserCode) -> Any:
    if kind == "function" and isinstance(value, Mapping):  # a torch.nn.Module in place of a function
        settings = {key: item for key, item in value.items() if key != "name"}
        return _create_torch_encoder(value["name"], code.resolve_reference(value["name"]), settings)
    if kind == "function":
        return code.resolve_reference(str(value))
    if isinstance(value, Mapping) and str(value.get("name")).startswith(IN_MEMORY_MODULE):
        return code.resolve_reference(value["name"])
    return value if kind is None else create_part(kind, value, code)


def _create_torch_encoder(name: str, constructor: Any, settings: Spec) -> nn.Module:
    if not _is_subclass(constructor, nn.Module):
        raise InputError(f"{name} is not an encoder: it must be a subclass of torch.nn.Module.")
    try:
        inspect.signature(constructor).bind(**settings)
    except TypeError as error:
        raise InputError(f"Invalid settings for the encoder {name}: {error}.") from None
    module = constructor(**settings)
    vars(module)["settings"] = settings
    return module
