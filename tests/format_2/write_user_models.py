"""Write user-models.tar.xz. Run it with a checkout of commit 6c659d7 on PYTHONPATH, and no other.

The archive has a directory for each model of `USER_CODE`, with `posterior.safetensors`, `expected.json` and,
if that commit can train the model, `run`.
"""

import json
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

import ppl_meta as pm
from ppl_meta.config.user_code import UserCode

USER_CODE = """
import pyro
import pyro.distributions as dist
from torch import nn

import ppl_meta as pm

NETWORK = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2).eval().requires_grad_(False))


def observe(support, network):
    prior_mean = network(support.loc.new_ones(1, 1))[0]
    with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, dim=-2):
        prototypes = pyro.sample("prototypes", dist.Normal(prior_mean, 1.0).to_event(1))
        with pyro.plate("shots", support.shots, dim=-1):
            pyro.sample("embeddings", dist.Normal(prototypes, 1.0).to_event(1), obs=support.loc)


def global_module(support):
    observe(support, pyro.module("my.net", NETWORK))


def updated_module(support):
    observe(support, pyro.module("net", nn.Linear(1, 2), update_module_params=True))


class Submodule(pm.Prior):
    def build(self, latent):
        self.network = nn.Linear(1, latent)

    def forward(self, support):
        return dist.Normal(pyro.module("net", self.network)(support.loc.new_ones(1)), 1.0).to_event(1)


class Rescaled(pm.ClassCovariance):
    def observe(self, support, prototypes):
        super().observe(support._replace(loc=support.loc / 2), prototypes)
"""
TRAINING = {"ways": 3, "queries": 2, "tasks": 1, "iterations": 2, "validation_episodes": 8}
OPTIONS = {"execution": "eager", "device": "cpu", "progress": False}


def create_learner(name):
    part = UserCode(True).resolve(f"user_models.py:{name}")
    if name == "Rescaled":
        parts = {"prior": pm.WishartPrior(), "likelihood": part()}
    elif name == "Submodule":
        parts = {"prior": part(), "guide": pm.ConjugateGuide(), "likelihood": pm.Generative()}
    else:
        parts = {"program": pm.PyroPair(part)}
    embedding, outer = pm.IdentityEmbedding(1.0, learn=False), pm.OuterObjective(support_elbo=1)
    return pm.PrototypeLearner(**parts, embedding=embedding, inner=pm.InnerLoop(0), outer=outer)


def write_case(name):
    rng, labels = np.random.default_rng(0), np.repeat(range(30), 6)
    features = (rng.normal(size=(30, 2))[labels] + rng.normal(size=(len(labels), 2))).astype("f4")
    Path(name).mkdir()
    try:
        dataset = pm.dataset_from_features(features, labels)
        learner = pm.meta_train(create_learner(name), dataset, f"{name}/run", **TRAINING, **OPTIONS).learner
    except pm.IncompatibleError as error:
        print(f"{name} has no run: {error}")
        learner = create_learner(name)
    support, queries = features[:18:3], features[1:18:3]
    posterior = learner.adapt(support, labels[:18:3])
    pm.save_posterior(posterior, f"{name}/posterior.safetensors")
    expected = {"support": support, "labels": labels[:18:3], "queries": queries}
    expected["raw_log_probs"] = posterior.raw().log_predict(queries)
    Path(name, "expected.json").write_text(json.dumps({key: one.tolist() for key, one in expected.items()}))


if __name__ == "__main__":
    archive_path = Path(__file__).resolve().with_name("user-models.tar.xz")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        Path("user_models.py").write_text(USER_CODE)
        with tarfile.open(archive_path, "w:xz") as archive:
            for name in ("global_module", "updated_module", "Submodule", "Rescaled"):
                write_case(name)
                archive.add(name)
