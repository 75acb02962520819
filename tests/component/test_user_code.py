"""Loading of user code by reference."""

import json
import shutil
import sys

import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_meta as pm
from tests.component import pyro_pair
from tests.helpers import (
    TINY_CLI_OPTIONS,
    get_cli_error,
    invoke_cli,
)

USER_FILE = """
from pathlib import Path
import torch
from ppl_meta import StandardNormalPrior

Path("imported").touch()

class Wide(StandardNormalPrior):
    def __init__(self, scale: float = 3.0):
        super().__init__(scale)

class Net(torch.nn.Sequential):
    def __init__(self, size=3):
        super().__init__(torch.nn.Flatten(), torch.nn.LazyLinear(size))
"""


@pytest.fixture
def unload_user_modules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_parts.py").write_text(USER_FILE)

    def unload_modules():
        for name in [name for name in sys.modules if name.startswith(("my_parts", "ppl_meta_user_"))]:
            del sys.modules[name]
        (tmp_path / "imported").unlink(missing_ok=True)

    yield unload_modules
    unload_modules()


@pytest.mark.parametrize("location", ["my_parts.py", "my_parts"])
def test_run_imports_code_only_if_trusted(unload_user_modules, tmp_path, location):
    parts = "--prior", f"{location}:Wide", "--set", "prior.scale=2"
    assert (
        invoke_cli(
            "train", *TINY_CLI_OPTIONS, *parts, "--inner-steps", 1, "--iterations", 2, "--out", "run"
        ).exit_code
        == 0
    )
    assert invoke_cli("train", *parts, "--resume", "--iterations", 3, "--out", "run").exit_code == 0
    assert json.loads((tmp_path / "run" / "config.json").read_text())["learner"]["prior"]["scale"] == 2
    unload_user_modules()
    assert "--trust-code" in get_cli_error("evaluate", "run")
    assert "--trust-code" in get_cli_error("train", "--resume", "--out", "run")
    assert not (tmp_path / "imported").exists()

    shutil.move("run", "moved")
    if location.endswith(".py"):  # the run has its own copy
        (tmp_path / location).unlink()
    assert invoke_cli("evaluate", "moved", "--episodes", 2, "--trust-code").exit_code == 0
    assert (tmp_path / "imported").exists()


def test_nn_module_loads_by_reference_with_settings(unload_user_modules):
    options = "--method abpml --dataset glyphs --iterations 1 --tasks 1 --set validation_episodes=2 --out run"
    invoke_cli("train", *options.split(), "--encoder", "my_parts.py:Net", "--set", "encoder.size=7")
    assert pm.load_run("run", trust_code=True).learner.head.embedding.weight.shape[1] == 7


def test_pair_loads_by_reference(unload_user_modules):
    pair = (
        "--set",
        f"program.model={pyro_pair.__file__}:model",
        "--set",
        f"program.guide={pyro_pair.__file__}:guide",
    )
    assert (
        invoke_cli(
            "train", *TINY_CLI_OPTIONS, *pair, "--inner-steps", 1, "--iterations", 1, "--out", "run"
        ).exit_code
        == 0
    )
    assert "--trust-code" in get_cli_error("evaluate", "run")
    assert invoke_cli("evaluate", "run", "--episodes", 2, "--trust-code").exit_code == 0


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--prior absent.py:Wide", "Cannot load 'absent.py:Wide'"),
        ("--prior my_parts.py:Narrow", "no attribute 'Narrow'"),
        ("--guide my_parts.py:Wide", "is not a guide"),
    ],
)
def test_invalid_reference_raises(unload_user_modules, option, message):
    assert message in get_cli_error("train", *TINY_CLI_OPTIONS, *option.split(), "--out", "run")


class ModuleModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = torch.nn.Parameter(torch.zeros(3))

    def forward(self, support):
        with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, dim=-2):
            prototypes = pyro.sample("prototypes", dist.Normal(0.0, self.log_scale.exp()).to_event(1))
            with pyro.plate("shots", support.shots, dim=-1):
                pyro.sample("embeddings", dist.Normal(prototypes, 1.0).to_event(1), obs=support.loc)


def test_load_posterior_rebuilds_module_model(tmp_path):
    model, features = ModuleModel(), torch.randn(6, 3, generator=torch.Generator().manual_seed(0))
    model.log_scale.data.fill_(-1.0)
    learner = pm.PrototypeLearner(program=pm.PyroPair(model), embedding=pm.IdentityEmbedding())
    posterior = learner.adapt(features[:4], list("aabb"))
    pm.save_posterior(posterior, tmp_path / "posterior")
    loaded = pm.load_posterior(tmp_path / "posterior", device="cpu", trust_code=True)
    torch.testing.assert_close(loaded.predict(features[4:]), posterior.predict(features[4:]))
