import html
import json
import re
import shutil
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

import ppl_meta as pm
from ppl_meta import diagnostics
from ppl_meta.diagnostics import importance
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    create_generator,
    create_tiny_learner,
    create_toy_dataset,
    invoke_cli,
)

UNSAFE_CLASS_NAMES = ("<script>alert(1)</script>", "$x_1$", "$\\bad{$", "_hidden", "a & b", "é")


def test_diagnose_writes_three_files_and_stores_the_calibration(get_run, tmp_path):
    shutil.copytree(get_run("paper"), tmp_path / "run")
    with pytest.raises(pm.InputError, match="Run ppl-meta diagnose"):
        diagnostics.load_recalibration(pm.load_run(tmp_path / "run"))
    result = invoke_cli("diagnose", tmp_path / "run", "--out", tmp_path / "out", "--episodes", 10)
    assert "Not assessed." in result.stdout
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "posterior.nc",
        "report.html",
        "summary.json",
    }
    summary = json.loads((tmp_path / "out" / "summary.json").read_text(), parse_constant=pytest.fail)
    evaluated = json.loads(invoke_cli("evaluate", tmp_path / "run", "--episodes", 10, "--json").stdout)
    assert summary["calibration"]["clean"]["raw"]["accuracy"]["value"] == pytest.approx(evaluated["accuracy"])
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<h1>abpml (" in page and "Are the prediction sets valid and small?" in page
    assert "conditional on its embeddings" in page and "ignores the prototypes" in page
    assert all(address.startswith("data:") for address in re.findall(r'(?:src|href)="(.*?)"', page))

    assert (
        diagnostics.load_recalibration(pm.load_run(tmp_path / "run")).temperature
        == summary["recalibration"]["temperature"]
    )
    shutil.copy(get_run("seed-1") / "best.safetensors", tmp_path / "run")
    with pytest.raises(pm.InputError, match="its present weights"):
        diagnostics.load_recalibration(pm.load_run(tmp_path / "run"))


def test_report_escapes_class_names_and_treats_other_dataset_as_shift(tmp_path, monkeypatch):
    # Every check still renders, with fewer steps: this test does not read their values.
    monkeypatch.setattr(importance, "amortization_gap", partial(diagnostics.amortization_gap, steps=10))
    monkeypatch.setattr(
        "ppl_meta.diagnostics.diagnosis.nuts_check", partial(diagnostics.nuts_check, chains=2, warm_up=5)
    )
    data = create_toy_dataset()
    data = replace(data, test=replace(data.test, classes=UNSAFE_CLASS_NAMES))
    learner = create_tiny_learner(
        prior=pm.HierarchicalPrior(), guide=pm.AttentionGuide(), likelihood=pm.Generative()
    )
    run = pm.meta_train(learner, data, iterations=2, **TINY_TRAINING_SETTINGS | {"ways": 6})
    diagnosis = diagnostics.diagnose(run, create_toy_dataset(seed=5), episodes=4, nuts_draws=10)
    page = diagnosis.write(tmp_path).read_text(encoding="utf-8")
    assert "<script" not in page and all(html.escape(name) in page for name in UNSAFE_CLASS_NAMES)
    assert "<h1>hierarchical prior, generative likelihood on" in page and "<code>centre</code>." in page
    assert set(diagnosis.data["posterior"]["class"].values) == set(UNSAFE_CLASS_NAMES)
    assert diagnosis.conditions.keys() == {"clean", "noise", "blur", "other data"}
    ax = diagnostics.plot_prototypes(
        diagnostics.FrozenTasks.of(diagnosis.posterior), diagnosis.posterior.classes
    )
    ax.figure.draw_without_rendering()
    texts = ax.get_legend().get_texts()
    assert {text.get_text() for text in texts if not text.get_parse_math()} == set(UNSAFE_CLASS_NAMES)
    boxes = [text.get_window_extent() for text in texts]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_diagnose_bounds_the_cost_of_a_wide_two_covariance_model(monkeypatch):
    monkeypatch.setattr("ppl_meta.diagnostics.diagnosis.MAX_FULL_SAMPLE_FEATURES", 10)
    features = torch.randn(30, 1, 40, generator=create_generator(0)) + torch.randn(
        30, 4, 40, generator=create_generator(1)
    )
    dataset = pm.dataset_from_features(features.flatten(0, 1), torch.arange(120) // 4)
    learner = pm.PrototypeLearner(pm.Features(False), prior=pm.TwoCovariancePrior())
    nuts_check = mock.Mock(return_value=diagnostics.Finding(not_applicable="Mocked."))
    monkeypatch.setattr("ppl_meta.diagnostics.diagnosis.nuts_check", nuts_check)
    monkeypatch.setattr(
        "ppl_meta.diagnostics.diagnosis.prior_sensitivity", partial(diagnostics.prior_sensitivity, draws=50)
    )

    summary = diagnostics.diagnose(learner, dataset, ways=3, episodes=4).summary()
    nuts_check.assert_not_called()
    assert "pass --nuts-draws" in summary["verdict"][0]["answer"]
    checks = summary["posterior"]
    assert (checks["importance"]["draws"], checks["sbc"]["simulations"]) == (500, 50)

    diagnostics.diagnose(learner, dataset, ways=3, episodes=4, nuts_draws=300)
    assert nuts_check.call_args.kwargs["draws"] == 300
