"""Classes with side information."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import ppl_meta as pm
from ppl_meta.registry import resolve_builtin
from tests.helpers import build_vector_learner, get_cli_error, invoke_cli
from tests.models.attribute_data import GUIDE, TRAIN_OPTIONS, run_json_command, sample_features


@pytest.mark.parametrize(
    ("side", "guide", "message"),
    [
        (None, "conjugate", "reads 2 numbers of side information for each class, and was given none"),
        (torch.eye(2, 3), "conjugate", "and was given 3"),
        ({0: [1, 2]}, "conjugate", "no side information for the class 1"),
        ({0: [1, 2], 1: [3]}, "conjugate", "all of one length"),
        ({0: [1, 2], 1: [3, np.nan]}, "conjugate", "NaN"),
        ({"0": [1, 2], "1": [3, 4]}, "conjugate", "all integers or all strings"),
        ({0: [1, 2], 1: [3, 4], 2: [5, 6]}, "harmonic", "every class needs an image"),
    ],
)
def test_invalid_side_information_raises(side, guide, message):
    parts = {
        "prior": pm.SideInformationPrior(2),
        "guide": resolve_builtin("guide", guide)(),
    }
    with pytest.raises(pm.InputError, match=message):
        build_vector_learner(6, likelihood=pm.Generative(), **parts).adapt(
            sample_features()[0][:2, 0], [0, 1], side=side
        )


@pytest.mark.parametrize(
    "guide", [pm.ConjugateGuide(), GUIDE, pm.AttentionGuide()], ids=["conjugate", "automatic", "attention"]
)
def test_zero_shot_class_keeps_its_prior(guide):
    learner = build_vector_learner(
        6, prior=pm.SideInformationPrior(2), guide=guide, likelihood=pm.Generative()
    )
    side = {"a": [1.0, 0], "b": [0, 1.0], "unseen": [2.0, -3.0]}
    posterior = learner.adapt(sample_features()[0][:2, 0], ["a", "b"], side=side)
    draws = pm.diagnostics.to_arviz(posterior, draws=4000).posterior["prototypes"].sel({"class": "unseen"})
    expected = learner.head.program.prior.read(torch.tensor(side["unseen"]).double()).detach()
    np.testing.assert_allclose(draws.mean(("chain", "draw", "task")), expected, atol=0.06)
    np.testing.assert_allclose(draws.std(("chain", "draw", "task")), 1, atol=0.06)


def test_side_information_trains_evaluates_and_predicts_from_the_command_line(feature_files):
    train = f"train --method bayes-prototypes --data data.npz --iterations 120 {TRAIN_OPTIONS}".split()
    assert "was given none" in get_cli_error(*train, "--prior", "side-information", "--out", "without")
    invoke_cli(*train, "--prior", "side-information", "--set", "side_information=side.npz", "--out", "run")
    invoke_cli(*train, "--prior", "gaussian", "--out", "baseline")  # the same model without side information
    accuracy, baseline_accuracy = (
        run_json_command("evaluate", run, "--episodes", 100, "--queries", 5)["accuracy"]
        for run in ("run", "baseline")
    )
    assert accuracy > baseline_accuracy + 0.03
    rows = run_json_command(
        "predict", "run", "--support", "support.npz", "--side", "three.npz", "queries.npz"
    )
    assert [row["label"] for row in rows[22:]].count("class 2") >= 8
    invoke_cli("diagnose", "run", "--episodes", 2, "--ways", 2, "--nuts-draws", 10)
    assert json.loads(Path("run/summary.json").read_text())["posterior"]["importance"]["exact"]
