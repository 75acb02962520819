"""Imports point one way, and scripts use only public names."""

import ast
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PUBLIC = "ppl_meta", "ppl_meta.diagnostics", "ppl_meta.sklearn", "ppl_meta.studies", "ppl_meta.testing"
LAYERS = [
    {"utils"},
    {"component"},
    {"structures"},
    {"acceleration"},
    {"data"},
    {"models", "guides"},
    {"inference"},
    {"learners", "calibration"},
    {"evaluation"},
    {"training"},
    {"diagnostics", "sklearn", "testing"},
    {"studies"},
]


@pytest.mark.parametrize(
    ("level", "package"), [(level, name) for level, names in enumerate(LAYERS) for name in sorted(names)]
)
def test_a_package_imports_only_its_own_layer_and_lower_ones(level, package):
    imported = {
        node.module.split(".")[1]
        for path in (ROOT / "ppl_meta" / package).resolve().rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ppl_meta.")
    }
    assert imported and imported <= {"errors", "registry"}.union(*LAYERS[: level + 1])


def iterate_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ppl_meta."):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_no_modules_import_each_other_even_for_their_types():
    files = {
        ".".join(("ppl_meta", package, *path.relative_to(directory).with_suffix("").parts)): path
        for package in set().union(*LAYERS)
        for directory in [(ROOT / "ppl_meta" / package).resolve()]
        for path in directory.rglob("[!_]*.py")
    }
    graph = {name: files.keys() & set(iterate_imports(path)) for name, path in files.items()}
    assert sum(map(len, graph.values())) > len(graph)
    TopologicalSorter(graph).prepare()  # raises, naming the cycle


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(ROOT.glob("experiments/*.py")) if path.stem != "probabilities"],
    ids=lambda path: path.name,
)
def test_a_script_imports_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("ppl_meta.") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("ppl_meta"):
            assert node.module in PUBLIC
            assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("pm", "ppl_meta"):
            assert node.attr in dir(import_module("ppl_meta")) or f"ppl_meta.{node.attr}" in PUBLIC
