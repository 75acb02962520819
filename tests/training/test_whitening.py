"""The whitened embedding, and the training of the two-covariance model on fixed features."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ppl_meta as pm
from ppl_meta.training.methods import get_method_settings
from tests.helpers import assert_identical, create_toy_dataset

SETTINGS = {"iterations": 2, "ways": 3, "queries": 2, "tasks": 2, "validation_episodes": 8}


def create_dataset(feature_count, class_count=24, rows_per_class=12, noise_scale=0.6):
    """Return classes whose noise is mostly along three directions that are not coordinate axes."""
    rng, labels = np.random.default_rng(0), np.arange(class_count).repeat(rows_per_class)
    noise = rng.normal(size=(len(labels), feature_count))
    noise += 3 * rng.normal(size=(len(labels), 3)) @ rng.normal(size=(3, feature_count))
    features = rng.normal(size=(class_count, feature_count))[labels] + noise_scale * noise
    splits = np.array(["train", "train", "val", "test"])[labels % 4]
    return features.astype(np.float32), labels, splits


def train_on_features(directory, arrays, changes=None, method=None, **options):
    np.savez(directory / "features.npz", **dict(zip(("features", "labels", "split"), arrays, strict=True)))
    options = {"data": directory / "features.npz", "device": "cpu", "progress": False} | options
    return pm.train_method(method, None, directory / "run", SETTINGS | (changes or {}), **options)


def assert_is_shrunk(actual, empirical, projector):
    """Assert that `actual` lies between a multiple of I and `empirical`, made isotropic off the subspace."""
    identity, inside = np.eye(len(actual)), projector @ empirical @ projector
    outside_variance = np.trace(empirical - inside) / max(1, np.trace(identity - projector))
    isotropic = identity * np.trace(empirical) / len(actual)
    deviation = inside + outside_variance * (identity - projector) - isotropic
    weight = ((actual - isotropic) * deviation).sum() / np.square(deviation).sum()
    assert 0.005 < weight < 1
    np.testing.assert_allclose(actual, isotropic + weight * deviation, atol=1e-7 * np.abs(actual).max())


@pytest.mark.parametrize(("feature_count", "rank"), [(10, 512), (10, 9), (30, 6), (200, 150)])
def test_whitening_is_invertible_and_diagonalises_the_shrunk_covariances(feature_count, rank):
    """The last case has fewer training rows than `rank`."""
    dataset = pm.dataset_from_features(*create_dataset(feature_count))
    learner = pm.PrototypeLearner(
        prior=pm.TwoCovariancePrior(), embedding=pm.WhitenedEmbedding(rank)
    ).double()
    pm.meta_train(learner, dataset, **SETTINGS, calibrate=False, device="cpu", progress=False)
    whitening = learner.head.embedding.whitening
    rows = (
        whitening.standardize_features(dataset.train.pixels.images.flatten(1).double())
        .view(12, 12, -1)
        .numpy()
    )
    residuals = (rows - rows.mean(1, keepdims=True)).reshape(144, -1)
    within, between = residuals.T @ residuals / (144 - 12), np.cov(rows.mean(1).T)

    matrix = whitening.rotate_features(torch.eye(feature_count).double()).numpy()
    assert np.linalg.cond(matrix) < 1e3
    inverse, basis = np.linalg.inv(matrix), whitening.basis.numpy()
    projector = basis @ np.linalg.pinv(basis)
    assert_is_shrunk(inverse.T @ inverse, within, projector)
    assert_is_shrunk(inverse.T * whitening.between.numpy() @ inverse, between, projector)
    principal_variance = np.linalg.eigvalsh(within + between)[-rank:].sum()
    assert np.trace(projector @ (within + between)) > 0.97 * principal_variance


@pytest.mark.slow
@pytest.mark.parametrize(("feature_count", "rank"), [(1600, 512), (65_536, 8)])
def test_wide_features_train_and_predict(feature_count, rank, tmp_path):
    arrays = create_dataset(feature_count, class_count=12, rows_per_class=4, noise_scale=1.0)
    changes = {"embedding": {"rank": rank}, "iterations": 1, "tasks": 1, "most_shots": 2}
    run = train_on_features(tmp_path, arrays, changes | {"validation_episodes": 2}, calibrate=False)
    assert run.history[-1]["skipped"] == 0
    assert sum(value.numel() for value in run.learner.state_dict().values()) < 3 * (rank + 8) * feature_count
    assert pm.evaluate(run.learner, run.dataset.test, 4).accuracy > 0.9


@pytest.fixture(scope="module")
def arrays():
    return create_dataset(24)


@pytest.fixture(scope="module")
def run(arrays, tmp_path_factory):
    return train_on_features(tmp_path_factory.mktemp("default"), arrays, {"embedding": {"rank": 16}})


def test_default_model_beats_the_nearest_mean_under_correlated_noise(run):
    nearest_mean = pm.ProtoNet(pm.Features())
    actual, baseline = (
        pm.evaluate(learner, run.dataset.test, 50, ways=5, shots=1, queries=4).accuracy
        for learner in (run.learner, nearest_mean)
    )
    assert run.learner.is_two_covariance and actual > 0.9 > baseline + 0.2


def test_run_and_posterior_reload_with_identical_predictions(run, arrays, tmp_path):
    (features, labels, _), rows = arrays, [36, 84, 85, 86, 132, 133]
    posterior = run.learner.adapt(features[rows], labels[rows])
    pm.save_posterior(posterior, tmp_path / "posterior")
    loaded_posterior = pm.load_posterior(tmp_path / "posterior", device="cpu")
    from_loaded_run = pm.load_run(run.path, device="cpu").learner.adapt(features[rows], labels[rows])
    for other in (loaded_posterior, from_loaded_run):
        assert other.classifier == "method"
        assert_identical(other.predict_with_novelty(features), posterior.predict_with_novelty(features))
    expected = run.learner.adapt(features[[*rows, 180]], labels[[*rows, 180]]).predict(features)
    assert_close(loaded_posterior.update(features[[180]], labels[[180]]).predict(features), expected)


def test_resuming_equals_uninterrupted_training(arrays, tmp_path):
    (tmp_path / "resumed").mkdir()
    changes = {"iterations": 3, "schedule": "constant"}
    expected = train_on_features(tmp_path, arrays, changes, calibrate=False)
    path = train_on_features(tmp_path / "resumed", arrays, changes | {"iterations": 2}, calibrate=False).path
    options = {"resume": True, "calibrate": False, "device": "cpu", "progress": False}
    actual = pm.train_method(None, None, path, {"iterations": 3}, **options)
    assert actual.history[-1]["val_nll"] == pytest.approx(expected.history[-1]["val_nll"], rel=1e-5)


@pytest.mark.parametrize(
    "parts",
    [
        {"prior": "hierarchical"},
        {"prior": "wishart"},
        *({"likelihood": name, "guide": {"steps": 1}} for name in ("student-t", "von-mises-fisher")),
    ],
    ids=["hierarchical", "wishart", "student-t", "von-mises-fisher"],
)
def test_other_parts_start_from_the_whitened_features(parts, arrays, tmp_path):
    run = train_on_features(tmp_path, arrays, parts | {"validation_episodes": 2}, calibrate=False)
    assert isinstance(run.learner.head.embedding, pm.WhitenedEmbedding) and not run.learner.is_two_covariance
    assert pm.evaluate(run.learner, run.dataset.test, 10, ways=5, shots=1, queries=4).accuracy > 0.85


def test_frozen_pretrained_encoder_defaults_to_the_two_covariance_model(small_model):
    options = {"device": "cpu", "progress": False, "calibrate": False}
    run = pm.train_method(None, create_toy_dataset(), None, SETTINGS | {"encoder": small_model[0]}, **options)
    assert run.learner.is_two_covariance and run.learner.head.embedding.between.std() > 0
    assert pm.evaluate(run.learner, run.dataset.test, 10).accuracy > 0.9
    fine_tuned = {"encoder": {"name": small_model[0], "train": "4.*"}}
    assert get_method_settings("joint-prototypes", "own", fine_tuned)["embedding"]["name"] == "direction"


@pytest.mark.parametrize("method", [None, "bayes-prototypes"])
@pytest.mark.parametrize(("scale", "offset"), [(0.1, 1.0), (0.1, 0.0), (1.0, 3.0), (10.0, 0.0)])
def test_unseen_class_is_novel_at_one_shot_under_distribution_shift(
    get_isotropic_learner, method, scale, offset
):
    features = offset + scale * create_isotropic_classes(60, seed=1).reshape(10, 6, 12, -1)
    posterior = get_isotropic_learner(method).adapt(features[:, :5, 0], np.tile(np.arange(5), (10, 1)))
    _, novelty = posterior.predict_with_novelty(features[:, 5])
    assert novelty.mean() >= 1 / 6


def create_isotropic_classes(class_count, seed):
    """Return features [class, 12, 32]."""
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(class_count, 1, 32)) + 0.4 * rng.normal(size=(class_count, 12, 32))).astype("f4")


@pytest.fixture(scope="module")
def get_isotropic_learner():
    dataset = pm.dataset_from_features(
        create_isotropic_classes(50, 0).reshape(600, -1), np.arange(50).repeat(12)
    )
    learners, settings = {}, {"iterations": 10, "tasks": 2, "validation_episodes": 30}

    def get_learner(method):
        if method not in learners:
            learners[method] = pm.train_method(
                method, dataset, None, settings, device="cpu", progress=False
            ).learner
        return learners[method]

    return get_learner
