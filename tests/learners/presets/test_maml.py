"""The MAML presets match the authors' code."""

import math

import pytest

import ppl_meta as pm
from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from tests.learners.helpers import resolve_settings

MAML_FAMILY = ["maml", "first-order-maml", "maml-ensemble", "meta-mixture"]


@pytest.mark.parametrize(
    ("changes", "test_steps"),
    [
        ({}, 10),
        ({"inner": {"rate": 0.02, "order": 1}}, 10),
        ({"inner": {"steps": "5"}}, 10),
        ({"inner": {"steps": 20}}, None),
        ({"inner": {"steps": 0}}, None),
        ({"inner": {"learn_rates": True}}, None),
        ({"hyperprior": "fc"}, None),
    ],
)
def test_steps_apply_only_with_the_published_inner_loop(changes, test_steps):
    assert resolve_settings("maml", "mini-imagenet", changes)["inner"]["test_steps"] == test_steps


@pytest.mark.parametrize("method", MAML_FAMILY)
@pytest.mark.parametrize(
    ("dataset", "ways", "rate"),
    [
        ("mini-imagenet", 5, 0.05),
        ("fc100", 10, 0.1),
        ("cub", 5, 0.01),
        ("stanford-dogs", 5, 0.01),
        ("omniglot", 5, 0.1),
    ],
)
def test_inner_rate_matches_the_published_loss_reduction(method, dataset, ways, rate):
    assert resolve_settings(method, dataset, {"ways": ways})["inner"]["rate"] == rate


@pytest.mark.parametrize(("shots", "iterations"), [(1, 60_000), (5, 40_000)])
def test_cub_preset_matches_chen_2019(shots, iterations):
    settings = resolve_settings("maml", "cub", {"shots": shots})
    assert (settings["encoder"]["width"], settings["inner"]["test_steps"]) == (64, None)
    assert (settings["augment"], settings["queries"], settings["iterations"]) == (True, 16, iterations)


@pytest.mark.parametrize(("method", "name"), [("e3bm-maml", "lstm"), ("e3bm-mtl", "fc"), ("e3bm-sib", "fc")])
def test_hyperprior_matches_liu_2020(method, name):
    assert resolve_settings(method, "mini-imagenet", {})["hyperprior"]["name"] == name


def test_e3bm_and_constructor_rates_match_finn_2017():
    assert resolve_settings("e3bm-maml", "fc100", {})["inner"]["rate"] == 0.005
    assert pm.Maml().inner.rate == pm.MetaMixture().inner.rate == 0.05
    assert pm.Vampire().inner.rate == pm.Platipus().inner.rate == 0.01


@pytest.mark.parametrize("method", ["maml", "e3bm-maml", "meta-mixture"])
def test_filters_are_initialized_at_xavier_scale(method):
    learner = create_learner_from_settings(get_method_settings(method, "mini-imagenet"))[0].build((3, 32, 32))
    for block in learner.backbone.encoder.blocks:
        xavier = math.sqrt(2 / (9 * sum(block.filters.shape[:2])))
        assert block.filters.detach().std().item() == pytest.approx(xavier, rel=0.1)
