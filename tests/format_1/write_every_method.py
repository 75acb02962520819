"""Writes every-method.tar.xz. Run it with release 0.1.0 (commit f7452ff) on PYTHONPATH, and no other."""

import json
import shutil
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
from torch import nn

import ppl_meta as pm
from ppl_meta.engine.methods import from_settings, method_settings
from ppl_meta.engine.specs import merged
from ppl_meta.models.encoders import pretrained

TINY = {"ways": 3, "queries": 1, "tasks": 1, "iterations": 2, "validate_every": 2, "execution": "eager"}
TINY |= {"validation_episodes": 2, "validation_ways": 3, "validation_queries": 1}
LABELS = ["ant", "ant", "bee", "cat", "cat"]
LIVE_UNITS = 6
VARIANTS = {
    "held-prior": ("abpml", {"prior": {"name": "support", "held": True}}),
    "undamped-transductive": (
        "e3bm-abpml",
        {"prior": "gaussian", "hyperprior": {"name": "lstm", "transductive": True}},
    ),
    "stochastic-votes": ("e3bm-maml", {"hyperprior": {"name": "fc", "stochastic": True, "draws": 2}}),
    "local-guide": ("bayes-prototypes", {"guide": "semi-amortized", "inner": {"steps": 1, "rate": 0.01}}),
}


def settings_for(method, changes):
    settings = merged(method_settings(method, "glyphs", changes), changes)
    learner, _ = from_settings(settings | ({"classes": 2} if "classes" in settings else {}))
    own, tiny = learner.settings, dict(TINY)
    tiny["encoder"] = {"name": "relation", "width": 2} if method == "relationnet" else {"width": 4}
    if method in ("pretrain", "mtl", "sib", "e3bm-mtl", "e3bm-sib"):
        tiny["encoder"]["name"] = "conv4"
    if type(own.get("embedding")) is pm.GaussianEmbedding:
        tiny["embedding"] = {"latent": 4}
    if own.get("inner") and own["inner"].steps > 2:
        tiny["inner"] = {"steps": 2, "test_steps": None}
    tiny |= {name: 2 for name in ("draws", "passes", "size", "particles", "components") if name in own}
    return merged(changes, tiny), learner.needs_pretraining


def silence_wide_layers():
    """Some hidden layers have a fixed width. Units that start at zero stay there, and compress to nothing."""
    reset = nn.Linear.reset_parameters

    def sparse(layer):
        reset(layer)
        if layer.out_features in (256, 1000):
            layer.weight.data[LIVE_UNITS:] = layer.bias.data[LIVE_UNITS:] = 0
        if layer.in_features in (256, 1000):
            layer.weight.data[:, LIVE_UNITS:] = 0

    nn.Linear.reset_parameters = sparse


def small_network(name):
    """The `small_model` of conftest.py. The posterior holds its weights."""
    layers = nn.Conv2d(3, 8, 4, stride=4), nn.BatchNorm2d(8), nn.Dropout(), nn.Flatten(), nn.Linear(128, 48)
    framing = pretrained._framing(16, 18, "bicubic")
    return pretrained._Published(nn.Sequential(*layers), framing, (0.5,) * 3, (0.25,) * 3)


def images_for(learner):
    """Five support images with `LABELS`, and a query of each class."""
    test = pm.load_dataset("glyphs").test.reframed(learner.framing)
    rows = [test.rows_of(way)[shot] for way, shot in zip((0, 0, 1, 2, 2), (0, 1, 0, 0, 1), strict=True)]
    return (255 * test.images([*map(int, rows), *(int(test.rows_of(way)[2]) for way in range(3))])).byte()


def write_posterior(learner, folder, padded=False):
    images = images_for(learner)
    support, labels, mask, queries = images[:5], LABELS, None, images[5:]
    if padded:
        support, labels, queries = torch.stack([support] * 2), [labels] * 2, torch.stack([queries] * 2)
        mask = torch.tensor([[True] * 5, [True] * 4 + [False]])
    posterior = learner.adapt(support, labels, mask, seed=3)
    folder.mkdir(exist_ok=True)
    pm.save_posterior(posterior, folder / "posterior.safetensors")
    content = {"support": support, "queries": queries, "log_probs": posterior.log_predict(queries)}
    return {name: value.tolist() for name, value in content.items()}


def anonymous(member):
    kept = member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)
    return None if ".lock" in member.name else kept


def write_all(root):
    cases = {method: (method, {}) for method in ["pretrain", *pm.available()["methods"]]} | VARIANTS
    for name, (method, changes) in cases.items():
        settings, needs_init = settings_for(method, changes)
        options, run = {"device": "cpu", "progress": False}, root / name / "run"
        init = "pretrain/run" if needs_init else None
        learner = pm.train_method(method, "glyphs", run, settings, init=init, **options).learner
        expected = write_posterior(learner, root / name, padded=name == "undamped-transductive")
        with tempfile.TemporaryDirectory() as spare:
            copy = shutil.copytree(run, Path(spare) / "run")
            resumed = pm.train_method(None, None, copy, {"iterations": 3}, resume=True, **options)
        expected["next_loss"] = resumed.history[-1]["loss"]
        (root / name / "expected.json").write_text(json.dumps(expected))
    pretrained._SOURCES["small"] = small_network
    expected = write_posterior(pm.EmpiricalBayes(pm.Pretrained("small:network")), root / "empirical-bayes")
    (root / "empirical-bayes" / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name("every-method.tar.xz")
    torch.manual_seed(0)
    silence_wide_layers()
    with tempfile.TemporaryDirectory() as root, chdir(root):  # so that no run records a path of this machine
        write_all(Path())
        with tarfile.open(archive, "w:xz", preset=9) as file:
            for case in sorted(Path().iterdir()):
                file.add(case, filter=anonymous)
