"""Compare models with the Gaussian model on four kinds of task that violate its assumptions, as CSV.

FEATURES is an .npz file with `features`, `labels` and `split`. All the models share one embedding, which is
trained under the Gaussian model, and see the same tasks. Every prediction is inductive.
"""

import csv
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch
from scipy import stats
from torch import Tensor

import ppl_meta as pm
from ppl_meta.studies import Script

QUERIES, TASK_CHUNK_SIZE = 6, 25


class Scenario(NamedTuple):
    """A distribution of tasks, and the models to compare with the Gaussian model on it.

    Attributes:
        models: A factory for the parts of each model, by name.
        ways: The number of classes.
        shots: The number of labeled images per source class.
        merged_count: The number of source classes that form one class.
        label_noise: The fraction of the support labels that are wrong.
        unlabeled_count: The number of unlabeled support images per source class.
    """

    models: dict[str, Callable[[], dict[str, Any]]]
    ways: int = 5
    shots: int = 1
    merged_count: int = 1
    label_noise: float = 0.0
    unlabeled_count: int = 0


SCENARIOS = {
    "20% wrong labels": Scenario(
        {
            "student-t": lambda: {"likelihood": pm.StudentT()},
            "mislabelled": lambda: {"likelihood": pm.Mislabelled(0.2)},
        },
        shots=5,
        label_noise=0.2,
    ),
    "merged classes": Scenario(
        {"several-prototypes": lambda: {"likelihood": pm.SeveralPrototypes(3)}}, shots=5, merged_count=3
    ),
    "unlabelled images": Scenario(
        {"semi-supervised": lambda: {"likelihood": pm.SemiSupervised()}}, unlabeled_count=15
    ),
    "20 shots": Scenario({"wishart": lambda: {"prior": pm.WishartPrior(df=300)}}, ways=15, shots=20),
}


def load_pca_features(path: Path, dimensions: int) -> pm.Dataset:
    """Load the features in `path`, projected onto the top `dimensions` principal axes of the train split."""
    with np.load(path) as arrays:
        features, labels, splits = arrays["features"], arrays["labels"], arrays["split"]
    centered = features - features[splits == "train"].mean(0)
    axes = np.linalg.svd(centered[splits == "train"], full_matrices=False)[2][:dimensions]
    return pm.dataset_from_features(centered @ axes.T, labels, splits)


def train_learner(
    dataset: pm.Dataset, parts: dict[str, Any], base_learner: pm.Learner | None, **budget: Any
) -> pm.Learner:
    """Train a model of `parts` on `dataset`. If `base_learner` is given, copy and freeze its embedding."""
    learner = pm.PrototypeLearner(
        embedding=pm.ScaledEmbedding(),
        inner=pm.InnerLoop(0),
        outer=pm.OuterObjective(support_elbo=0.01),
        **parts,
    ).build(dataset.train.image_shape)
    if base_learner is not None:
        state = {name: value for name, value in base_learner.state_dict().items() if ".program." not in name}
        learner.load_state_dict(state, strict=False)
        learner.head.embedding.requires_grad_(False)
    settings = {
        "queries": 5,
        "validation_episodes": 2,
        "validate_every": budget["iterations"],
        "calibrate": False,
    }
    return pm.meta_train(learner, dataset, progress=False, **settings, **budget).learner


def sample_tasks(split: pm.Split, scenario: Scenario, task_count: int) -> Iterator[tuple[Tensor, ...]]:
    """Yield `task_count` tasks of `split`, in batches of support features and labels, and query ones."""
    rng, support_size = np.random.default_rng(0), scenario.shots + scenario.unlabeled_count
    class_labels = np.arange(scenario.ways).repeat(scenario.merged_count)
    noisy_count = round(scenario.label_noise * scenario.shots)  # per class, so each keeps correct labels

    def sample_task() -> tuple[np.ndarray, ...]:
        classes = rng.permutation(len(split.classes))[: len(class_labels)]
        rows = np.array(
            [rng.permutation(split.rows_of(index))[: support_size + QUERIES] for index in classes]
        )
        labels = np.where(np.arange(support_size) < scenario.shots, class_labels[:, None], -1)
        offsets = rng.integers(1, scenario.ways, (len(class_labels), noisy_count))
        labels[:, :noisy_count] = (labels[:, :noisy_count] + offsets) % scenario.ways
        support_rows, query_rows = rows[:, :support_size].ravel(), rows[:, support_size:].ravel()
        return support_rows, labels.ravel(), query_rows, class_labels.repeat(QUERIES)

    for start in range(0, task_count, TASK_CHUNK_SIZE):
        batch = [sample_task() for _ in range(min(TASK_CHUNK_SIZE, task_count - start))]
        support_rows, labels, query_rows, query_labels = (
            torch.from_numpy(np.stack(arrays)) for arrays in zip(*batch, strict=True)
        )
        yield split.images(support_rows).flatten(2), labels, split.images(query_rows).flatten(2), query_labels


def measure_accuracies(
    learner: pm.Learner, split: pm.Split, scenario: Scenario, task_count: int
) -> np.ndarray:
    """Return the accuracy of `learner` in percent on each of `task_count` tasks of `scenario`."""
    accuracies = []
    for support, labels, queries, query_labels in sample_tasks(split, scenario, task_count):
        posterior = learner.adapt(support, labels, mask=None if learner.reads_unlabelled else labels >= 0)
        predictions = posterior.raw().log_predict(queries).cpu().argmax(-1)
        accuracies.append((predictions == query_labels).double().mean(1))
    return 100 * torch.cat(accuracies).numpy()


def summarize_scores(column: str, values: np.ndarray) -> dict[str, float]:
    """Return the mean of `values` under `column`, and the half-width of its 95% Student-t interval."""
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return {column: round(float(values.mean()), 2), f"{column}_ci95": round(float(half_width), 2)}


@click.command(cls=Script, help=__doc__)
@click.argument("features", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--split", type=click.Choice(["val", "test"]), default="test", show_default=True)
@click.option("--tasks", "task_count", type=click.IntRange(2), default=300, show_default=True)
@click.option("--dimensions", type=click.IntRange(2), default=64, show_default=True)
@click.option(
    "--iterations", type=click.IntRange(1), default=600, show_default=True, help="Updates per model."
)
@click.option("--kind", "kinds", type=click.Choice(list(SCENARIOS)), multiple=True, help="[default: all]")
def main(
    features: Path, split: str, task_count: int, dimensions: int, iterations: int, kinds: tuple[str, ...]
) -> None:
    logging.getLogger("ppl_meta").setLevel(logging.WARNING)
    dataset = load_pca_features(features, dimensions)
    gaussian_parts = {
        "prior": pm.GaussianPrior(),
        "guide": pm.ConjugateGuide(),
        "likelihood": pm.Generative(),
    }
    base_learner = train_learner(
        dataset, gaussian_parts, None, iterations=iterations, most_shots=5, learning_rate=3e-3
    )

    def evaluate_model(parts: dict[str, Any], scenario: Scenario) -> np.ndarray:
        budget = {"iterations": iterations, "shots": scenario.shots, "learning_rate": 0.01, "tasks": 2}
        learner = train_learner(dataset, parts, base_learner, **budget)
        return measure_accuracies(learner, dataset.split(split), scenario, task_count)

    columns = ["kind", "model", "accuracy", "accuracy_ci95", "gaussian", "gaussian_ci95", "gain", "gain_ci95"]
    writer = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
    writer.writeheader()
    for kind in kinds or SCENARIOS:
        baseline = evaluate_model(gaussian_parts, SCENARIOS[kind])
        for model, create_parts in SCENARIOS[kind].models.items():
            accuracies = evaluate_model(create_parts(), SCENARIOS[kind])
            writer.writerow(
                {"kind": kind, "model": model}
                | summarize_scores("accuracy", accuracies)
                | summarize_scores("gaussian", baseline)
                | summarize_scores("gain", accuracies - baseline)
            )
            sys.stdout.flush()


if __name__ == "__main__":
    main()
