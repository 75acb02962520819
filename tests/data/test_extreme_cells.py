"""Detection of missing-value codes and gross errors in feature tables."""

import numpy as np
import pytest
from sklearn import datasets

from ppl_meta.data.extreme_cells import find_extreme_cells, find_extreme_queries
from ppl_meta.data.imputation import TableNames, impute_table
from tests.data.feature_tables import corrupt, make_table


@pytest.mark.parametrize("seed", range(40))
def test_detected_cells_equal_injected_cells(seed):
    generator = np.random.default_rng(seed)
    features, labels = make_table(5, generator.choice([4, 10, 200]), generator.choice([7, 64]), seed)
    features *= 10 ** generator.uniform(-2, 1, features.shape[1]) * generator.choice([1e-6, 1, 1e6])
    expected = np.zeros(features.shape, bool)
    expected[generator.choice(len(labels), 2), generator.choice(features.shape[1], 2)] = True
    magnitudes = np.abs(features).max() * 10 ** generator.uniform(3, 9, features.shape)
    corrupted = np.where(expected, generator.choice([-1, 1], features.shape) * magnitudes, features)
    assert np.array_equal(find_extreme_cells(corrupted, labels), expected)
    assert np.array_equal(find_extreme_queries(corrupted, features), expected)
    for row in np.flatnonzero(expected.any(1)):
        assert np.array_equal(find_extreme_queries(corrupted[[row]], features), expected[[row]])


def test_sentinels_are_detected_when_frequent_and_in_two_row_table():
    features, labels = make_table()
    corrupted = corrupt(features, (np.arange(400) % 5 < 3, 2), -999)
    assert np.array_equal(find_extreme_cells(corrupted, labels), corrupted == -999)
    corrupted = corrupt(features[[0, 20]], (1, 2))
    assert np.array_equal(find_extreme_cells(corrupted, np.arange(2)), corrupted == -9999)


def make_legitimate_table(name):
    if hasattr(datasets, name):
        return getattr(datasets, name)(return_X_y=True)
    features, labels = make_table(10, 50, 256 if name == "sparse" else 6)
    return {
        "sparse": np.maximum(features - 1, 0),
        "lognormal": np.exp(features),
        "indicator": np.column_stack([features / 100, np.arange(500) % 97 == 0]),
        "prices": np.column_stack([features, np.resize([199, 299, 499, 599, 999], 500)]),
    }[name], labels


@pytest.mark.parametrize(
    "name",
    [
        "load_iris",
        "load_wine",
        "load_breast_cancer",
        "load_digits",
        "sparse",
        "lognormal",
        "indicator",
        "prices",
    ],
)
def test_valid_tables_are_unchanged(name):
    features, labels = make_legitimate_table(name)
    generator, names = np.random.default_rng(0), TableNames(name)
    assert impute_table(features, names, labels).values is features
    for shots in [1, 2, 5] * 5:
        rows = np.concatenate(
            [generator.choice(np.flatnonzero(labels == label), shots, False) for label in set(labels)]
        )
        assert impute_table(features[rows], names, labels[rows]).mask is None
        assert impute_table(features, names, reference=features[rows]).mask is None


def test_distant_class_is_unchanged():
    features, labels = make_table()
    features[labels == 3, 2] += 1e4
    assert find_extreme_cells(features, labels) is None
    features[60, 2] = -500
    assert find_extreme_cells(features[:61], labels[:61] // 3) is None  # the only row of the second class
    assert find_extreme_cells(features[:61], labels[:61] % 3) is not None
