"""The scikit-learn estimator, and the feature scaling that it shares with `EmpiricalBayes`."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from sklearn.datasets import load_iris, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import ppl_meta as pm
from ppl_meta.models.closed_form.isotropic import FeatureSummary, estimate_dimensions
from ppl_meta.models.closed_form.scaling import FeatureScaling
from ppl_meta.sklearn import FewShotClassifier, classifier
from ppl_meta.structures.episode import SupportImages
from tests.helpers import create_tiny_learner, write_class_directories

WINE, WINE_LABELS = load_wine(return_X_y=True)
ROWS = [0, 1, 2, 60, 61, 130]


def predict_wine(features=WINE, rows=ROWS, **arguments):
    return FewShotClassifier(**arguments).fit(features[rows], WINE_LABELS[rows]).predict_proba(features)


def sample_embeddings(rng, class_sizes, feature_count=64):
    """Return examples, their labels, 20 queries a class and their labels, from overlapping classes."""
    prototypes = 1 + 0.45 * rng.normal(size=(len(class_sizes), feature_count))
    labels, query_labels = (np.arange(len(class_sizes)).repeat(sizes) for sizes in (class_sizes, 20))
    return rng.normal(prototypes[labels]), labels, rng.normal(prototypes[query_labels]), query_labels


def test_passes_check_estimator():
    check_estimator(FewShotClassifier(), on_skip=None)


@pytest.mark.parametrize("class_sizes", [(1, 1, 1), (1, 3, 30)])
def test_probabilities_equal_empirical_bayes(class_sizes):
    examples, labels, queries, _ = sample_embeddings(np.random.default_rng(0), class_sizes)
    expected = pm.EmpiricalBayes(pm.Features()).adapt(examples, labels).predict(queries)
    actual = FewShotClassifier().fit(examples, labels).predict_proba(queries)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("load", [load_iris, load_wine])
@pytest.mark.parametrize("class_sizes", [(1, 1, 1), (1, 4, 20)])
def test_accuracy_and_nll_match_logistic_regression(load, class_sizes):
    (features, labels), rng, scores = load(return_X_y=True), np.random.default_rng(0), []
    models = FewShotClassifier(), make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    for _ in range(12):
        members = [rng.permutation(np.flatnonzero(labels == label)) for label in rng.permutation(3)]
        rows = np.concatenate([indices[:size] for indices, size in zip(members, class_sizes, strict=True)])
        query_rows = np.concatenate([indices[-25:] for indices in members])
        for model in models:
            probs = model.fit(features[rows], labels[rows]).predict_proba(features[query_rows])
            expected = labels[query_rows]
            scores.append((accuracy_score(expected, probs.argmax(1)), log_loss(expected, probs)))
    (accuracy, nll), (baseline_accuracy, baseline_nll) = np.reshape(scores, (-1, 2, 2)).mean(0)
    assert accuracy > baseline_accuracy - 0.03 and nll < baseline_nll + 0.03


def test_one_shot_class_keeps_its_recall_beside_larger_classes():
    rng, recalls = np.random.default_rng(0), []
    for _ in range(60):
        examples, labels, queries, _ = sample_embeddings(rng, (1, 10, 10, 10, 10))
        for rows in (np.unique(labels, return_index=True)[1], slice(None)):
            recalls.append(FewShotClassifier().fit(examples[rows], labels[rows]).predict(queries[:20]) == 0)
    balanced, unbalanced = np.reshape(recalls, (-1, 2, 20)).mean((0, 2))
    assert unbalanced > balanced - 0.05


def test_partial_fit_with_duplicates_equals_fit():
    model = FewShotClassifier()
    for row in [*ROWS[::-1], 0, 0]:
        model.partial_fit(WINE[[row]], WINE_LABELS[[row]])
    np.testing.assert_allclose(model.predict_proba(WINE), predict_wine())


def test_declared_class_without_examples_has_zero_probability():
    model = FewShotClassifier().partial_fit(WINE[ROWS], WINE_LABELS[ROWS], classes=[-1, 0, 1, 2])
    np.testing.assert_allclose(model.predict_proba(WINE), np.pad(predict_wine(), [(0, 0), (1, 0)]))


@pytest.mark.parametrize("scale", [1e-200, 1e-30, 1e30, 1e200])
def test_probabilities_are_invariant_to_scale(scale):
    np.testing.assert_allclose(predict_wine(scale * WINE), predict_wine(), atol=1e-6)


@pytest.mark.parametrize("feature_count", [8, 64])
@pytest.mark.parametrize("offset", [1e10, "one column"])
def test_large_offset_preserves_accuracy(feature_count, offset):
    examples, labels, queries, expected = sample_embeddings(np.random.default_rng(0), [20] * 5, feature_count)
    offset = 1e10 * np.eye(feature_count)[0] if offset == "one column" else offset
    accuracy = FewShotClassifier().fit(examples, labels).score(queries, expected)
    shifted = FewShotClassifier().fit(examples + offset, labels).score(queries + offset, expected)
    assert shifted > accuracy - 0.05


def test_constant_columns_are_ignored_in_queries():
    padded = np.pad(WINE, [(0, 0), (0, 100)], constant_values=0.1)
    model = FewShotClassifier().fit(padded[ROWS], WINE_LABELS[ROWS])
    probs = model.predict_proba(padded)
    np.testing.assert_allclose(model.predict_proba(np.pad(WINE, [(0, 0), (0, 100)])), probs)
    assert (probs.argmax(1) == predict_wine().argmax(1)).mean() > 0.97


def test_columns_are_standardised_only_if_their_scales_differ_widely():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(30)[None] % 3
    features = torch.randn(1, 30, 256, generator=generator, dtype=torch.float64)

    def compute_std_ratios(scales):
        """Return the ratio of the largest column's std to the median, before and after scaling."""
        scaled = features * scales
        gain = FeatureScaling.from_support(
            SupportImages.from_labels(scaled, labels, 3), is_embedding=False
        ).gain
        return [stds.max() / stds.median() for stds in (scaled.std(1), (scaled * gain).std(1))]

    log_scales = torch.randn(256, generator=generator)
    before, after = compute_std_ratios((0.2 * log_scales).exp())
    assert after > 0.95 * before
    for scales in ((3 * log_scales).exp(), 1 + 1e4 * torch.eye(256)[0]):
        before, after = compute_std_ratios(scales)
        assert before > 1000 and after < 10


@pytest.mark.parametrize("is_embedding", [False, True])
def test_padded_batch_equals_single_tasks(is_embedding):
    features = torch.from_numpy(np.stack([WINE[ROWS], WINE[ROWS][::-1] ** 2]))
    labels = torch.tensor([[0, 0, 0, 1, 1, 2], [2, 1, 0, 0, -1, -1]])

    def classify(task, count):
        tasks = SupportImages(
            features[task, :count], SupportImages.from_labels(features, labels, 3).slots[task]
        )
        return (
            FeatureSummary.from_support(tasks, is_embedding)
            .infer_predictive()
            .classify_features(1.1 * features[task])[0]
        )

    expected = torch.cat([classify(slice(0, 1), 6), classify(slice(1, 2), 4)])
    torch.testing.assert_close(classify(slice(None), 6), expected)


@pytest.mark.parametrize("shots", [1, 4])
def test_estimated_dimensions_follow_the_rank_of_the_features(shots):
    generator = torch.Generator().manual_seed(0)

    def estimate(rank):
        features = torch.randn(20, 8, shots, rank, generator=generator)
        features = features @ torch.randn(rank, 256, generator=generator)
        summary = FeatureSummary.from_support(SupportImages.from_class_major(features), is_embedding=True)
        return estimate_dimensions(summary.statistics, 35.0).mean()

    assert estimate(256) > 1.8 * estimate(4)


def test_identical_classes_are_equally_probable():
    model = FewShotClassifier().fit(np.ones((4, 3)), [0, 0, 1, 1])
    np.testing.assert_allclose(model.predict_proba(np.eye(3)), 0.5)


@pytest.mark.parametrize("rows", [[0], [0, 1, 2]])
def test_single_class_has_probability_one(rows):
    np.testing.assert_array_equal(predict_wine(rows=rows), np.ones((len(WINE), 1)))


def test_priors_follow_bayes_rule():
    equal, weights = predict_wine(), [3, 2, 1]
    for priors in ("empirical", weights):
        np.testing.assert_allclose(predict_wine(priors=priors), equal * weights / (equal @ weights)[:, None])
    with pytest.raises(ValueError, match="3 positive numbers"):
        predict_wine(priors=[1, 1])


def test_extreme_cells_are_imputed_and_logged(caplog):
    table = pd.DataFrame(WINE, columns=load_wine().feature_names)
    examples, labels, queries = table[::6].copy(), WINE_LABELS[::6], table[1::6].copy()
    expected = FewShotClassifier().fit(examples, labels).predict_proba(queries)
    examples.loc[12, "hue"] = queries.loc[7, "ash"] = -9999
    model = FewShotClassifier().fit(examples, labels)
    np.testing.assert_allclose(model.predict_proba(queries), expected, atol=0.1)
    assert "row 12, column 'hue'" in caplog.text and "row 7, column 'ash'" in caplog.text
    assert examples.loc[12, "hue"] == queries.loc[7, "ash"] == -9999
    incremental = FewShotClassifier().fit(examples[:3], labels[:3]).partial_fit(examples[3:], labels[3:])
    np.testing.assert_allclose(incremental.predict_proba(queries), model.predict_proba(queries))


def test_query_chunks_equal_one_batch(monkeypatch):
    expected = predict_wine()
    monkeypatch.setattr(classifier, "_MAX_CHUNK_ELEMENTS", 100)
    np.testing.assert_allclose(predict_wine(), expected)


def test_encoder_classifies_images(tmp_path, small_model):
    paths = sorted(write_class_directories(tmp_path, ["10", "2", "7"]).glob("*/*.png"))
    labels = np.array([int(path.parent.name) for path in paths])
    assert cross_val_score(FewShotClassifier(small_model[0]), paths, labels, cv=2).min() == 1


def test_run_classifies_with_its_posterior(tmp_path):
    paths = sorted(write_class_directories(tmp_path, ["10", "2", "7"]).glob("*/*.png"))
    labels = np.array([int(path.parent.name) for path in paths])
    learner = create_tiny_learner()
    learner.framing = pm.Framing(1, 16, 16)
    model = FewShotClassifier(run=learner).fit(paths[:6], labels[:6]).partial_fit(paths[6:], labels[6:])
    expected = learner.adapt(paths, labels).predict(paths)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).predict_proba(paths), expected, atol=1e-5)


def test_comparison_script_prints_table(tmp_path):
    import estimator

    rng, labels = np.random.default_rng(0), np.arange(150) % 15
    np.savez(tmp_path / "toy.npz", features=rng.normal(rng.normal(size=(15, 15))[labels], 0.1), labels=labels)
    result = CliRunner().invoke(estimator.main, [str(tmp_path / "toy.npz"), "--no-tables", "--tasks", "2"])
    assert "| toy | 1 to 5 | 100.0 |" in result.stdout
