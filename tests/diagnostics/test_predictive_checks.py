import math

import pytest

import ppl_meta as pm
from ppl_meta import diagnostics
from ppl_meta.diagnostics.verdict import build_model_verdict
from tests.diagnostics.factories import LATENT_SIZE, SKIPPED, create_synthetic_tasks, replace_support


def find_misfits(tasks):
    result = diagnostics.predictive_check(tasks)
    ratios = {
        name: item["ratio"]
        for name, item in result["statistics"].items()
        if item["verdict"] in ("higher", "lower")
    }
    return build_model_verdict({"predictive": result.summary(), "loo_refit": SKIPPED})["status"], ratios


def test_predictive_check_identifies_misspecified_statistic():
    tasks = create_synthetic_tasks(pm.StandardNormalPrior(), shots=5)
    loc, var = tasks.support.loc, tasks.support.var
    centers = loc.mean(2, keepdim=True)
    assert find_misfits(tasks) == ("good", {})
    within = {"spread within classes": pytest.approx(1 / 3, rel=0.1)}
    assert find_misfits(replace_support(tasks, var=9 * var)) == ("bad", within)
    between = {"spread between classes": pytest.approx(4, rel=0.2)}
    assert find_misfits(replace_support(tasks, loc=loc + 3 * centers)) == ("bad", between)
    status, ratios = find_misfits(replace_support(tasks, loc=centers + (loc - centers)[..., :1]))
    assert status == "mixed" and ratios["correlation"] == pytest.approx(math.sqrt(LATENT_SIZE), rel=0.1)


def test_label_predictive_check_detects_underconfident_likelihood():
    tasks = create_synthetic_tasks(pm.StandardNormalPrior(), pm.HarmonicGuide(), pm.Sampled())
    assert find_misfits(tasks)[0] == "good"
    assert find_misfits(replace_support(tasks, var=900 * tasks.support.var))[0] == "bad"


def test_predictive_check_supports_wishart_model():
    tasks = create_synthetic_tasks(
        pm.WishartPrior(scale=0.1, strength=0.01), likelihood=pm.ClassCovariance(), shots=5
    )
    assert find_misfits(tasks) == ("good", {})
    assert find_misfits(replace_support(tasks, loc=tasks.support.loc / 5))[0] == "bad"


def test_predictive_check_replicates_with_the_trained_noise(trained_tasks, trained_scales):
    statistics = diagnostics.predictive_check(trained_tasks)["statistics"]
    assert statistics["spread within classes"]["expected"] == pytest.approx(trained_scales[1], rel=0.1)
