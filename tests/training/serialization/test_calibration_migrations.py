"""Calibrations and `EmpiricalBayes` states of formats 1 and 2 are converted on load.

Those formats used other models for novelty and for imbalanced classes, so these values are not compared.
"""

import pytest
import torch

import ppl_meta as pm
from tests.stored_formats import (
    assert_save_round_trips,
    assert_valid_predictions,
    list_cases,
    load_posterior,
    read_format_1_task,
    read_format_2_tasks,
)

LABELS = ["ant", "ant", "bee", "cat", "cat"]
FORMAT_2_RUNS = list_cases(2, has_run=True)


def test_format_1_empirical_bayes_posterior_reproduces_labels(format_1_archive, small_model):
    """The current model is refitted to the stored class sums."""
    support, queries, expected, _ = read_format_1_task(format_1_archive / "empirical-bayes")
    posterior = pm.load_posterior(
        format_1_archive / "empirical-bayes" / "posterior.safetensors", device="cpu"
    )
    assert torch.equal(posterior.raw().log_predict(queries).argmax(-1), expected.argmax(-1))
    fresh = posterior.learner.adapt(support, LABELS)
    stored_offsets, fresh_offsets = (
        source.state.feature_summary.scaling.unit * source.state.feature_summary.statistics.means
        for source in (posterior, fresh)
    )
    torch.testing.assert_close(stored_offsets, fresh_offsets, rtol=0, atol=0.02)


def test_load_keeps_the_stored_temperature_on_equal_classes(format_2_archive):
    tempered_count = 0
    for case in FORMAT_2_RUNS:
        task, posterior = (
            read_format_2_tasks(format_2_archive / case)["equal"],
            load_posterior(format_2_archive / case, "equal"),
        )
        learner = pm.load_run(format_2_archive / case / "run", device="cpu", trust_code=True).learner
        for source in (posterior, learner.adapt(task["support"], task["labels"], seed=3)):
            actual = source.log_predict(task["queries"])
            torch.testing.assert_close(actual, task["log_probs"], rtol=1e-3, atol=1e-3, msg=case)
        tempered_count += not torch.allclose(task["log_probs"], task["raw_log_probs"], rtol=0.01, atol=0.01)
    assert tempered_count > len(FORMAT_2_RUNS) / 2


@pytest.mark.parametrize(
    ("case", "classifier"),
    [
        ("protonet", "two-covariance"),
        ("abpml", "two-covariance"),
        ("bayes-prototypes", "method"),
        ("features-default", "method"),
    ],
)
def test_load_substitutes_only_published_rules_on_unequal_classes(case, classifier, format_2_archive):
    assert load_posterior(format_2_archive / case, "unequal").classifier == classifier
    assert load_posterior(format_2_archive / case, "equal").classifier == "method"


def test_load_keeps_class_share_and_dimensions(format_2_archive):
    directory = format_2_archive / "empirical-bayes-class-share"
    task = read_format_2_tasks(directory)["unequal"]
    learners = (
        pm.EmpiricalBayes(pm.Features(), class_share=0.6, dimensions=12),
        pm.EmpiricalBayes(pm.Features()),
    )
    expected, default = (
        learner.adapt(task["support"], task["labels"]).log_predict(task["queries"]) for learner in learners
    )
    actual = load_posterior(directory, "unequal").log_predict(task["queries"])
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert not torch.allclose(actual, default, atol=0.1)


@pytest.mark.parametrize("case", list_cases(2, has_run=False))
def test_load_empirical_bayes_posterior_reproduces_labels(case, format_2_archive, small_model, tmp_path):
    for name, task in read_format_2_tasks(format_2_archive / case).items():
        posterior = load_posterior(format_2_archive / case, name)
        # The last query is of an unseen class, so it has no correct label.
        labels = posterior.predict(task["queries"]).argmax(-1)[..., :-1]
        assert torch.equal(labels, task["log_probs"].argmax(-1)[..., :-1])
        assert_valid_predictions(posterior, task)
        assert_save_round_trips(posterior, task["queries"], tmp_path / name)
