"""References to user code, for rebuilding a study's parts and detecting edits to them."""

import hashlib
import inspect
from dataclasses import dataclass, field
from typing import Any

from ppl_meta.component.user_code import UserCode


@dataclass
class InMemoryUserCode(UserCode):
    """Resolves references from a registry, so it supports classes that have no file, as in a notebook."""

    trusted: bool = True
    registered_objects: dict[str, Any] = field(default_factory=dict)

    def create_reference(self, target: Any) -> str:
        matches = (name for name, value in self.registered_objects.items() if value is target)
        reference = next(matches, f"given {len(self.registered_objects)}:{target.__qualname__}")
        self.registered_objects[reference] = target
        return reference

    def resolve_reference(self, reference: str) -> Any:
        return self.registered_objects.get(reference) or super().resolve_reference(reference)


class HashedUserCode(UserCode):
    """Appends a hash of the definition to each reference, so that an edit changes a job's cache key."""

    def create_reference(self, target: Any) -> str:
        digest = hashlib.sha256(_get_definition_text(target).encode()).hexdigest()
        return f"{super().create_reference(target)}:{digest}"


def _get_definition_text(target: Any) -> str:
    """Return the source of the module of `target`, or its bytecode if there is no source file."""
    try:
        return inspect.getsource(inspect.getmodule(target) or target)
    except (OSError, TypeError):
        classes = [base for base in getattr(target, "__mro__", ()) if base.__module__ == target.__module__]
        members = [member for base in classes for member in vars(base).values()] or [target]
        return repr([_get_bytecode_fingerprint(inspect.unwrap(member)) for member in members])


def _get_bytecode_fingerprint(value: Any) -> Any:
    """Return the bytecode, names and constants if `value` is a function, or `value` if it is a scalar."""
    code = getattr(value, "__code__", value)
    if inspect.iscode(code):
        return code.co_code, code.co_names, list(map(_get_bytecode_fingerprint, code.co_consts))
    return value if isinstance(value, int | float | str) else None
