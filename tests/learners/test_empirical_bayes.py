"""`EmpiricalBayes`: its Pyro program and its predictions."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.diagnostics import FrozenTasks, to_arviz
from ppl_meta.utils import metrics
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    assert_identical,
    create_generator,
    create_toy_dataset,
    create_toy_split,
    get_cli_error,
    invoke_cli,
)


def sample_class_features(class_count, class_size):
    rng = create_generator(0)
    return torch.randn(class_count, 1, 24, generator=rng) + torch.randn(
        class_count, class_size, 24, generator=rng
    )


def test_diagnosed_program_matches_predict_on_unequal_classes():
    points, sizes = sample_class_features(4, 30), [1, 10, 3, 6]
    support = torch.cat([rows[:size] for rows, size in zip(points, sizes, strict=True)])
    posterior = pm.EmpiricalBayes(pm.Features()).adapt(support, np.repeat(range(4), sizes))
    tasks, queries = FrozenTasks.of(posterior), points[:, 10:].flatten(0, 1)
    actual = tasks.classify(tasks.embed(posterior, posterior.batched(queries)))[0]
    np.testing.assert_allclose(actual.exp(), posterior.predict(queries), atol=1e-4)
    exported = to_arviz(posterior, queries, draws=2)["predictions"]["probabilities"][0, 0, 0]
    np.testing.assert_allclose(exported, posterior.predict(queries), atol=1e-4)


def test_diagnose_accepts_an_encoder_without_a_run(tmp_path):
    np.savez(
        tmp_path / "data.npz",
        features=sample_class_features(30, 8).flatten(0, 1),
        labels=np.repeat(range(30), 8),
    )
    command = "diagnose", "--encoder", "features", "--data", tmp_path / "data.npz", "--ways", 3
    assert "--out" in get_cli_error(*command)
    invoke_cli(*command, "--out", tmp_path, "--episodes", 4, "--nuts-draws", 10)
    checks = json.loads((tmp_path / "summary.json").read_text())["posterior"]
    assert checks["importance"]["exact"] and 0.89 < checks["sbc"]["coverage_90"] < 0.94
    assert (tmp_path / "posterior.nc").exists() and "<h2>Training" not in (
        tmp_path / "report.html"
    ).read_text()


@pytest.fixture
def predict_from_features(small_model):
    def predict(support, labels, queries, **settings):
        learner = pm.EmpiricalBayes(pm.Pretrained(small_model[0]), **settings).build((3, 16, 16)).double()
        state = learner.adapt_to_features(support, labels).state
        return state, learner.explain(state, queries[None], Execution())

    return predict


def test_empirical_bayes_is_calibrated_on_directions(predict_from_features):
    rng, size, shots = np.random.default_rng(0), 48, [1, 2, 4, 12] * 25
    prototypes = stats.vonmises_fisher(np.eye(size)[0], 30).rvs(len(shots), rng)
    images = [
        torch.from_numpy(stats.vonmises_fisher(prototype, 45).rvs(count + 30, rng))
        for prototype, count in zip(prototypes, shots, strict=True)
    ]
    support, queries = (
        torch.cat([class_images[30:] for class_images in images]),
        torch.cat([class_images[:30] for class_images in images]),
    )
    _, prediction = predict_from_features(support, np.repeat(range(100), shots), queries, dimensions=size)
    assert (
        metrics.compute_reliability_bins(prediction.log_probs[0], torch.arange(100).repeat_interleave(30)).ece
        < 0.05
    )


def test_class_share_determines_the_between_class_fraction_only_at_one_shot():
    rng = np.random.default_rng(0)
    features = 0.3**0.5 * rng.normal(size=(20, 10, 1, 24)) + 0.7**0.5 * rng.normal(size=(20, 10, 11, 24))

    def infer_fraction_and_confidence(class_share, shots):
        learner = pm.EmpiricalBayes(pm.Features(), class_share).build((24, 1, 1))
        labels = np.tile(np.arange(10).repeat(shots), (20, 1))
        posterior = learner.adapt(features[:, :, :shots].reshape(20, -1, 24), labels)
        log_ratio = learner.prepared(posterior.state).predictive.predictive.log_scales[:, 1].mean()
        fraction = (log_ratio + torch.tensor(class_share).logit()).sigmoid()
        return float(fraction), float(posterior.predict(features[:, :, -1]).amax(-1).mean())

    fractions, confidences = zip(
        *(infer_fraction_and_confidence(value, 1) for value in (0.1, 0.3, 0.6)), strict=True
    )
    assert fractions == pytest.approx((0.1, 0.3, 0.6), abs=0.03)
    assert confidences[0] + 0.05 < confidences[1] < confidences[2] - 0.05
    assert [infer_fraction_and_confidence(value, 10)[0] for value in (0.1, 0.6)] == pytest.approx(
        [0.3] * 2, abs=0.05
    )


@pytest.mark.parametrize("case", ["one shot", "duplicates", "all identical", "opposite", "blank"])
def test_empirical_bayes_is_finite_on_degenerate_support_sets(case, predict_from_features):
    first, second = F.normalize(
        1 + torch.randn(2, 48, generator=torch.Generator().manual_seed(0)).double(), dim=-1
    )
    rows = {
        "one shot": [first, second],
        "duplicates": [first, first, second, second],
        "all identical": [first, first],
        "opposite": [first, -first],
        "blank": [first, 0 * first],
    }[case]
    _, prediction = predict_from_features(
        torch.stack(rows), np.repeat([0, 1], len(rows) // 2), torch.stack([first, first + rows[-1]])
    )
    assert prediction.log_probs.isfinite().all() and prediction.novelty.isfinite().all()
    first_prob, midpoint_prob = prediction.log_probs[0, :, 0].exp().tolist()
    assert first_prob == pytest.approx(0.5) if case == "all identical" else first_prob > 0.9
    assert case == "blank" or midpoint_prob == pytest.approx(0.5)


def test_empirical_bayes_supports_evaluation_and_rejects_training(small_model):
    learner = pm.EmpiricalBayes(pm.Pretrained(small_model[0]))
    result = pm.evaluate(learner, create_toy_split(), 10, shots=2)
    assert result.accuracy > 0.9
    assert_identical(pm.evaluate(learner, create_toy_split(), 10, shots=2).log_probs, result.log_probs)
    with pytest.raises(pm.IncompatibleError, match="nothing to train"):
        pm.meta_train(learner, create_toy_dataset(), **TINY_TRAINING_SETTINGS)
