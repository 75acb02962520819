"""Combinations train from their presets, at full width. experiments/combinations.py tries them all."""

import combinations
import pytest
from click.testing import CliRunner

import ppl_meta as pm

SMALL_BATCHES = {"tasks": 2, "queries": 3}
ONE_BATCH = {"tasks": 1, "queries": 2}

# Between them, every prior, guide, likelihood and objective.
PARTS = [
    {"prior": "wishart", "shots": 2},
    {"objective": "importance-weighted", "likelihood": "generative"},
    {"prior": "mixture", "guide": "flow", "shots": 2},
    {"prior": "student-t", "guide": "low-rank", "likelihood": "sampled"},
    {"prior": "standard-normal", "guide": "point-mass", "shots": 3},
    {"prior": "hierarchical", "guide": "semi-amortized", "likelihood": "generative"},
    {"prior": "set-network", "guide": "attention", "objective": "abpml"},
    {"prior": "gaussian", "guide": "average"},
    {"prior": "diagonal-wishart"},
]
STEPS = [
    ("abpml", {"shots": 2}),
    ("abpml", {"inner": {"steps": 3}, "shots": 2}),
    ("abpml", {"inner": {"optimiser": "adam"}}),
    ("abpml", {"normalisation": "batch", "shots": 2}),
    ("bayes-prototypes", {"inner": {"steps": 1}, "shots": 2}),
]


@pytest.fixture(scope="module")
def glyphs():
    return pm.load_dataset("glyphs")


@pytest.fixture(scope="module")
def natural_images(real_data):
    return pm.load_dataset(path=real_data / "fc100_sample.zip")


def assert_valid_trial(method, data, changes, updates=0):
    outcome = combinations.trial(method, data, changes, updates, episodes=8)
    assert outcome.fault is None, str(outcome)
    return outcome


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "changes"), [("e3bm-abpml", {}), *(("abpml", parts) for parts in PARTS[:3])], ids=str
)
def test_combination_learns_on_characters(method, changes, glyphs):
    outcome = assert_valid_trial(
        method, glyphs, SMALL_BATCHES | changes, updates=32 if method == "e3bm-abpml" else 16
    )
    assert outcome.trained.accuracy > outcome.untrained.accuracy + 0.03, str(outcome)


@pytest.mark.parametrize(("method", "changes"), [*STEPS, *(("abpml", parts) for parts in PARTS[3:])], ids=str)
def test_combination_has_a_valid_start_on_characters(method, changes, glyphs):
    assert_valid_trial(method, glyphs, ONE_BATCH | changes)


def test_joint_prototypes_has_a_valid_start_with_sampled_likelihood(glyphs):
    assert_valid_trial("joint-prototypes", glyphs, {"likelihood": "sampled", "tasks": 1})


@pytest.mark.parametrize(
    ("method", "changes"), [STEPS[-1], *(("abpml", parts) for parts in PARTS[::2])], ids=str
)
def test_combination_has_a_valid_start_on_natural_images(method, changes, natural_images):
    assert_valid_trial(method, natural_images, ONE_BATCH | changes)


def test_script_fails_on_undamped_steps_and_on_zero_learning_rate():
    def run_script(*settings):
        parts = "prior=gaussian", "guide=conjugate", "likelihood=generative", "objective=elbo"
        small = (f"{key}={value}" for key, value in ONE_BATCH.items())
        options = [word for setting in (*parts, *small, *settings) for word in ("--set", setting)]
        result = CliRunner().invoke(
            combinations.main,
            ["--method", "abpml", "--shots", "2", "--updates", "1", "--episodes", "2", *options],
        )
        assert result.exit_code == 1 and "0 of 1 are sound" in result.stdout
        return result.stdout

    assert "starts far off" in run_script("inner.damping=0")
    assert "does not improve" in run_script("learning_rate=1e-30")
