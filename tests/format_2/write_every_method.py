"""Write every-method.tar.xz. Run it with a checkout of commit 6c659d7 on PYTHONPATH, and no other.

The archive has a directory for each case, which holds:

- `run`, unless the learner is never trained;
- `equal.safetensors` and `unequal.safetensors`, posteriors named after their class sizes, and for some cases
  `batched.safetensors`, a posterior of two tasks with padding;
- `expected.json`, with each posterior's inputs and predictions, and the loss of the run's next update;
- `features.npz`, if the run was trained on features.
"""

import json
import shutil
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch
from torch import nn

import ppl_meta as pm
from ppl_meta.config.methods import from_settings, method_settings
from ppl_meta.config.specs import merged
from ppl_meta.config.user_code import UserCode
from ppl_meta.models.encoders import pretrained

TRAINING = {"ways": 3, "queries": 1, "tasks": 1, "iterations": 2, "validate_every": 2, "execution": "eager"}
# 8 is the minimum number of episodes on which a calibration is fitted and stored.
TRAINING |= {"validation_episodes": 8, "validation_ways": 3, "validation_queries": 2}
OPTIONS = {"device": "cpu", "progress": False}
CLASSES = ("ant", "bee", "cat")
SHOTS = {"equal": (2, 2, 2), "unequal": (3, 1, 2)}
BATCHED_CASES = ("abpml", "bayes-prototypes", "maml", "features-default", "empirical-bayes-features")
FEATURE_METHODS = {
    "features-default": None,
    "features-bayes-prototypes": "bayes-prototypes",
    "features-e3bm-imprinting": "e3bm-imprinting",
}
NONZERO_UNITS = 6


def get_small_settings(method):
    """Return the settings that make `method` small, and whether it needs a pretrained encoder."""
    defaults = method_settings(method, "glyphs")
    learner, _ = from_settings(defaults | ({"classes": 2} if "classes" in defaults else {}))
    arguments, settings = learner.settings, dict(TRAINING)
    settings["encoder"] = {"name": "relation", "width": 2} if method == "relationnet" else {"width": 4}
    if method == "pretrain" or learner.needs_pretraining:
        settings["encoder"]["name"] = "conv4"
    if type(arguments.get("embedding")) is pm.GaussianEmbedding:
        settings["embedding"] = {"latent": 4}
    if arguments.get("inner") and arguments["inner"].steps > 2:
        settings = merged(settings, {"inner": {"steps": 2, "test_steps": None}})
    counts = ("draws", "passes", "size", "particles", "components")
    return settings | {name: 2 for name in counts if name in arguments}, learner.needs_pretraining


def zero_wide_layers():
    """Initialize most units of the fixed-width hidden layers to zero. They stay zero, and compress well."""
    reset_parameters = nn.Linear.reset_parameters

    def reset_sparse_parameters(layer):
        reset_parameters(layer)
        if layer.out_features in (256, 1000):
            layer.weight.data[NONZERO_UNITS:] = layer.bias.data[NONZERO_UNITS:] = 0
        if layer.in_features in (256, 1000):
            layer.weight.data[:, NONZERO_UNITS:] = 0

    nn.Linear.reset_parameters = reset_sparse_parameters


def load_small_model(name):
    """Return the `small_model` of conftest.py."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.Sequential(
            nn.Conv2d(3, 8, 4, stride=4), nn.BatchNorm2d(8), nn.Dropout(), nn.Flatten(), nn.Linear(128, 48)
        )
    return pretrained._Published(network, pretrained._framing(16, "bicubic"), (0.5,) * 3, (0.25,) * 3)


def make_features(class_count, seed):
    """Return feature vectors of shape (class_count, 12, 16)."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(class_count, 1, 16)) + 0.6 * rng.normal(size=(class_count, 12, 16))
    return torch.tensor(features.round(2), dtype=torch.float32)


def make_color_images():
    """Return noisy color blocks, as uint8 of shape (4, 4, 3, 16, 16)."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(200, size=(4, 1, 3, 4, 4)) + rng.integers(50, size=(4, 4, 3, 4, 4))
    return torch.tensor(blocks.repeat(4, -1).repeat(4, -2), dtype=torch.uint8)


def load_glyphs(learner):
    """Return test images, as uint8 of shape (4, 4, channels, height, width)."""
    split = pm.load_dataset("glyphs").test.reframed(learner.framing)
    images = torch.stack([split.images([*map(int, split.rows_of(index)[:4])]) for index in range(4)])
    return (255 * images).byte()


def write_posteriors(learner, examples, directory):
    """Adapt to three classes of `examples`. The queries are one of each, then one of a fourth class."""
    queries, tasks, expected = examples[:, -1], {}, {}
    for name, shots in SHOTS.items():
        support = torch.cat([examples[index, :count] for index, count in enumerate(shots)])
        labels = [label for label, count in zip(CLASSES, shots, strict=True) for _ in range(count)]
        tasks[name] = support, labels, None, queries
    if directory.name in BATCHED_CASES:
        support, labels, *_ = zip(*tasks.values(), strict=True)
        mask = torch.tensor([[True] * 6, [True] * 5 + [False]])
        tasks["batched"] = torch.stack(support), list(labels), mask, torch.stack([queries] * 2)
    for name, (support, labels, mask, queries) in tasks.items():
        posterior = learner.adapt(support, labels, mask, seed=3)
        pm.save_posterior(posterior, directory / f"{name}.safetensors")
        log_probs, novelty = posterior.log_predict_with_novelty(queries)
        raw_log_probs, raw_novelty = posterior.raw().log_predict_with_novelty(queries)
        expected[name] = {
            "support": support,
            "labels": labels,
            "mask": mask,
            "queries": queries,
            "log_probs": log_probs,
            "novelty": novelty,
            "raw_log_probs": raw_log_probs,
            "raw_novelty": raw_novelty,
        }
    return expected


def compute_next_loss(run_directory):
    with tempfile.TemporaryDirectory() as temporary:
        copy = shutil.copytree(run_directory, Path(temporary) / "run")
        resumed = pm.train_method(
            None, None, copy, {"iterations": 3}, resume=True, trust_code=True, **OPTIONS
        )
    return resumed.history[-1]["loss"]


def write_case(name, learner, examples):
    directory = Path(name)
    expected = {"posteriors": write_posteriors(learner, examples, directory)}
    if (directory / "run").exists():
        assert (directory / "run" / "calibration.json").exists()
        expected["next_loss"] = compute_next_loss(directory / "run")
    (directory / "expected.json").write_text(json.dumps(expected, default=torch.Tensor.tolist))


def write_image_runs():
    for method in ["pretrain", *pm.available()["methods"]]:
        settings, needs_pretraining = get_small_settings(method)
        init = "pretrain/run" if needs_pretraining else None
        learner = pm.train_method(method, "glyphs", f"{method}/run", settings, init=init, **OPTIONS).learner
        write_case(method, learner, load_glyphs(learner))


def write_feature_runs():
    features = make_features(20, seed=0).flatten(0, 1).numpy()
    for name, method in FEATURE_METHODS.items():
        Path(name).mkdir()
        data = f"{name}/features.npz"
        np.savez(data, features=features, labels=np.arange(20).repeat(12))
        settings = TRAINING | {"shots": 2}
        learner = pm.train_method(method, None, f"{name}/run", settings, data=data, **OPTIONS).learner
        write_case(name, learner, make_features(4, seed=1))


def write_pyro_pair_run():
    """The run and the posteriors hold a copy of the example's source."""
    source = Path(pm.__file__).parents[1] / "examples" / "pyro_pair.py"
    model, guide = (UserCode(trusted=True).resolve(f"{source}:{name}") for name in ("model", "guide"))
    learner = pm.PrototypeLearner(
        pm.Conv4(width=4),
        program=pm.PyroPair(model, guide, pm.Generative()),
        embedding=pm.GaussianEmbedding(latent=4, spread=0.25),
        inner=pm.InnerLoop(steps=2, rate=0.01),
    )
    pm.meta_train(learner, pm.load_dataset("glyphs"), "pyro-pair/run", **TRAINING, **OPTIONS)
    write_case("pyro-pair", learner, load_glyphs(learner))


def write_empirical_bayes_posteriors():
    pretrained._SOURCES["small"] = load_small_model
    features = make_features(4, seed=1)
    write_case("empirical-bayes-features", pm.EmpiricalBayes(pm.Features()), features)
    learner = pm.EmpiricalBayes(pm.Features(), class_share=0.6, dimensions=12)
    write_case("empirical-bayes-class-share", learner, features)
    learner = pm.EmpiricalBayes(pm.Pretrained("small:network"))
    write_case("empirical-bayes-pretrained", learner, make_color_images())


def strip_metadata(member):
    stripped = member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)
    return None if ".lock" in member.name else stripped


if __name__ == "__main__":
    archive_path = Path(__file__).resolve().with_name("every-method.tar.xz")
    torch.manual_seed(0)
    zero_wide_layers()
    with tempfile.TemporaryDirectory() as root, chdir(root):
        write_empirical_bayes_posteriors()
        write_feature_runs()
        write_pyro_pair_run()
        write_image_runs()
        with tarfile.open(archive_path, "w:xz", preset=9) as archive:
            for case in sorted(Path().iterdir()):
                archive.add(case, filter=strip_metadata)
