"""Prediction sets and abstention at a given error rate."""

import csv
import io
import json

import error_rates
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import ppl_meta as pm
from ppl_meta.calibration.conformal import compute_marginal_thresholds, compute_per_class_thresholds
from tests.helpers import (
    TOY_IMAGE_SHAPE,
    create_generator,
    create_tiny_learner,
    get_cli_error,
    invoke_cli,
    write_class_directories,
)

RNG = np.random.default_rng(0)
CENTERS = RNG.normal(size=(3, 4))


def sample_examples(counts, rng=RNG):
    labels = np.repeat(range(3), counts)
    return CENTERS[labels] + rng.normal(size=(len(labels), 4)), labels


def adapt_protonet(*examples):
    return pm.ProtoNet(pm.Features()).adapt(*examples)


@pytest.mark.parametrize("compute_thresholds", [compute_marginal_thresholds, compute_per_class_thresholds])
def test_miscoverage_is_tightly_bounded_with_unequal_classes(compute_thresholds):
    """Scores are Uniform(0, `upper_bounds`), so the miscoverage of each threshold is known exactly."""
    labels, upper_bounds = (
        torch.arange(3).repeat_interleave(torch.tensor([9, 19, 99])),
        torch.tensor([0.3, 1.0, 2.0]),
    )
    scores = torch.rand(2000, len(labels), generator=create_generator(0)).double() * upper_bounds[labels]
    misses = (
        (
            torch.stack([compute_thresholds(trial_scores, labels, 3, 0.2) for trial_scores in scores])
            / upper_bounds
        )
        .clamp(max=1)
        .mean(0)
    )
    if compute_thresholds is compute_per_class_thresholds:
        assert misses.tolist() == pytest.approx([0.2] * 3, abs=0.006)
    else:
        assert 0.16 < misses.mean() <= 0.2


@pytest.mark.parametrize("held_out", [False, True])
def test_sets_and_labels_meet_a_rate_that_argmax_exceeds(held_out):
    rng, misses, argmax_errors, abstentions = np.random.default_rng(1), [], [], []
    wrong_answers = []
    for _ in range(30):
        posterior, (queries, true_labels) = (
            adapt_protonet(*sample_examples([8, 14, 40], rng)),
            sample_examples([40] * 3, rng),
        )
        predictor = pm.at_error_rate(posterior, 0.1, *(sample_examples([9, 30, 12], rng) if held_out else ()))
        sets, answers = predictor.predict_sets(queries), predictor.predict_or_abstain(queries)
        wrong_answers += [
            answer not in (None, label) for label, answer in zip(true_labels, answers, strict=True)
        ]
        misses += [label not in names for label, names in zip(true_labels, sets, strict=True)]
        argmax_errors += (posterior.predict(queries).argmax(1).numpy() != true_labels).tolist()
        abstentions += [answer is None for answer in answers]
    assert 0.03 < np.mean(misses) <= 0.11 and np.mean(argmax_errors) > 0.15 and np.mean(abstentions) < 0.8
    assert 0 < np.mean(wrong_answers) <= np.mean(misses)
    assert predictor.posterior.support.get_class_sizes().tolist() == [[8, 14, 40] if held_out else [4, 7, 20]]


def test_inputs_that_invalidate_the_guarantee_raise():
    support = sample_examples([3, 9, 9])
    posterior = adapt_protonet(*support)
    with pytest.raises(pm.InputError, match=r"needs 5 in the support set, but 0 has 3\..* allow is 0\.1667"):
        pm.at_error_rate(posterior, 0.1)
    assert pm.at_error_rate(posterior, 0.1667).held_out == 10
    with pytest.raises(pm.InputError, match="needs 9 held out, but 1 has 8"):
        pm.at_error_rate(posterior, 0.1, *sample_examples([9, 8, 9]), per_class=True)
    with pytest.raises(pm.InputError, match="21 of the held-out images are in the support set"):
        pm.at_error_rate(posterior, 0.2, *support)
    with pytest.raises(pm.InputError, match="class 5, which the support set lacks"):
        pm.at_error_rate(posterior, 0.2, support[0], support[1] + 5)
    with pytest.raises(pm.InputError, match="error_rate"):
        pm.at_error_rate(posterior, 10)
    with pytest.raises(pm.IncompatibleError, match="transductive"):
        pm.at_error_rate(
            create_tiny_learner(normalisation="query").adapt(torch.zeros(2, *TOY_IMAGE_SHAPE), [0, 1]), 0.5
        )


def test_cli_outputs_sets_and_abstentions(tmp_path, small_model):
    support = write_class_directories(tmp_path / "support", ["=a", "b", "c"], each=12)
    (support / "b2").mkdir()  # indistinguishable from class "b"
    for index in range(6):
        (support / "b" / f"{index}.png").rename(support / "b2" / f"{index}.png")
    command = ("predict", "--encoder", small_model[0], "--support", support, support, "--error-rate")
    result = invoke_cli(*command, 0.1, "--json")
    rows = json.loads(result.stdout)
    assert "at most 10%" in result.stderr
    assert (rows[0]["label"], rows[0]["set"]) == ("=a", ["=a"])
    assert any(row["label"] is None and sorted(row["set"]) == ["b", "b2"] for row in rows)
    table = csv.DictReader(io.StringIO(invoke_cli(*command, 0.1, "--csv").stdout))
    assert [json.loads(row["set"]) for row in table] == [row["set"] for row in rows]
    assert "(abstains)" in invoke_cli(*command, 0.1).stdout
    assert "too few labelled images" in get_cli_error(*command, 0.1, "--per-class")
    assert "in the support set" in get_cli_error(*command, 0.1, "--held-out", support)


def test_error_rates_script_runs(tmp_path):
    labels = np.arange(150) % 15
    features = RNG.normal(size=(15, 16))[labels] + RNG.random((150, 16)) / 9
    np.savez(tmp_path / "toy.npz", features=features, labels=labels)
    options = ["--rate", "0.2", "--ways", "3", "--shots", "3", "6", "--tasks", "2"]
    with torch.random.fork_rng():
        result = CliRunner().invoke(error_rates.main, [str(tmp_path / "toy.npz"), *options])
    assert "Set misses: 0.0%" in result.stdout and "Answered: 100.0%" in result.stdout


def test_predict_or_abstain_abstains_only_near_the_decision_boundary():
    centers, labels = 10 * np.eye(2), np.repeat([0, 1], 20)
    posterior = adapt_protonet(centers, ["a", "b"])
    held_out = centers[labels] + 5 * np.random.default_rng(2).normal(size=(40, 2))
    predictor = pm.at_error_rate(posterior, 0.05, held_out, np.array(["a", "b"])[labels], per_class=True)
    queries = np.array([[40, -30], [-30, 40], [5.01, 5]])
    assert predictor.predict_sets(queries) == [["a"], ["b"], ["a", "b"]]
    assert predictor.predict_or_abstain(queries) == ["a", "b", None]
