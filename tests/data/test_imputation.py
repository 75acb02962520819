"""Imputation of extreme cells in data sets, support sets and queries."""

import numpy as np
import pandas as pd
import pytest
import torch

import ppl_meta as pm
from tests.data.feature_tables import corrupt, make_table


def make_task(shots=5, column_count=6):
    features, labels = make_table(5, 40, column_count)
    is_support = np.arange(len(labels)) % 40 < shots
    return features[is_support], labels[is_support], features[~is_support], labels[~is_support]


def assign_splits(labels):
    return np.array(["train", "train", "val", "test"])[labels % 4]


def train_learner(learner, features, labels, iterations=2):
    dataset = pm.dataset_from_features(features, labels, assign_splits(labels))
    return pm.meta_train(learner, dataset, iterations=iterations, validation_episodes=8, progress=False)


def compute_accuracy(posterior, queries, labels):
    return float((posterior.predict(queries).argmax(-1).numpy() == labels).mean())


def list_warnings(caplog):
    return [message for message in caplog.messages if message.startswith("Extreme cells")]


@pytest.fixture(scope="module")
def learner():
    return train_learner(pm.PrototypeLearner(), *make_table()).learner


@pytest.mark.parametrize("index", [3, (3, 2), 43, 63, (63, 2)])
def test_extreme_cells_in_any_split_keep_accuracy(learner, index, caplog):
    features, labels = make_table()
    clean = pm.dataset_from_features(features, labels, assign_splits(labels))
    run = train_learner(pm.PrototypeLearner(), corrupt(features, index), labels)
    expected = pm.evaluate(learner, clean.test, 100).accuracy
    assert expected > 0.9
    assert pm.evaluate(run.learner, run.dataset.test, 100).accuracy == pytest.approx(expected, abs=0.01)
    (warning,) = list_warnings(caplog)
    assert f"row {np.ravel(index)[0]}, " in warning


def test_warning_uses_the_names_of_rows_and_columns(learner, tmp_path, caplog):
    features, labels = make_table()
    frame = pd.DataFrame(corrupt(features, (7, 2)), [f"s{row}" for row in range(400)], [*"abcdef"])
    frame.assign(label=labels).to_csv(tmp_path / "table.csv", index=False)
    pm.dataset_from_features(frame, labels)
    pm.load_dataset(path=tmp_path / "table.csv")
    learner.adapt(frame[5:60], labels[5:60]).predict(frame[6:9])
    assert [message.split(": ")[-1] for message in list_warnings(caplog)] == [
        f"row {row}, column 'c' (-9999)." for row in ("s7", 9, "s7", "s7")
    ]


def test_only_training_cells_are_imputed_from_their_class():
    features, labels = make_table()
    corrupted = corrupt(features, ([0, 40, 60, 140], 1))
    dataset = pm.dataset_from_features(corrupted, labels, assign_splits(labels))
    assert float(dataset.train.images(0)[1]) == pytest.approx(np.median(features[1:20, 1]))
    column_median = np.median(np.delete(features[:, 1], [0, 40, 60, 140]))
    for split, label in [(dataset.val, "2"), (dataset.test, "3"), (dataset.test, "7")]:
        row = split.rows_of(split.classes.index(label))[0]
        assert float(split.images(row)[1]) == pytest.approx(column_median)


def test_fingerprint_from_before_imputation_identifies_the_data(monkeypatch):
    features, labels = make_table()
    corrupted = corrupt(features, [3, 63])
    dataset = pm.dataset_from_features(corrupted, labels, assign_splits(labels))
    monkeypatch.setattr("ppl_meta.data.features.find_extreme_cells", lambda *_: None)
    recorded, other = (
        pm.dataset_from_features(values, labels, assign_splits(labels)).fingerprint
        for values in (corrupted, features)
    )
    assert dataset.fingerprint != recorded
    assert dataset.was_recorded_as(recorded) and not dataset.was_recorded_as(other)


@pytest.mark.parametrize("value", [-9999, 1e6, -1e30])
@pytest.mark.parametrize("index", [7, (7, 2)])
@pytest.mark.parametrize("is_trained", [True, False])
def test_extreme_support_cells_keep_accuracy(learner, is_trained, index, value):
    learner = learner if is_trained else pm.EmpiricalBayes(pm.Features())
    support, labels, *queries = make_task(column_count=6 if is_trained else 32)
    corrupted = corrupt(support, index, value)
    is_valid = (corrupted == support).any(1)  # a wholly extreme row cannot be recovered
    expected = compute_accuracy(learner.adapt(support[is_valid], labels[is_valid]), *queries)
    assert compute_accuracy(learner.adapt(corrupted, labels), *queries) >= expected - 0.01 > 0.9
    assert (corrupted[index] == np.float32(value)).all()


def test_update_drops_an_extreme_row(learner, caplog):
    support, labels, queries, _ = make_task()
    posterior = learner.adapt(support, labels)
    updated = posterior.update(corrupt(queries[:3], 1), 0)
    torch.testing.assert_close(
        updated.predict(queries), posterior.update(queries[[0, 2]], 0).predict(queries)
    )
    assert "row 1, all columns" in list_warnings(caplog)[0]


@pytest.mark.parametrize("shots", [1, 5])
def test_extreme_query_is_classified_and_novel(shots):
    support, labels, queries, _ = make_task(shots, column_count=32)
    posterior = pm.EmpiricalBayes(pm.Features()).adapt(support, labels)
    expected, expected_novelty = posterior.predict_with_novelty(queries)
    actual, novelty = posterior.predict_with_novelty(corrupt(queries, ([0, 50], [1, 4]), [-9999, 1e6]))
    assert torch.equal(actual.argmax(1), expected.argmax(1))
    assert torch.equal(actual[51:], expected[51:]) and torch.equal(novelty[51:], expected_novelty[51:])
    assert novelty[[0, 50]].tolist() == [1, 1]


def test_padded_batch_is_imputed_after_loading(learner, tmp_path, caplog):
    support, labels, queries, _ = make_task()
    batch, mask = np.stack([support, support]), corrupt(np.ones((2, 25), bool), (1, 0), False)
    corrupted = corrupt(batch, (1, [0, 6], 2))
    pm.save_posterior(learner.adapt(corrupted, [labels, labels], mask), tmp_path / "batch.safetensors")
    assert list_warnings(caplog)[0].endswith("task 1 are treated as missing values: row 6, column 2 (-9999).")
    queries = np.stack([queries[::10]] * 2)
    actual = pm.load_posterior(tmp_path / "batch.safetensors").predict(corrupt(queries, (1, 0, 1)))
    imputed = corrupt(batch, (1, 6, 2), np.median(support[[5, 7, 8, 9], 2]))
    expected = learner.adapt(imputed, [labels, labels], mask).predict(queries)
    assert torch.equal(actual.argmax(-1), expected.argmax(-1))
    torch.testing.assert_close(actual[:, 1:], expected[:, 1:])


def test_extreme_held_out_cells_keep_the_conformal_threshold(learner):
    support, labels, queries, query_labels = make_task()
    posterior = learner.adapt(support, labels)
    expected, actual = (
        pm.at_error_rate(posterior, 0.02, values, query_labels).thresholds
        for values in (queries, corrupt(queries, (slice(0, None, 20), 1)))
    )
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0.1)
