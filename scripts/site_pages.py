"""MkDocs hooks that generate the notebook pages, source listings, settings tables and API reference.

The package is parsed and never imported, so the build does not need PyTorch. Run this file to refresh the
settings tables that docs/reference.md stores for readers of the repository.
"""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
API = "api.md"
REFERENCE = DOCS / "reference.md"
_API_INTRODUCTION = """# API reference

These pages are generated from the docstrings. A class that derives from a public base lists only its
arguments, and the base lists the methods. For a summary, see [Reference](reference.md#python).
"""
_SETTINGS_BLOCK = re.compile(r"<!-- settings: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
_LINK_OUT_OF_DOCS = re.compile(r"\]\(\.\./([^)#]+)[^)]*\)")
_LINK_TO_NOTEBOOK = re.compile(r"\]\(([\w-]+)\.ipynb")


def _format_code_block(text: str, language: str) -> str:
    return f"````{language}\n{text.rstrip()}\n````"


def _render_notebook_page(path: Path) -> str:
    parts = []
    for cell in json.loads(path.read_text("utf-8"))["cells"]:
        text = "".join(cell["source"])
        parts.append(_format_code_block(text, "python") if cell["cell_type"] == "code" else text)
    download = f'To run it and see its output, <a href="{path.name}" download>download the notebook</a>.'
    return "\n\n".join([parts[0], download, *parts[1:]])


def _render_source_page(name: str) -> str:
    path = ROOT / name
    if not path.is_file():
        raise PluginError(f"The manual links to {name}, which is not a file.")
    listing = _format_code_block(path.read_text("utf-8"), path.suffix.lstrip(".") + ' linenums="1"')
    return f"---\nsearch: {{exclude: true}}\nhide: [toc]\n---\n# {name}\n\n{listing}"


def _list_documented_members(item: griffe.Object, public: set[str]) -> list[str]:
    """Return a module's public functions, or a class's interface unless a base in `public` documents it."""
    if item.is_module:
        return [name for name, member in item.members.items() if member.is_public and member.is_function]
    if not isinstance(item, griffe.Class) or any(base.path in public for base in item.mro()):
        return []
    # Public classes inherit part of their interface from bases that have no page of their own.
    members = {name: member for cls in reversed([item, *item.mro()]) for name, member in cls.members.items()}
    return [
        name
        for name, member in members.items()
        if not name.startswith("_")
        and (member.docstring or member.is_function or "property" in member.labels or _is_field(member))
    ]


def _is_field(member: griffe.Object) -> bool:
    """Return whether `member` is an attribute annotated in the class body, as in a dataclass."""
    return member.is_attribute and re.match(rf"{member.name}:", member.source) is not None


def _group_public_names(
    config: MkDocsConfig, package: griffe.Module
) -> dict[str, tuple[str, dict[str, griffe.Object]]]:
    """Map each API page's title to the module that exports its names, and to those names' objects."""

    def get_exports(module: str) -> dict[str, griffe.Object]:
        exporter = package[module.removeprefix("ppl_meta.")]
        exports = {str(name): exporter[str(name)] for name in exporter.exports}
        return {name: item.final_target if item.is_alias else item for name, item in exports.items()}

    titles, grouped = config.extra["api_pages"], defaultdict(dict)
    for name, item in get_exports("ppl_meta.api").items():
        prefix = max((prefix for prefix in titles if f"{item.path}.".startswith(f"{prefix}.")), key=len)
        grouped[titles[prefix]][name] = item
    *topics, rest = [(title, ("ppl_meta", grouped[title])) for title in dict.fromkeys(titles.values())]
    modules = [
        (title, (module, get_exports(module))) for module, title in config.extra["api_modules"].items()
    ]
    return dict([*topics, *modules, rest])


def _render_api_pages(config: MkDocsConfig, package: griffe.Module) -> dict[str, str]:
    entries = _group_public_names(config, package)
    public = {item.path for _, items in entries.values() for item in items.values()}
    pages = {API: _API_INTRODUCTION}
    for title, (module, items) in entries.items():
        links = ", ".join(f"[`{name}`][{item.path}]" for name, item in items.items())
        pages[API] += f"\n## {title}\n\n{links}\n"
        members = {item.path: json.dumps(_list_documented_members(item, public)) for item in items.values()}
        blocks = [
            f"::: {path}\n    options:\n      members: {names}\n      inherited_members: {names}"
            for path, names in members.items()
        ]
        pages[f"api/{title.lower().replace(' ', '-')}.md"] = "\n\n".join(
            [f"# {title}", f"Import these names from `{module}`.", *blocks]
        )
    return pages


def load_package() -> griffe.Module:
    return griffe.load("ppl_meta", search_paths=[ROOT], allow_inspection=False, docstring_parser="google")


def _resolve_object(package: griffe.Module, path: str) -> griffe.Object:
    item = package[path.removeprefix("ppl_meta.").replace(":", ".")]
    return item.final_target if item.is_alias else item


def _read_constant(package: griffe.Module, path: str) -> str:
    """Return the source of the constant at `path`. Griffe omits those assigned by tuple unpacking."""
    module, _, name = path.rpartition(".")
    for node in ast.parse(_resolve_object(package, module).source).body:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, value in zip(targets, values, strict=True):
                    if ast.unparse(target) == name:
                        return ast.unparse(value)
    return str(_resolve_object(package, path).value)


def _format_default(package: griffe.Module, default: griffe.Expr | str | None) -> str:
    """Return a parameter's default as Markdown, with a constant of the package replaced by its value."""
    if isinstance(default, griffe.ExprName) and default.canonical_path.startswith("ppl_meta."):
        default = _read_constant(package, default.canonical_path)
    if default in ("True", "False"):
        default = str(default).lower()  # as in TOML and `--set`
    return "Required" if default is None else f"`{str(default).strip("'")}`"


def _list_choices(package: griffe.Module, annotation: griffe.Expr | str | None) -> list[str]:
    """Return the values of a `Literal` annotation or of an alias for one, and otherwise an empty list."""
    if isinstance(annotation, griffe.ExprName) and annotation.canonical_path.startswith("ppl_meta."):
        module, _, name = annotation.canonical_path.rpartition(".")
        annotation = getattr(_resolve_object(package, module).members.get(name), "value", None)
    match = re.fullmatch(r"Literal(\[[^]]*\])", str(annotation))
    return [f"`{value}`" for value in ast.literal_eval(match[1])] if match else []


def _iter_settings(package: griffe.Module, cls: griffe.Class) -> Iterator[tuple[str, str, str]]:
    """Yield the name, default and description of each constructor parameter of `cls`."""
    descriptions = {
        parameter.name: " ".join(parameter.description.split())
        for base in reversed([cls, *cls.mro()])
        if base.docstring
        for section in base.docstring.parse(warnings=False)
        if section.kind is griffe.DocstringSectionKind.parameters
        for parameter in section.value
    }
    for parameter in list(cls.parameters)[1:]:
        if parameter.kind in (griffe.ParameterKind.var_positional, griffe.ParameterKind.var_keyword):
            continue
        description = descriptions.get(parameter.name, "").replace("|", "∣")
        if choices := _list_choices(package, parameter.annotation):
            description += f" One of {', '.join(choices)}."
        yield parameter.name, _format_default(package, parameter.default), description


def _render_settings_table(package: griffe.Module, kind: str) -> str:
    """Return a Markdown table of the settings of `kind`, which is "training" or a key of the registry."""
    registry = ast.literal_eval(str(package["registry.REGISTRY"].value))
    paths = {kind: "training.config:Training"} if kind == "training" else registry[kind]
    prefix = "" if kind in ("training", "learner") else f"{kind}."
    owners = defaultdict(list)
    for name, path in paths.items():
        cls = _resolve_object(package, path)
        for setting in _iter_settings(package, cls):
            owners[setting].append(f"`{cls.name if kind == 'learner' else name}`")
    setting_names = [name for name, _, _ in owners]
    settings = sorted(owners, key=lambda setting: setting_names.index(setting[0]))
    rows = [["Setting", "Default", "Description", "Applies to"], ["---"] * 4]
    rows += [
        [f"`{prefix}{name}`", default, description, ", ".join(owners[name, default, description])]
        for name, default, description in settings
    ]
    column_count = 4 if len(paths) > 1 else 3
    return "\n".join(f"| {' | '.join(row[:column_count])} |" for row in rows)


def fill_settings_tables(text: str, package: griffe.Module) -> str:
    """Return `text` with each block between `<!-- settings: KIND -->` and `<!-- end -->` regenerated."""
    return _SETTINGS_BLOCK.sub(
        lambda match: (
            f"<!-- settings: {match[1]} -->\n\n{_render_settings_table(package, match[1])}\n\n<!-- end -->"
        ),
        text,
    )


def _list_nav_pages(nav: object) -> list[str]:
    if isinstance(nav, str):
        return [nav]
    return [
        name for entry in (nav.values() if isinstance(nav, dict) else nav) for name in _list_nav_pages(entry)
    ]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def add_page(name: str, text: str, inclusion: InclusionLevel = InclusionLevel.INCLUDED) -> None:
        if stored := files.get_file_from_path(name):
            files.remove(stored)
        files.append(File.generated(config, name, content=text, inclusion=inclusion))

    manual = {page.src_uri: page.content_string for page in files.documentation_pages()}
    manual |= {f"{path.stem}.md": _render_notebook_page(path) for path in DOCS.glob("*.ipynb")}
    for name in {name for text in manual.values() for name in _LINK_OUT_OF_DOCS.findall(text)}:
        add_page(f"source/{name}.md", _render_source_page(name), InclusionLevel.NOT_IN_NAV)
    package = load_package()
    manual[REFERENCE.name] = fill_settings_tables(manual[REFERENCE.name], package)
    api = _render_api_pages(config, package)
    for name, text in (manual | api).items():
        add_page(name, _LINK_OUT_OF_DOCS.sub(r"](source/\1.md)", _LINK_TO_NOTEBOOK.sub(r"](\1.md", text)))

    if unlisted := sorted(manual.keys() - {API, *_list_nav_pages(config.nav)}):
        config.nav.append({"More": unlisted})
    config.nav.append({"API reference": [{"All names": API}, *(name for name in api if name != API)]})
    return files


if __name__ == "__main__":
    REFERENCE.write_text(fill_settings_tables(REFERENCE.read_text("utf-8"), load_package()), "utf-8")
