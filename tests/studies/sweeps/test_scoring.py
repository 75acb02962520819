"""The evidence of a variant, on data from a known model."""

import numpy as np
import pytest
from evidence_ranking import PRIORS, SETTINGS, compute_gaussian_maximum, sample_dataset
from scipy import stats

import ppl_meta as pm
from ppl_meta.diagnostics import annealing, marginal_likelihood
from ppl_meta.studies.sweeps import frozen_encoder
from tests.studies.helpers import create_feature_dataset


@pytest.fixture(autouse=True)
def short_annealing(monkeypatch):
    """Two chains and a short schedule suffice for the differences that these tests compare."""
    monkeypatch.setattr(annealing, "_MAX_STEP_COUNT", 4)
    monkeypatch.setattr(annealing, "_MAX_WINDOW_COUNT", 1)
    monkeypatch.setattr(annealing, "_AVERAGING_RATES", (0.2, 0.15, 0.1, 0.1))
    monkeypatch.setattr(marginal_likelihood, "_MAX_CHAIN_COUNT", 2)
    monkeypatch.setattr(frozen_encoder, "estimate_guide_gap", lambda tasks: None)


def run_sweep(vary, dataset, **settings):
    return pm.sweep(None, vary, dataset=dataset, settings=SETTINGS | settings, episodes=2)


@pytest.mark.slow
@pytest.mark.parametrize("true_prior", ["gaussian", "student-t", "factor", "mixture"])
def test_true_prior_has_highest_evidence(true_prior):
    other_prior = {"gaussian": "student-t", "mixture": "student-t"}.get(true_prior, "gaussian")
    priors = {name: PRIORS[name] for name in (other_prior, true_prior)}
    result = run_sweep({"prior": priors}, sample_dataset(true_prior), guide="moment-matched")
    first, second = result.rows
    assert first["settings"] == {"prior": true_prior}
    assert "is clearly ahead" in result.verdict[0]
    assert second["log_evidence_difference"] < -second["log_evidence_difference_ci95"]


def test_gaussian_reaches_its_maximum_in_any_units_and_for_any_outer_loss():
    dataset = sample_dataset("gaussian", 100, 4, units=np.logspace(-2, 2, 4))
    # Separate sweeps, because the variants of one sweep would share a cached evidence.
    first, second = (
        run_sweep({"outer.support_elbo": [weight]}, dataset, iterations=iterations).best
        for weight, iterations in ((0.01, 1), (100, 3))
    )
    assert first["training_elbo"] == pytest.approx(compute_gaussian_maximum(dataset.train), abs=2e-3)
    assert first["evidence_converged"]
    assert first["log_evidence"] == second["log_evidence"]


def test_nesting_model_with_overfitted_parameters_is_not_clearly_lower():
    """Without the shrinkage, the 256 loadings fitted to 30 classes would cost about a nat per image."""
    priors = {name: PRIORS[name] for name in ("gaussian", "factor")}
    result = run_sweep({"prior": priors}, sample_dataset("gaussian", 50, 128), guide="moment-matched")
    rows = {row["settings"]["prior"]: row for row in result.rows}
    assert rows["factor"]["training_elbo"] > rows["gaussian"]["training_elbo"] + 0.5
    assert rows["factor"]["log_evidence"] > rows["gaussian"]["log_evidence"] - 0.25
    assert "not clearly ahead" in result.verdict[0]


def test_log_densities_of_true_model_match_analytic_entropies():
    """Under the true model, the expected log density is the negative entropy."""
    dataset = create_feature_dataset(np.random.default_rng(0).normal(size=(400, 24)))
    embedding = pm.IdentityEmbedding(0.09, learn=False)
    result = run_sweep({"prior.scale": [1.0, 0.3]}, dataset, prior="standard-normal", embedding=embedding)
    five_shot_entropy, one_shot_entropy = (
        24 * stats.multivariate_normal(cov=1 + 0.09 * np.eye(shots)).entropy() for shots in (5, 1)
    )
    assert result.best["label"] == result.comparisons["embeddings"][0]["label"] == "prior.scale=1.0"
    assert result.best["log_evidence"] == pytest.approx(-five_shot_entropy / 5, rel=0.05)
    assert result.best["elpd"] == pytest.approx((one_shot_entropy - five_shot_entropy) * 5 * 24, rel=0.05)
