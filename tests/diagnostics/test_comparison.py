import json
import shutil

import pandas as pd
import pytest
import torch
from scipy import stats

import ppl_meta as pm
from ppl_meta import diagnostics
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    create_tiny_learner,
    create_toy_dataset,
    get_cli_error,
    invoke_cli,
)


def run_compare(*paths):
    return json.loads(invoke_cli("compare", *paths, "--episodes", 20, "--json").stdout)


def test_compare_pairs_episodes_groups_seeds_and_marks_transduction(get_run):
    names = "paper", "transductive", "seed-1"
    first, second = run_compare(*map(get_run, names))["groups"]
    glyphs = pm.load_dataset("glyphs").test
    paper, transductive, reseeded = (
        pm.evaluate(pm.load_run(get_run(name)).learner, glyphs, 20).episode_nll for name in names
    )
    assert len(first["runs"]) == 2 and second["transductive"] and not first["transductive"]
    means = torch.stack([paper.mean(), reseeded.mean()])
    assert first["nll"]["seed_ci95"] == pytest.approx(
        stats.ttest_1samp(means, 0).confidence_interval().high - float(means.mean())
    )
    paired = transductive - (paper + reseeded) / 2
    difference = second["difference"]["nll"]
    assert (difference["value"], difference["ci95"]) == pytest.approx(
        (float(paired.mean()), 1.96 * stats.sem(paired))
    )


def test_out_option_writes_each_shot_count_with_budget_and_marks(get_run, tmp_path):
    paths = get_run("paper"), get_run("transductive")
    options = "--shots", "1,2", "--shots", 1, "--label", "=a", "--label", "<b>", "--episodes", 3, "--raw"
    output = invoke_cli("compare", *paths, *options, "--out", tmp_path / "table").stdout
    assert "<b> T" in output and "T is transductive" in output
    rows = pd.read_csv(tmp_path / "table" / "compare.csv")
    assert rows[["label", "shots"]].values.tolist() == [["'=a", 1], ["<b>", 1], ["'=a", 2], ["<b>", 2]]
    runs = list(map(pm.load_run, paths))
    reference, actual = (
        pm.evaluate(run.learner, run.dataset.test, 3, shots=2, raw=True).summary() for run in runs
    )
    for metric in ("accuracy", "nll", "ece"):
        assert rows.loc[3, [metric, f"{metric}_difference"]].tolist() == pytest.approx(
            [actual[metric], actual[metric] - reference[metric]], abs=1e-6
        )
    for suffix in ("csv", "tex", "html", "md"):
        text = (tmp_path / "table" / f"compare.{suffix}").read_text("utf-8")
        assert all(runs[0].dataset.fingerprint[split][:8] in text for split in ("train", "test"))
        assert suffix == "csv" or "1 updates of" in text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shots": [1, 500]}, "too small|images"),
        ({"shots": [1, 0]}, "shots"),
        ({"shots": []}, "is empty"),
        ({"labels": ["a"]}, "2 distinct labels"),
        ({"labels": ["a", "a"]}, "2 distinct labels"),
    ],
)
def test_invalid_setting_fails_before_any_evaluation(settings, message, get_run, monkeypatch):
    runs = [pm.load_run(get_run(name)) for name in ("paper", "transductive")]
    monkeypatch.setattr("ppl_meta.diagnostics.comparison.evaluate", None)
    with pytest.raises(pm.InputError, match=message):
        diagnostics.compare(runs, **settings)


def test_duplicate_run_is_a_separate_group_with_zero_difference(get_run, tmp_path):
    shutil.copytree(get_run("paper"), tmp_path / "copy")
    _, copy = run_compare(get_run("paper"), tmp_path / "copy")["groups"]
    assert copy["difference"]["accuracy"] == copy["difference"]["ece"]
    assert copy["difference"]["accuracy"] == {
        "value": 0,
        "ci95": 0,
        "seed_ci95": None,
        "total_ci95": 0,
        "verdict": "no clear difference",
    }


def test_loo_comparison_scores_labels_if_the_embeddings_differ(get_run):
    def compare_loo(*names):
        return diagnostics.compare([pm.load_run(get_run(name)) for name in names], episodes=2, shots=2)["loo"]

    table = json.loads(json.dumps(compare_loo("sampled", "sampled-attention")))["table"]
    assert len(table) == 2 and table[0]["elpd"] >= table[1]["elpd"]
    assert compare_loo("generative", "generative-attention")["of"] == "labels"
    assert compare_loo("generative", "sampled")["of"] == "labels"
    assert "adapts its network" in compare_loo("generative", "paper")["not_applicable"]


def test_compare_rejects_runs_with_different_data_or_shots(get_run):
    assert "--shots" in get_cli_error("compare", get_run("paper"), get_run("two-shot"))
    assert (
        invoke_cli("compare", get_run("paper"), get_run("two-shot"), "--shots", 1, "--episodes", 2).exit_code
        == 0
    )
    assert "at least two" in get_cli_error("compare", get_run("paper"))
    trained = [
        pm.meta_train(create_tiny_learner(), create_toy_dataset(seed), iterations=1, **TINY_TRAINING_SETTINGS)
        for seed in (0, 5)
    ]
    with pytest.raises(pm.InputError, match="their data differ"):
        diagnostics.compare(trained)
