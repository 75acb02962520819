"""References to user-defined classes and functions, of the form `module:Name` or `file.py:Name`."""

import hashlib
import sys
from dataclasses import dataclass, field
from functools import reduce
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any

from ppl_meta.errors import InputError, summarize_error

IN_MEMORY_MODULE = "<python>"
"""The placeholder module name of an object that cannot be imported, such as a class in a notebook."""
_USER_MODULE_PREFIX = "ppl_meta_user_"


def _hash_source(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:12]


@dataclass
class UserCode:
    """Creates the references to user code that a run stores, and imports the trusted ones."""

    trusted: bool = False
    """Whether every reference may be imported."""
    run_directory: Path | None = None
    """The run directory, which holds copies of the source files under `code/`."""
    allowed_references: set[str] = field(default_factory=set)
    """References that the user passed explicitly. They are imported even if `trusted` is False."""
    sources: dict[str, bytes] = field(default_factory=dict)
    """The content of each referenced source file, by its path relative to the run directory."""

    def create_reference(self, target: Any) -> str:
        """Return the reference to the class or function `target`.

        If `target` is defined in a script or in a file that was loaded by path, that file is added to
        `sources`.
        """
        module = sys.modules.get(target.__module__)
        file = getattr(module, "__file__", None)
        source = getattr(module, "__source__", None)
        if "<" in target.__qualname__ or file is None or not (source or Path(file).is_file()):
            return f"{IN_MEMORY_MODULE}:{target.__qualname__}"
        if target.__module__ != "__main__" and not target.__module__.startswith(_USER_MODULE_PREFIX):
            return f"{target.__module__}:{target.__qualname__}"
        source = source or Path(file).read_bytes()
        stored_path = f"code/{_hash_source(source)}/{Path(file).name}"
        self.sources[stored_path] = source
        return f"{stored_path}:{target.__qualname__}"

    def resolve_reference(self, reference: str) -> Any:
        """Import and return the object that `reference` names.

        Raises:
            InputError: If `reference` is not trusted or cannot be imported.
        """
        location, _, name = reference.rpartition(":")
        if location == IN_MEMORY_MODULE:
            raise InputError(
                f"The run's {name} was made in Python and cannot be rebuilt from its name. Build the same "
                "learner again and call load_run(path, learner=learner)."
            )
        if not self.trusted and reference not in self.allowed_references:
            raise InputError(
                f"This run names code, {reference!r}, and loading it would run that code. If you trust it, "
                "pass --trust-code (in Python, trust_code=True)."
            )
        try:
            module = self._import_file(location) if location.endswith(".py") else _import_with_cwd(location)
            return reduce(getattr, name.split("."), module)
        except Exception as error:
            raise InputError(f"Cannot load {reference!r} ({summarize_error(error)}).") from error

    def _import_file(self, location: str) -> ModuleType:
        """Import the file at `location`, preferring the copy in `sources` or in the run directory."""
        path = Path(location).expanduser()
        if self.run_directory and location.startswith("code/") and (self.run_directory / location).exists():
            path = self.run_directory / location
        path = path.resolve()
        source = self.sources.get(location) or path.read_bytes()
        main_script = Path(getattr(sys.modules["__main__"], "__file__", ""))
        if main_script.is_file() and main_script.read_bytes() == source:
            return sys.modules["__main__"]  # importing the running script would execute it again
        name = _USER_MODULE_PREFIX + _hash_source(source)
        if name not in sys.modules:
            spec = util.spec_from_file_location(name, path)
            assert spec is not None
            module = sys.modules[name] = util.module_from_spec(spec)
            vars(module)["__source__"] = source  # the file may be edited before the run is saved
            try:
                exec(compile(source, path, "exec"), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


def _import_with_cwd(name: str) -> ModuleType:
    """Import the module `name` with the working directory on `sys.path`, as `python -m` does."""
    working_directory = str(Path.cwd())
    sys.path.append(working_directory)
    try:
        return import_module(name)
    finally:
        sys.path.remove(working_directory)
