"""Every combination of parts either trains, or raises an error with the reason before training."""

import itertools
import re
from pathlib import Path

import pytest
import torch

import ppl_meta as pm
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    TOY_IMAGE_SHAPE,
    assert_learns,
    create_toy_dataset,
    sample_toy_episode,
)
from tests.learners.helpers import NAMES, add_side_information, assert_finite_gradients, create_small_learner


def read_documented_combinations():
    """Return the (prior, guide, likelihood) triples that the table in docs/variants.md lists.

    It has a row per guide and a column per group of priors. The two-covariance parts combine only with each
    other.
    """
    text = (Path(__file__).parents[3] / "docs" / "variants.md").read_text().partition("## What combines")[2]
    header, _, *rows = (
        [re.findall("`(.+?)`", cell) for cell in line.split("|")[1:-1]]
        for line in re.search(r"(\|.*\n)+", text)[0].splitlines()
    )
    return {("two-covariance",) * 3} | {
        combination
        for guides, *cells in rows
        for priors, likelihoods in zip(header[1:], cells, strict=True)
        for combination in itertools.product(priors, guides, likelihoods)
    }


@pytest.mark.slow
@pytest.mark.parametrize("prior", NAMES["priors"])
def test_only_documented_combinations_are_accepted(prior):
    episode, working = add_side_information(sample_toy_episode(dtype=torch.float32)), set()
    for guide, likelihood in itertools.product(NAMES["guides"], NAMES["likelihoods"]):
        # One step of the automatic guide, and none of the network, show whether its parts fit together.
        single_step = {
            "guide": {"name": guide, "steps": 1},
            "inner": {"steps": 0},
            "outer": {"support_elbo": 0.01},
        }
        settings = {"prior": prior, "guide": guide, "likelihood": likelihood} | (
            single_step if guide == "automatic" else {}
        )
        if prior == "two-covariance":  # `dimensions` has a gradient only below the latent size
            settings["prior"] = {"name": prior, "dimensions": 2}
        try:
            learner = create_small_learner(**settings).build(TOY_IMAGE_SHAPE)
            learner.check_trainable(pm.EpisodeShape(3, 2, 2))
        except pm.IncompatibleError as error:
            assert "fails on an example" not in str(error), "a built-in part should give its own reason"
            continue
        gradients = assert_finite_gradients(learner, episode)
        assert all(value.any() for name, value in gradients.items() if name.startswith("head.program."))
        working.add((prior, guide, likelihood))
    assert working == {
        combination for combination in read_documented_combinations() if combination[0] == prior
    }


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"prior": "standard-normal", "inner": {"steps": 0}}, "StandardNormalPrior would have no effect"),
        ({"prior": "mixture", "objective": {"kl_weight": 0}}, "MixturePrior would have no effect"),
        ({"prior": "gaussian", "inner": {"order": 1}}, "prior.loc would never be trained"),
        ({"prior": {"held": True}, "guide": "semi-amortized"}, "held has no effect"),
        ({"guide": "semi-amortized", "inner": {"steps": 0}}, "local parameters has no effect"),
        ({"objective": "importance-weighted", "inner": {"steps": 0}}, "no effect without inner steps"),
        ({"objective": {"kl_weight": 0}, "inner": {"steps": 0}}, "no effect without inner steps"),
        ({"inner": {"steps": 0, "learn_rates": True}}, "no effect without inner steps"),
        ({"inner": {"adapt": "none"}}, "nothing to adapt"),
        ({"guide": "point-mass", "objective": "importance-weighted"}, "no density"),
        ({"guide": {"name": "flow", "start": "low-rank"}}, "must start from a diagonal Gaussian"),
        ({"prior": "wishart", "objective": {"kl_weight": 0.5}}, "nothing to reweigh"),
        ({"prior": "wishart", "outer": {"query": "expected-log"}}, "integrated out"),
    ],
)
def test_ineffective_or_invalid_settings_raise_before_training(settings, reason, tmp_path):
    with pytest.raises(pm.IncompatibleError, match=reason):
        pm.meta_train(
            create_small_learner(**settings), create_toy_dataset(), tmp_path / "run", **TINY_TRAINING_SETTINGS
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"inner": {"steps": 0}},
        {"objective": {"kl_weight": 0}},
        {"prior": "gaussian", "guide": "conjugate", "inner": {"steps": 0}},
        {"prior": "student-t", "guide": "attention", "inner": {"steps": 0}, "outer": {"support_elbo": 0.1}},
        {"encoder": {"width": 8, "dropout": 0.1}, "objective": {"kl_warm_up": 10}},
    ],
)
def test_valid_settings_reduce_the_loss(settings):
    assert_learns(lambda: create_small_learner(**settings))
