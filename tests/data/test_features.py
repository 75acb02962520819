"""Training, evaluation and prediction on feature vectors."""

import json
from functools import partial

import numpy as np
import pytest
import torch

from ppl_meta import (
    ConjugateGuide,
    Conv4,
    Features,
    GaussianPrior,
    Generative,
    IdentityEmbedding,
    IncompatibleError,
    InnerLoop,
    InputError,
    Maml,
    ProtoNet,
    PrototypeLearner,
    RelationNet,
    dataset_from_features,
    evaluate,
    load_posterior,
    load_run,
    meta_train,
    save_posterior,
    train_method,
)
from ppl_meta.diagnostics import diagnose, nuts_check
from tests.helpers import TINY_TRAINING_SETTINGS, create_toy_dataset, invoke_cli

SETTINGS = {"iterations": 3, "validation_episodes": 8, "ways": 3, "queries": 2, "tasks": 2}


def make_blobs(feature_count=6, class_count=15, noise=0.3):
    """Return Gaussian clusters [row, feature] and their labels, with 8 to 14 rows in each class."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(class_count), 8 + np.arange(class_count) % 7)
    return rng.normal(size=(class_count, feature_count))[labels] + noise * rng.normal(
        size=(len(labels), feature_count)
    ), labels


def save_npz(path, features, labels, **arrays):
    np.savez(path, features=features, labels=labels, **arrays)
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("features")
    data = save_npz(directory / "all.npz", *make_blobs())
    return train_method(None, None, directory / "run", SETTINGS, data=data, device="cpu", progress=False)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e6, -3e6), (1, 1e12)])
def test_predictions_are_invariant_to_scale_and_offset(run, tmp_path, scale, offset):
    features, labels = make_blobs()
    transformed = features * scale + offset
    data = save_npz(tmp_path / "moved.npz", transformed, labels)
    train_method(None, None, tmp_path / "run", SETTINGS, data=data, device="cpu", progress=False)
    learner, rows = load_run(tmp_path / "run").learner, [0, 8, 9, 10, 17, 18]
    expected = run.learner.adapt(features[rows], labels[rows]).predict(features[:27])
    assert (expected.argmax(1).numpy() == labels[:27]).mean() > 0.9
    actual = learner.adapt(transformed[rows], labels[rows]).predict(transformed[:27])
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


def test_large_scale_noise_feature_does_not_dominate():
    features, labels = make_blobs()
    features = np.c_[features, 1e4 * np.random.default_rng(1).normal(size=len(labels)), np.ones(len(labels))]
    run = meta_train(
        ProtoNet(), dataset_from_features(features, labels), iterations=1, **TINY_TRAINING_SETTINGS
    )
    assert evaluate(run.learner, run.dataset.test, 40, shots=3).accuracy > 0.8


def test_identity_embedding_preserves_features():
    features, labels = make_blobs()
    features = (5 * features + 3).astype(np.float32)
    splits = np.array(["train", "val", "test"])[labels % 3]
    data = dataset_from_features(features, list(torch.tensor(labels)), splits)
    assert sorted(map(int, data.val.classes)) == [1, 4, 7, 10, 13]
    parts = {
        "prior": GaussianPrior(),
        "guide": ConjugateGuide(),
        "likelihood": Generative(),
        "inner": InnerLoop(steps=0),
    }
    learner = PrototypeLearner(embedding=IdentityEmbedding(2.25, learn=False), **parts)
    meta_train(learner, data, iterations=2, **TINY_TRAINING_SETTINGS)
    support = learner.embed_support(learner.adapt(features[[0, 8]], [0, 1]).state)
    assert torch.equal(support.loc[0, :, 0], torch.from_numpy(features[[0, 8]]))
    assert (support.var == 2.25).all()


@pytest.mark.parametrize("make_learner", [PrototypeLearner, lambda: Maml(inner=InnerLoop(1, 0.1))])
def test_traced_training_matches_eager_training(make_learner):
    data = dataset_from_features(make_blobs()[0].astype(np.float16), make_blobs()[1])
    eager, traced = (
        meta_train(make_learner(), data, iterations=2, execution=execution, **TINY_TRAINING_SETTINGS)
        for execution in ("eager", "traced")
    )
    assert traced.config.execution != eager.config.execution
    torch.testing.assert_close(traced.learner.state_dict(), eager.learner.state_dict(), atol=1e-4, rtol=1e-3)


def test_cli_evaluate_and_predict_match_python_api(run, tmp_path):
    features, labels = make_blobs()
    scores = json.loads(invoke_cli("evaluate", run.path, "--episodes", 20, "--json").stdout)
    assert scores["accuracy"] == pytest.approx(evaluate(run.learner, run.dataset.test, 20).accuracy)
    support = save_npz(tmp_path / "support.npz", features[:20], labels[:20].astype("S"))
    np.savez(tmp_path / "queries.npz", features=features[20:24])
    rows = json.loads(
        invoke_cli("predict", run.path, "--support", support, tmp_path / "queries.npz", "--json").stdout
    )
    posterior = run.learner.adapt(features[:20], labels[:20])
    save_posterior(posterior, tmp_path / "kept")
    expected = load_posterior(tmp_path / "kept").predict(features[20:24])
    torch.testing.assert_close(torch.tensor([[*row["probabilities"].values()] for row in rows]), expected)
    assert rows[3]["file"].endswith("queries.npz[3]") and rows[3]["label"] == "2"


def test_diagnose_accepts_feature_run(run, monkeypatch):
    # Convergence is not asserted here, so two short chains suffice.
    monkeypatch.setattr("ppl_meta.diagnostics.diagnosis.nuts_check", partial(nuts_check, chains=2, warm_up=2))
    assert set(diagnose(run, episodes=8, nuts_draws=10, ways=2).conditions) == {"clean", "noise"}


def test_mismatched_input_kind_raises(run):
    for learner in (RelationNet(), ProtoNet(Conv4())):
        with pytest.raises(IncompatibleError, match="vectors"):
            meta_train(learner, run.dataset, iterations=1, **TINY_TRAINING_SETTINGS)
    with pytest.raises(IncompatibleError, match="cannot take images"):
        meta_train(ProtoNet(Features()), create_toy_dataset(), iterations=1, **TINY_TRAINING_SETTINGS)
    with pytest.raises(InputError, match="takes vectors of 6 features, not images"):
        evaluate(run.learner, create_toy_dataset().test)
    with pytest.raises(InputError, match=r"takes vectors of 6 features; got \[2, 5\]"):
        run.learner.adapt(np.ones((2, 5)), [0, 1])


@pytest.mark.parametrize(("feature_count", "offset"), [(32, 0), (32, 1e4), (6, 0), (6, 1e4)])
def test_predict_classifies_features_without_run(feature_count, offset, tmp_path):
    features, labels = make_blobs(feature_count=feature_count)
    support = save_npz(tmp_path / "support.npz", features[:20] + offset, labels[:20])
    np.savez(tmp_path / "queries.npz", features=features[:27] + offset)
    result = invoke_cli(
        "predict", "--encoder", "features", "--support", support, tmp_path / "queries.npz", "--json"
    )
    assert [int(row["label"]) for row in json.loads(result.stdout)] == [*labels[:27]]
