"""Calibration of runs and posteriors stored in formats 1 and 2."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import stats

import ppl_meta as pm
from ppl_meta.training.serialization import schema
from ppl_meta.training.serialization.calibration_migrations import (
    upgrade_calibration,
    upgrade_empirical_bayes,
)
from tests.calibration.helpers import compute_first_class_recall, predict_episodes

FORMAT_1_DIRECTORY = Path(__file__).parent.with_name("format_1")


@pytest.mark.parametrize("data", ["available", "missing"])
def test_load_format_1_run_restores_small_class_recall(data, glyphs, tmp_path):
    directory = shutil.copytree(FORMAT_1_DIRECTORY / "joint-prototypes", tmp_path / "run")
    if data == "missing":
        config = json.loads((directory / "config.json").read_text())
        config["data"] |= {"name": "own", "path": str(tmp_path / "missing")}
        (directory / "config.json").write_text(json.dumps(config))
    learner = pm.load_run(directory, device="cpu").learner
    assert (directory / "calibration.json").exists() == (data == "available")
    (calibrated, novelty), (raw, _) = (
        predict_episodes(learner, glyphs, [1, 1, 1], raw, 60) for raw in (False, True)
    )
    assert torch.equal(calibrated.argmax(-1), raw.argmax(-1))
    assert novelty[:, :3].mean() < 0.3 < novelty[:, 3].mean()
    one_shot_recall = float((calibrated[:, 0].argmax(-1) == 0).float().mean())
    assert (
        compute_first_class_recall(learner, glyphs, [1, 10, 10], raw=True, tasks=60) < one_shot_recall - 0.4
    )
    assert compute_first_class_recall(learner, glyphs, [1, 10, 10], tasks=60) > one_shot_recall - 0.05


def test_load_format_1_posterior_restores_small_class_recall(glyphs, tmp_path):
    """Its classes are the first three of the test split, with 1, 10 and 10 images."""
    posterior = pm.load_posterior(FORMAT_1_DIRECTORY / "joint-prototypes.posterior", device="cpu")
    queries = glyphs.reframed(posterior.learner.framing).images(glyphs.rows_of(0)[10:])
    assert (posterior.raw().predict(queries).argmax(-1) == 0).float().mean() < 0.3
    pm.save_posterior(posterior, tmp_path / "resaved")
    for source in (posterior, pm.load_posterior(tmp_path / "resaved", device="cpu")):
        assert source.classifier == "two-covariance"
        assert (source.predict(queries).argmax(-1) == 0).float().mean() > 0.7


@pytest.mark.parametrize("format_version", [1, 2], ids=["run", "posterior"])
@pytest.mark.parametrize("is_fair", [False, True])
def test_format_2_calibration_repairs_only_format_1_weights(format_version, is_fair, trained):
    stored = {"by_shots": [{"shots": 1, "log_temperature": 0.5}], "log_unequal_temperature": 0.2}
    stored["own_rule_is_fair"] = is_fair
    old_learner = pm.load_posterior(FORMAT_1_DIRECTORY / "joint-prototypes.posterior", device="cpu").learner
    assert upgrade_calibration(stored, old_learner, format_version).repairs_small_classes == (not is_fair)
    assert not upgrade_calibration(stored, trained.learner, 2).repairs_small_classes


def test_resume_format_1_run_fits_standardization(tmp_path):
    directory = shutil.copytree(FORMAT_1_DIRECTORY / "joint-prototypes", tmp_path / "run")
    stored = pm.train_method(
        None, None, directory, {"iterations": 82}, resume=True, device="cpu", progress=False
    )
    assert stored.history[-1]["iteration"] == 82 and (directory / "calibration.json").exists()
    assert (
        safetensors.torch.load_file(directory / "last.safetensors")["weights.head.standardisation.tempering"]
        < 1
    )


def test_von_mises_fisher_upgrade_recovers_class_sizes_and_means():
    size, sizes, kappa = 400, [1, 2, 5], 1200.0
    rng, prior = np.random.default_rng(0), 50 * torch.eye(size).double()[:1]
    classes = [stats.vonmises_fisher(np.eye(size)[way], kappa).rvs(n, rng) for way, n in enumerate(sizes)]
    sums = torch.from_numpy(np.stack([images.reshape(-1, size).sum(0) for images in classes]))
    old = {"natural": torch.cat([prior + kappa * sums, prior])[None]}
    old |= {
        name: sums.new_full((1, 1, 1), value)
        for name, value in (("concentration", kappa), ("tempering", 0.1))
    }
    tensors = {f"state.{name}": value for name, value in old.items()}
    upgraded = upgrade_empirical_bayes(tensors, pm.EmpiricalBayes(pm.Features()))
    scaling, statistics = schema.FEATURE_SUMMARY_SCHEMA.read_tensors(upgraded, "state.summary")
    assert statistics.counts.flatten().tolist() == sizes
    means = scaling.centre + scaling.unit * statistics.means
    torch.testing.assert_close(means[0], sums / torch.tensor(sizes)[:, None])
