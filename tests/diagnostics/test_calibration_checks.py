"""Each check passes calibrated predictions and flags miscalibrated ones."""

import math

import pytest
import torch
from scipy import stats
from torchmetrics.functional.classification import binary_auroc, multiclass_calibration_error

import ppl_meta as pm
from ppl_meta import diagnostics
from ppl_meta.acceleration.execution import Execution
from ppl_meta.data import EpisodeSampler
from ppl_meta.diagnostics.calibration_checks import compute_auroc, measure_error_rate_sets
from ppl_meta.diagnostics.predictions import Predictions
from ppl_meta.evaluation.episodes import map_adapted_episodes
from tests.diagnostics.factories import create_bayesian_learner, sample_predictions
from tests.helpers import CPU, build_float64_learner, create_generator, create_toy_split


@pytest.mark.parametrize(
    ("sharpness", "verdict"), [(1, "calibrated"), (2, "overconfident"), (0.5, "underconfident")]
)
def test_verdict_and_temperature_follow_logit_scale(sharpness, verdict):
    log_probs, labels = sample_predictions(sharpness)
    result = diagnostics.calibration_check(log_probs, labels)
    assert result["verdict"] == verdict
    assert (result["ece_equal_mass"]["value"] < 0.03) == (sharpness == 1)
    for name, norm in (("ece", "l1"), ("mce", "max")):
        expected = multiclass_calibration_error(log_probs.exp().flatten(0, 1), labels.flatten(), 5, norm=norm)
        assert result[name]["value"] == pytest.approx(float(expected), rel=1e-3)
    recalibration = diagnostics.Recalibration.fit(*sample_predictions(sharpness, 4000, seed=1))
    assert recalibration.temperature == pytest.approx(sharpness, rel=0.1)
    assert (
        diagnostics.calibration_check(recalibration.log_probs(log_probs), labels)["verdict"] == "calibrated"
    )


def test_small_calibrated_sample_passes_despite_noisy_ece():
    result = diagnostics.calibration_check(*sample_predictions(episodes=6))
    assert result["ece"]["value"] > 0.04 and result["verdict"] == "calibrated"


def test_calibration_error_intervals_contain_the_true_error():
    """The true errors of calibrated predictions are 0, which a percentile bootstrap would never include."""
    result = [diagnostics.calibration_check(*sample_predictions(episodes=30, seed=seed)) for seed in range(4)]
    for name in ("ece", "ece_equal_mass", "mce"):
        assert all(item[name]["low"] == 0 < item[name]["value"] < item[name]["high"] for item in result)
    assert diagnostics.calibration_check(*sample_predictions(3))["ece"]["low"] > 0.1


def test_error_rate_sets_match_at_error_rate():
    labels = torch.arange(3).repeat_interleave(16)
    points = torch.randn(3, 4, generator=create_generator(1))[labels] + torch.randn(
        48, 4, generator=create_generator(0)
    )
    posterior = pm.ProtoNet(pm.Features()).adapt(points[::16] + 0.5, labels[::16])
    is_held_out = torch.arange(48) % 16 < 8
    conformal = pm.at_error_rate(posterior, 0.2, points[is_held_out], labels[is_held_out])
    sets = conformal.predict_sets(2 * points[~is_held_out])

    def repeat_episode(queries):
        return Predictions(posterior.log_predict(queries).expand(2, -1, -1), labels.expand(2, -1))

    clean, shifted = repeat_episode(points), repeat_episode(2 * points)
    actual = measure_error_rate_sets(shifted, clean, 0.8)
    covered = sum(label in names for label, names in zip(labels[~is_held_out].tolist(), sets, strict=True))
    assert actual["coverage"]["value"] == pytest.approx(covered / 24)
    assert actual["set_size"]["value"] == pytest.approx(sum(map(len, sets)) / 24)
    assert 0 < actual["abstention"]["value"] < 1
    assert "need 34 held-out images" in measure_error_rate_sets(clean, clean, 0.99).not_applicable


def test_risk_coverage_matches_hand_computation():
    confidence = torch.tensor([[0.9, 0.6], [0.7, 0.8]])
    result = diagnostics.risk_coverage(
        torch.stack([confidence, 1 - confidence], -1).log(), torch.tensor([[0, 1], [0, 1]])
    )
    assert result.arrays["risk"].tolist() == pytest.approx([0, 1 / 2, 1 / 3, 2 / 4])


def test_auroc_matches_torchmetrics_with_ties():
    in_distribution, out_of_distribution = (
        (torch.randn(300, generator=create_generator(shift)) + shift).round() for shift in (0, 1)
    )
    expected = binary_auroc(
        torch.cat([in_distribution, out_of_distribution]).div(9).sigmoid(), torch.arange(600) >= 300
    )
    assert compute_auroc(in_distribution, out_of_distribution) == pytest.approx(float(expected), rel=1e-5)


def test_uncertainty_split_matches_entropies_of_posterior_draws():
    learner, split, shape = create_bayesian_learner(), create_toy_split(), pm.EpisodeShape(3, 1, 2)
    sampler = EpisodeSampler(split, shape, CPU, torch.float64)
    (probs,) = map_adapted_episodes(
        learner,
        sampler,
        4,
        0,
        lambda episode, state, _: learner.explain(state, episode.query, Execution()).draws.exp(),
    )
    mutual_information = stats.entropy(probs, probs.mean(0).expand_as(probs), axis=-1).mean()

    result = diagnostics.uncertainty_split(diagnostics.collect_predictions(learner, split, shape, 4)["clean"])
    assert result["data"]["value"] == pytest.approx(stats.entropy(probs, axis=-1).mean())
    assert result["model"]["value"] == pytest.approx(mutual_information) and mutual_information > 0.001
    assert result["total"]["value"] <= math.log(3)


def test_model_uncertainty_requires_random_prototypes():
    def split_uncertainty(learner):
        predictions = diagnostics.collect_predictions(
            learner, create_toy_split(), pm.EpisodeShape(3, 1, 2), 4
        )
        return diagnostics.uncertainty_split(predictions["clean"])

    assert split_uncertainty(create_bayesian_learner(guide=pm.PointMassGuide()))["model"]["value"] < 1e-9
    assert "does not use draws" in split_uncertainty(build_float64_learner()).not_applicable


def test_oracle_set_size_reaches_exactly_the_nominal_coverage():
    """Two of ten true classes are not the top class, so 90% coverage needs the threshold 0.3."""
    probabilities = torch.tensor([[0.9, 0.1]] * 5 + [[0.6, 0.4]] * 3 + [[0.7, 0.3], [0.8, 0.2]]).view(2, 5, 2)
    labels, recalibration = (
        torch.tensor([0] * 8 + [1, 1]).view(2, 5),
        diagnostics.Recalibration(1.0, 0.9, 0.0, 2),
    )
    result = diagnostics.conformal_check(probabilities.log(), labels, recalibration)
    assert (result["oracle_set_size"], result["set_size"]["value"]) == pytest.approx((1.4, 2))
