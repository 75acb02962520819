"""Fitting and interpolating the temperature and the novelty scale."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_meta as pm
from ppl_meta.calibration.temperature import Calibration, CalibrationKnot
from ppl_meta.training.calibration import fit_log_temperature, fit_novelty
from tests.calibration.helpers import sample_gaussian_classes
from tests.helpers import create_generator


def observe_with_large_noise(support):
    with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, dim=-2):
        prior = dist.Normal(torch.zeros_like(support.loc[0, 0, 0]), 1.0).to_event(1)
        prototypes = pyro.sample("prototypes", prior)
        with pyro.plate("shots", support.shots, dim=-1):
            pyro.sample("features", dist.Normal(prototypes, 20.0).to_event(1), obs=support.loc)


def test_fit_recovers_a_known_temperature():
    logits = 2 * torch.randn(40_000, 5, generator=create_generator(0)).double()
    labels = torch.multinomial(logits.softmax(-1), 1, generator=create_generator(1))[:, 0]
    log_probs = (7 * logits).log_softmax(-1).view(800, 50, 5)
    assert math.exp(fit_log_temperature(log_probs, labels.view(800, 50))) == pytest.approx(7, rel=0.04)


@pytest.mark.parametrize("episode_count", [2, 8, 40])
@pytest.mark.parametrize("accuracy", [0.5, 0.7])
def test_fit_rarely_raises_confidence_above_accuracy(accuracy, episode_count):
    """The raw probabilities are within 0.001 of 0.5, so every increase is the calibration's."""
    rng, confidences = create_generator(0), []
    for _ in range(60):
        log_probs = (1e-3 * torch.randn(episode_count, 12, 2, generator=rng).double()).log_softmax(-1)
        is_correct = torch.rand(episode_count, 12, generator=rng) < accuracy
        log_temperature = fit_log_temperature(
            log_probs, log_probs.argmax(-1).where(is_correct, log_probs.argmin(-1))
        )
        confidences.append(float((log_probs / math.exp(log_temperature)).softmax(-1).amax(-1).mean()))
        assert confidences[-1] <= max(float(is_correct.double().mean()), 0.501)
    assert np.mean(np.array(confidences) > accuracy + 0.01) <= 0.1
    assert episode_count < 40 or np.mean(confidences) > accuracy - 0.06


@pytest.mark.parametrize("episode_count", [2, 40])
def test_calibrated_confidence_of_a_diffuse_model_does_not_exceed_accuracy(episode_count):
    features = sample_gaussian_classes(1, 60, 12, between_fraction=0.3, size=6)[0, ..., :-1].flatten(0, 1)
    dataset = pm.dataset_from_features(features, np.arange(60).repeat(12))
    program, embedding = pm.PyroPair(observe_with_large_noise), pm.IdentityEmbedding()
    learner = pm.PrototypeLearner(program=program, embedding=embedding, inner=pm.InnerLoop(0))
    settings = {
        "ways": 2,
        "shots": 2,
        "queries": 2,
        "tasks": 2,
        "iterations": 1,
        "validation_episodes": episode_count,
    }
    pm.meta_train(learner, dataset, **settings, device="cpu", progress=False)
    tasks = sample_gaussian_classes(100, 2, 12, between_fraction=0.3, size=6, seed=1)[..., :-1].float()
    posterior = learner.adapt(tasks[:, :, :2].flatten(1, 2), [[0, 0, 1, 1]] * 100)
    calibrated, raw = (
        source.predict(tasks[:, :, 2:].flatten(1, 2)) for source in (posterior, posterior.raw())
    )
    accuracy = (calibrated.argmax(-1) == torch.arange(20) // 10).float().mean()
    assert raw.amax(-1).mean() < 0.52 and torch.equal(calibrated.argmax(-1), raw.argmax(-1))
    assert calibrated.amax(-1).mean() < accuracy + 0.03


def test_novelty_fit_recovers_log_odds_of_two_gaussians():
    is_new = torch.arange(6) == 5
    scores = 30 * (torch.randn(8000, 6, generator=create_generator(0)).double() + 2 * is_new)
    slope, shift = fit_novelty(scores - math.log(5), is_new, ways=5)
    assert (30 * slope, shift) == pytest.approx((2, -2), rel=0.05)


def test_interpolation_is_linear_in_inverse_shots():
    calibration = Calibration(
        by_shots=(CalibrationKnot(shots=1, log_temperature=3), CalibrationKnot(shots=4))
    )
    counts = torch.tensor([[1.0, 1], [2, 2], [1, 4], [4, 4], [50, 50]])
    assert calibration.interpolate_field(counts, "log_temperature").tolist() == pytest.approx(
        [3, 1, 1.5, 0, 0]
    )


def test_temperature_increases_with_class_imbalance():
    counts = torch.tensor([[3.0, 3], [100, 101], [1, 2], [1, 100]])
    actual = Calibration(log_unequal_temperature=2).compute_log_temperature(counts)
    assert actual[0] == 0 and actual.tolist() == pytest.approx([0, 0, 0.5, 0.99], abs=1e-3)
