"""Synthetic feature tables."""

import numpy as np


def make_table(class_count=20, rows_per_class=20, column_count=6, seed=0):
    generator, labels = np.random.default_rng(seed), np.repeat(range(class_count), rows_per_class)
    prototypes = generator.normal(size=(class_count, column_count))
    return (prototypes[labels] + 0.3 * generator.normal(size=(len(labels), column_count))).astype(
        "f4"
    ), labels


def corrupt(values, index, value=-9999):
    corrupted = values.copy()
    corrupted[index] = value
    return corrupted
