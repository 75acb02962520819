"""Each verdict passes a correct model or guide, and fails a deliberately misspecified one."""

import json
from dataclasses import replace

import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_meta as pm
from ppl_meta import diagnostics
from ppl_meta.calibration.temperature import Calibration
from ppl_meta.diagnostics.verdict import (
    build_guide_verdict,
    build_imbalance_verdict,
    build_model_verdict,
    build_prediction_set_verdict,
)
from ppl_meta.utils.parameters import get_weights, select_by_prefix
from tests.diagnostics.factories import (
    LATENT_SIZE,
    SKIPPED,
    create_synthetic_tasks,
    replace_support,
    sample_predictions,
)
from tests.helpers import TOY_IMAGE_SHAPE, build_vector_learner, create_toy_split


class ScaledPrior(pm.Prior):
    """precision ~ Gamma(2, 2) and prototype ~ N(0, 1 / precision). A guide may read the precision or not."""

    def __init__(self, inferred: bool = True):
        super().__init__()
        self.inferred = inferred

    def forward(self, support):
        return self.sample_prior(support, 2.0, 2.0)

    def guide(self, support):
        """Nearly exact where the images' noise is small."""
        if not self.inferred:
            return self(support)
        squares = support.product().loc.square().sum((1, 2))[:, None]
        return self.sample_prior(support, 2 + support.ways * LATENT_SIZE / 2, 2 + squares / 2)

    def sample_prior(self, support, shape, rate):
        precision = pyro.sample("precision", dist.Gamma(support.loc.new_tensor(shape), rate))
        return dist.Normal(support.loc.new_zeros(LATENT_SIZE), precision[..., None].rsqrt()).to_event(1)


def run_guide_checks(tasks, simulations=200, warm_up=50, draws=150):
    result = {
        "importance": diagnostics.importance_check(tasks, 1000).summary(),
        "sbc": diagnostics.simulation_based_calibration(tasks, simulations).summary(),
        "nuts": diagnostics.nuts_check(tasks, chains=2, warm_up=warm_up, draws=draws).summary(),
    }
    return json.loads(json.dumps(result, allow_nan=False))


@pytest.mark.slow
def test_guide_that_infers_its_scale_passes():
    tasks = create_synthetic_tasks(ScaledPrior())
    result = run_guide_checks(tasks)
    assert build_guide_verdict(result)["status"] == "good" and not result["importance"]["exact"]
    assert result["nuts"]["verdict"] == "agrees" and result["sbc"]["verdict"] == "calibrated"
    assert result["nuts"]["latents"].keys() == result["sbc"]["latents"].keys() == {"precision", "prototypes"}
    assert diagnostics.amortization_gap(tasks, 40)["gap"] < 0.05


@pytest.mark.slow
def test_scale_drawn_from_prior_fails_despite_uniform_marginal_ranks():
    tasks = create_synthetic_tasks(ScaledPrior(inferred=False))
    result = run_guide_checks(tasks)
    assert result["sbc"]["latents"]["precision"]["verdict"] == "calibrated"
    assert result["sbc"]["verdict"] == "wrong jointly" and result["sbc"]["joint"]["p"] < 1e-4
    assert result["nuts"]["latents"]["prototypes"]["verdict"] == "agrees"
    assert result["nuts"]["latents"]["precision"]["verdict"] == "too wide"
    assert abs(diagnostics.contraction([tasks], 1000)["latents"]["precision"][0]) < 0.2
    answer = build_guide_verdict(result)
    assert answer["status"] == "bad" and "It samples 'precision' from the prior" in answer["answer"]

    # The best affine correction is close to the posterior, which is approximately this Gamma.
    rates = 2 + tasks.support.product().loc.square().sum((1, 2)) / 2
    divergence = torch.distributions.kl_divergence(
        dist.Gamma(2.0, 2.0), dist.Gamma(2 + 2.0 * LATENT_SIZE, rates)
    )
    assert diagnostics.amortization_gap(tasks, 100)["gap"] == pytest.approx(
        float(divergence.mean()), rel=0.12
    )


@pytest.mark.parametrize(
    ("k", "ess", "status"), [(10.9, 1, "bad"), (0.9, 100, "bad"), (0.8, 900, "mixed"), (0.3, 900, "good")]
)
def test_passing_checks_do_not_override_failed_importance_check(k, ess, status):
    importance = {"pareto_k": k, "ess": ess, "draws": 2000, "never_inferred": []}
    nuts = {"verdict": "agrees", "latents": {"prototypes": {"verdict": "agrees"}}}
    sbc = {"latents": {"prototypes": {"verdict": "calibrated"}}, "joint": {"verdict": "uniform"}}
    assert build_guide_verdict({"importance": importance, "nuts": nuts, "sbc": sbc})["status"] == status


@pytest.mark.parametrize(("fault", "status"), [("too wide", "mixed"), ("too narrow", "bad")])
def test_two_covariance_verdict_tolerates_only_overdispersion(fault, status):
    latent = {"verdict": fault, "distance": 0.2, "coverage_90": 0.5}
    checks = {
        "importance": {"exact": True, "conditional_on": "log_scales", "likelihood_power": 0.1},
        "nuts": {"not_applicable": ""},
        "sbc": {"latents": {"log_scales": latent}, "joint": {"verdict": "not uniform", "distance": 0.3}},
    }
    assert build_guide_verdict(checks)["status"] == status


def mixed_latent_model(support):
    """Sample a shared, a simplex, a discrete and a per-image latent, and no site named prototypes."""
    ones = support.loc.new_ones(3)
    pyro.sample("shared", dist.Normal(ones[0], 1))
    with pyro.plate("tasks", support.tasks, dim=-3):
        pyro.sample("kind", dist.Categorical(pyro.sample("mixing", dist.Dirichlet(3 * ones))))
        with pyro.plate("classes", support.ways, dim=-2):
            means = pyro.sample("means", dist.Normal(support.loc.new_zeros(LATENT_SIZE), 1).to_event(1))
            with pyro.plate("shots", support.shots, dim=-1):
                pyro.sample("weight", dist.LogNormal(ones[0], 0.5))
                pyro.sample("x", dist.Normal(means, support.var.sqrt()).to_event(1), obs=support.loc)


def test_checks_support_latents_of_any_name_and_support():
    tasks = create_synthetic_tasks(pm.StandardNormalPrior())
    pair = pm.PyroPair(mixed_latent_model, automatic=pm.AutomaticGuide(test_steps=10, particles=64))
    learner = build_vector_learner(LATENT_SIZE, program=pair)
    tasks = replace(tasks, learner=learner, weights=select_by_prefix("head", get_weights(learner)))
    result = run_guide_checks(tasks, simulations=40, warm_up=5, draws=10)
    assert (
        result["sbc"]["latents"].keys() == result["nuts"]["latents"].keys() == {"mixing", "weight", "means"}
    )
    assert result["sbc"]["verdict"] == "calibrated" and tasks.summed_out == ["kind"]
    assert diagnostics.contraction([tasks])["contraction"][0] > 0.99
    assert (
        build_model_verdict(
            {"predictive": diagnostics.predictive_check(tasks).summary(), "loo_refit": SKIPPED}
        )["status"]
        == "good"
    )
    assert len(diagnostics.plot_prototypes(tasks, "abcd").collections) == 4


def test_chance_level_loo_fails_model_verdict():
    """With a variance far above the real one, the classes that keep all their images always win."""
    tasks = create_synthetic_tasks(pm.StandardNormalPrior(100), shots=2)

    def build_verdict(tasks):
        result = diagnostics.refit_loo(tasks).summary() | {"query_accuracy": 0.88, "chance": 0.25}
        return build_model_verdict({"predictive": SKIPPED, "loo_refit": result})

    assert build_verdict(tasks)["status"] == "good"
    misspecified = build_verdict(replace_support(tasks, var=3000 * tasks.support.var))
    assert misspecified["status"] == "bad" and "query accuracy of 88%" in misspecified["answer"]


def test_imbalance_verdict_reports_substituted_classifier():
    parts = pm.StandardNormalPrior(), pm.ConjugateGuide(), pm.Generative()
    learner = pm.PrototypeLearner(
        pm.Conv4(8), *parts, embedding=pm.DirectionEmbedding(), inner=pm.InnerLoop(0)
    )
    learner.build(TOY_IMAGE_SHAPE)

    def build_verdict():
        return build_imbalance_verdict(
            diagnostics.unequal_shots_check(learner, create_toy_split(), 3, 20).summary()
        )

    learner.calibration = Calibration()
    raw_verdict = build_verdict()
    assert raw_verdict["status"] == "bad" and "two-covariance" not in raw_verdict["answer"]
    learner.calibration = Calibration(repairs_small_classes=True)
    substituted = build_verdict()
    assert substituted["status"] == "good" and "The method's classifier has" in substituted["answer"]
    assert "the two-covariance model replaces" in substituted["answer"]


@pytest.mark.parametrize(
    ("episodes", "logit_scale", "label_offset", "status", "reason"),
    [
        (600, 6.0, 0, "good", "Yes."),
        (40, 6.0, 0, "mixed", "increase --episodes"),
        (600, 0.3, 0, "bad", "too large"),
        (600, 6.0, 1, "bad", "below nominal"),
    ],
)
def test_prediction_set_verdict_judges_size_and_coverage(episodes, logit_scale, label_offset, status, reason):
    def sample_calibrated(count, seed):
        log_probs, _ = sample_predictions(1.0, count, seed)
        log_probs = (logit_scale / 2 * log_probs).log_softmax(-1)
        return log_probs, dist.Categorical(logits=log_probs).sample()

    torch.manual_seed(0)
    recalibration = diagnostics.Recalibration.fit(*sample_calibrated(episodes, 1))
    log_probs, labels = sample_calibrated(100, 2)
    sets = diagnostics.conformal_check(log_probs, (labels + label_offset) % 5, recalibration).summary()
    verdict = build_prediction_set_verdict({"conformal": SKIPPED, "recalibration_sets": sets}, ways=5)
    assert verdict["status"] == status and reason in verdict["answer"]
