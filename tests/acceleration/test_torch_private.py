"""A private API that PyTorch renames disables a fast path with a message, and nothing else."""

import ast
import re
from contextlib import closing
from pathlib import Path

import pyro.distributions as dist
import pytest
import torch
from pyro import poutine, sample

import ppl_meta
from ppl_meta.acceleration.compiler import Compiler
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.inference import sampling
from ppl_meta.utils import torch_private
from tests.acceleration.helpers import assert_matches_eager

PRIVATE_PATH_PATTERN = re.compile(r"torch(\.\w+)*\._[^_]")


@pytest.fixture
def remove_api(monkeypatch):
    """A function that makes one attribute of `torch_private` unresolvable."""
    return lambda name: monkeypatch.setitem(torch_private._IMPORT_PATHS, name, "torch._renamed:attribute")


@pytest.mark.parametrize("name", sorted(torch_private._IMPORT_PATHS.keys() - {"end_allocate_to_pool"}))
def test_installed_pytorch_provides_api(name):
    assert callable(getattr(torch_private, name))


@pytest.mark.usefixtures("isolate_caches")
@pytest.mark.parametrize(
    ("name", "fallback"),
    [
        ("tree_flatten", "runs eagerly"),
        ("TorchDispatchMode", "runs eagerly"),
        ("OpOverload", "runs eagerly"),
        ("tree_map_only", "runs eagerly"),
        ("get_inductor_cache_directory", "runs unfused"),
        ("standalone_compile", "runs unfused"),
    ],
)
def test_missing_api_falls_back_with_one_message(name, fallback, remove_api, caplog):
    remove_api(name)
    with closing(TracedExecution(compiler=Compiler())) as execution:
        assert_matches_eager(execution)
        assert_matches_eager(execution)
    (reason,) = execution.fallback_reasons
    assert fallback in reason and "torch._renamed.attribute" in reason and reason in caplog.text


def test_missing_gamma_sampler_falls_back_to_global_generator(remove_api, caplog, request):
    remove_api("standard_gamma")
    sampling._get_keyed_samplers.cache_clear()
    request.addfinalizer(sampling._get_keyed_samplers.cache_clear)
    with sampling.CounterRngMessenger(torch.arange(2)), poutine.trace():
        assert (sample("precision", dist.Gamma(torch.ones(2, 1), 1.0)) > 0).all()
    assert "Gamma samples use the global generator" in caplog.text


def iter_dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.alias):
            yield node.name
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


@pytest.mark.parametrize("package", ["acceleration", "inference", "utils"])
def test_package_names_no_private_api_directly(package):
    for path in (Path(ppl_meta.__file__).parent / package).rglob("*.py"):
        names = iter_dotted_names(ast.parse(path.read_text(encoding="utf-8")))
        assert not list(filter(PRIVATE_PATH_PATTERN.match, names)), path
