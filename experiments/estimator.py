"""Compare FewShotClassifier with scikit-learn's nearest centroid, logistic regression and shrinkage LDA.

Each baseline runs on raw, standardised and unit-length features. Each row shows the best one, selected
separately for accuracy and for NLL. FEATURES are .npz files, whose test classes are used.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import torch
from sklearn import datasets
from sklearn.base import BaseEstimator
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

import ppl_meta as pm
from ppl_meta.sklearn import FewShotClassifier
from ppl_meta.studies import Script, difference

TOY_DATASETS = ("iris", "wine", "breast_cancer", "digits")
SHOTS = (1, 1), (2, 2), (5, 5), (20, 20), (1, 20)  # the minimum and the maximum
WAYS, QUERIES, MIN_QUERIES = 5, 15, 5
Classes = list[np.ndarray]


def build_baselines(ways: int) -> Iterator[tuple[str, BaseEstimator]]:
    """Yield named pipelines with equal class priors, as the queries are balanced."""
    priors = np.full(ways, 1 / ways)
    for scaling, steps in {"raw": [], "standardised": [StandardScaler()], "unit": [Normalizer()]}.items():
        yield f"centroid, {scaling}", make_pipeline(*steps, NearestCentroid())
        yield f"logistic, {scaling}", make_pipeline(*steps, LogisticRegression(class_weight="balanced"))
        yield f"LDA, {scaling}", make_pipeline(*steps, LinearDiscriminantAnalysis("lsqr", "auto", priors))


def sample_task(classes: Classes, shots: tuple[int, int], rng: np.random.Generator) -> list[np.ndarray]:
    """Return the support set, its labels, the queries and their labels. Class sizes are log-uniform."""
    shuffled = [rng.permutation(classes[index]) for index in rng.permutation(len(classes))[:WAYS]]
    min_size = min(map(len, shuffled))
    sizes = np.exp(rng.uniform(*np.log([shots[0], shots[1] + 1]), len(shuffled))).astype(int)
    sizes = sizes.clip(shots[0], min_size - MIN_QUERIES)
    queries = min(QUERIES, min_size - sizes.max())
    support = np.concatenate([rows[:size] for rows, size in zip(shuffled, sizes, strict=True)])
    labels = np.arange(len(shuffled))
    return [
        support,
        labels.repeat(sizes),
        np.concatenate([rows[-queries:] for rows in shuffled]),
        labels.repeat(queries),
    ]


def score_model(model: BaseEstimator, *arrays: np.ndarray) -> tuple[float, float]:
    """Return the accuracy and the NLL, or NaN if the model fails, as LDA does at one shot."""
    support, labels, queries, expected = arrays
    try:
        accuracy = model.fit(support, labels).score(queries, expected)
        return accuracy, -np.log(
            model.predict_proba(queries)[range(len(expected)), expected].clip(1e-15)
        ).mean()
    except (ValueError, np.linalg.LinAlgError):
        return np.nan, np.nan


def format_row(classes: Classes, shots: tuple[int, int], tasks: int, seed: int) -> list[str]:
    """Compare the estimator with the best baseline on `tasks` tasks of `classes`, as table cells."""
    rng, results = np.random.default_rng(seed), []
    models = {"estimator": FewShotClassifier(), **dict(build_baselines(min(WAYS, len(classes))))}
    for _ in range(tasks):
        arrays = sample_task(classes, shots, rng)
        results.append([score_model(model, *arrays) for model in models.values()])
    accuracy, nll = torch.tensor(results).permute(2, 1, 0)
    cells = []
    for values, sign, digits in ((100 * accuracy, 1, 1), (nll, -1, 3)):
        best = 1 + int((sign * values[1:].mean(1)).nan_to_num(-torch.inf).argmax())
        gain = difference(values[:1], values[best][None])
        cells += [
            f"{values[0].mean():.{digits}f}",
            f"{gain.value:+.{digits}f} ± {gain.ci95:.{digits}f}",
            [*models][best],
        ]
    return cells


def load_datasets(paths: tuple[Path, ...], tables: bool) -> Iterator[tuple[str, Classes]]:
    """Yield the name and per-class features of each of `paths`, and of the toy data sets if `tables`."""
    for path in paths:
        split = pm.load_dataset(path=path).test
        rows = map(split.rows_of, range(len(split.classes)))
        yield path.stem, [split.images(members).flatten(1).double().numpy() for members in rows]
    for name in TOY_DATASETS if tables else ():
        features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
        yield name.replace("_", " "), [features[labels == label] for label in np.unique(labels)]


@click.command(cls=Script, help=__doc__)
@click.argument("features", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--tables/--no-tables", default=True, help="Include scikit-learn's toy data sets.")
@click.option("--tasks", type=click.IntRange(2), default=100, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(features: tuple[Path, ...], tables: bool, tasks: int, seed: int) -> None:
    # The baselines warn about classes with one example.
    warnings.filterwarnings("ignore", module="sklearn|numpy")
    rows = []
    for name, classes in load_datasets(features, tables):
        max_shots = min(map(len, classes)) - MIN_QUERIES
        for low, high in SHOTS:
            shots = min(low, max_shots), min(high, max_shots)
            label = " to ".join(map(str, sorted({*shots})))
            rows.append([name, label, *format_row(classes, shots, tasks, seed)])
    paired_columns = "Difference", "Best baseline"
    header = "Data", "Shots", "Accuracy, %", *paired_columns, "NLL", *paired_columns
    click.echo(pm.studies.tables.Table(header, rows).markdown())


if __name__ == "__main__":
    main()
