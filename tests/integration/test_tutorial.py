"""Check the HTML that results display in a notebook."""

from xml.etree import ElementTree

import numpy as np

import ppl_meta as pm
from ppl_meta.diagnostics import diagnose
from tests.helpers import TINY_TRAINING_SETTINGS

MARKUP = "<img src=x onerror=alert(1)> & co"


def parse_table(result):
    table = ElementTree.fromstring(result._repr_html_())
    assert {element.tag for element in table.iter()} == {"table", "caption", "b", "tr", "th", "td"}
    return {row[0].text: row[1].text for row in table.iter("tr")}


def test_html_repr_shows_metrics_and_escapes_user_text(tmp_path):
    labels = np.arange(120) % 12
    data = pm.dataset_from_features(np.eye(12)[labels] + np.random.default_rng(0).random((120, 12)), labels)
    run = pm.meta_train(
        pm.ProtoNet(), data, tmp_path / MARKUP, iterations=1, method=MARKUP, **TINY_TRAINING_SETTINGS
    )
    assert parse_table(run)["Method"] == MARKUP and parse_table(run)["Folder"].endswith(MARKUP)
    assert parse_table(run)["Best validation"].startswith(f"{run.best_validation['val_accuracy']:.2%}")
    evaluation = pm.evaluate(run.learner, data.test, 8)
    assert parse_table(evaluation)["Accuracy"].startswith(
        f"{evaluation.accuracy:.2%} ± {evaluation.ci95:.2%}"
    )
    diagnosis = diagnose(run, episodes=8)
    assert all(
        parse_table(diagnosis)[verdict["question"]] == verdict["answer"]
        for verdict in diagnosis.summary()["verdict"]
    )
