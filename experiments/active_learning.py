"""Learning curves of `suggest_labels`, beside random and least-margin choice, on frozen features.

Each of FEATURES is a file of features with training, validation and test classes, of at least 30 examples
each. The default model trains on each in turn. A task has 10 classes with one labelled example each, and a
pool from which each round labels 10 more. Accuracy is the mean recall on the classes' examples outside the
pool.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import torch
from matplotlib.figure import Figure
from torch import Tensor

import ppl_meta as pm
from ppl_meta.studies import Script, difference, mean_over_seeds

WAYS, BATCH_SIZE, ROUND_COUNT, EXAMPLES_PER_CLASS = 10, 10, 4, 30
POOL_CLASS_SIZES = {"equal": [20] * WAYS, "unequal": [20, 20, 20, 20, 10, 10, 5, 5, 3, 3]}
TIMED_REQUESTS = [(10_000, 10), (10_000, 100), (100_000, 10)]  # the pool size and the count
Strategy = Callable[[pm.Posterior, Tensor], list[int]]
Curves = dict[str, Tensor]
"""The accuracies [task, round] of each strategy, in percent. Round 0 precedes any choice."""


class Task(NamedTuple):
    features: Tensor
    """[row, feature]: one labelled example of each class, and then the pool."""
    labels: Tensor
    queries: Tensor
    query_labels: Tensor


def sample_task(split: pm.Split, pool_sizes: list[int], seed: int) -> Task:
    generator = torch.Generator().manual_seed(seed)
    classes = torch.randperm(len(split.classes), generator=generator)[:WAYS].tolist()
    rows = [split.rows_of(index) for index in classes]
    rows = [values[torch.randperm(len(values), generator=generator)[:EXAMPLES_PER_CLASS]] for values in rows]
    features = split.images(torch.cat(rows)).flatten(1)
    labels = torch.arange(WAYS).repeat_interleave(EXAMPLES_PER_CLASS)
    ranks, sizes = torch.arange(EXAMPLES_PER_CLASS).repeat(WAYS), torch.tensor(pool_sizes)[labels]
    pool = ((ranks > 0) & (ranks <= sizes)).nonzero()[:, 0]
    order = torch.cat([(ranks == 0).nonzero()[:, 0], pool[torch.randperm(len(pool), generator=generator)]])
    return Task(features[order], labels[order], features[ranks > sizes], labels[ranks > sizes])


def select_least_margin(posterior: pm.Posterior, pool: Tensor) -> list[int]:
    first, second = posterior.predict(pool).topk(2).values.T
    return (first - second).argsort()[:BATCH_SIZE].tolist()


STRATEGIES: dict[str, Strategy] = {
    "suggested": lambda posterior, pool: pm.suggest_labels(posterior, pool, BATCH_SIZE),
    "least margin": select_least_margin,
    "random": lambda posterior, pool: list(range(BATCH_SIZE)),  # the pool is shuffled
}


def compute_curve(learner: pm.Learner, task: Task, strategy: Strategy, round_count: int) -> list[float]:
    is_labelled, accuracies = torch.arange(len(task.labels)) < WAYS, []
    query_weights = 100 / WAYS / task.query_labels.bincount()[task.query_labels]
    for round_index in range(round_count + 1):
        posterior = learner.adapt(task.features[is_labelled], task.labels[is_labelled])
        is_correct = posterior.predict(task.queries).argmax(1) == task.query_labels
        accuracies.append(float(query_weights[is_correct].sum()))
        if round_index < round_count:
            pool = (~is_labelled).nonzero()[:, 0]
            is_labelled[pool[strategy(posterior, task.features[pool])]] = True
    return accuracies


def compute_curves(learner: pm.Learner, tasks: list[Task]) -> Curves:
    """Return the curves on `tasks`. Random choice continues to twice the others' total number of labels."""
    round_counts = dict.fromkeys(STRATEGIES, ROUND_COUNT) | {"random": 2 * ROUND_COUNT + 1}
    return {
        name: torch.tensor([compute_curve(learner, task, strategy, round_counts[name]) for task in tasks])
        for name, strategy in STRATEGIES.items()
    }


def format_cells(curves: Curves, round_index: int) -> list[str]:
    """Return the accuracy of the suggestions after a round, and its paired differences from the baselines."""
    scores, random = curves["suggested"][None, :, round_index], curves["random"][None]
    references = [curves["least margin"][None, :, round_index]]
    references += [random[..., index] for index in (round_index, 2 * round_index, 2 * round_index + 1)]
    mean, gains = mean_over_seeds(scores), [difference(scores, reference) for reference in references]
    return [
        f"{mean.value:.1f} ± {mean.ci95:.1f}",
        *(f"{gain.value:+.1f} ± {gain.ci95:.1f}" for gain in gains),
    ]


def plot_curves(results: dict[str, dict[str, Curves]], path: Path) -> None:
    """Save a figure with a column for each feature file and a row for each pool, with 95% intervals."""
    figure = Figure((0.6 + 2.6 * len(results), 5), layout="constrained")
    grid = figure.subplots(len(POOL_CLASS_SIZES), len(results), sharex=True, sharey="col", squeeze=False)
    for column, (name, by_pool) in zip(grid.T, results.items(), strict=True):
        for axes, (pool_name, curves) in zip(column, by_pool.items(), strict=True):
            for marker, (strategy, accuracies) in zip("os^", curves.items(), strict=True):
                means = [mean_over_seeds(scores[None]) for scores in accuracies.T]
                label_counts = [WAYS + BATCH_SIZE * index for index in range(len(means))]
                values, half_widths = torch.tensor([[mean.value, mean.ci95] for mean in means]).T
                axes.plot(label_counts, values, marker=marker, markersize=4, label=strategy)
                axes.fill_between(label_counts, values - half_widths, values + half_widths, alpha=0.15)
            axes.set_title(f"{name}, {pool_name} pool", fontsize=10)
            axes.grid(alpha=0.3)
    figure.supxlabel("Labelled images, in all", fontsize=10)
    figure.supylabel("Accuracy, %", fontsize=10)
    grid[0, 0].legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


def time_large_pool(learner: pm.Learner, split: pm.Split, pool_size: int, count: int) -> list[str]:
    """Return the CPU seconds of `suggest_labels` and of `predict`, on noisy copies of examples."""
    task, generator = sample_task(split, POOL_CLASS_SIZES["equal"], 0), torch.Generator().manual_seed(0)
    posterior = learner.adapt(task.features[:WAYS], task.labels[:WAYS])
    pool = task.features[torch.randint(len(task.features), (pool_size,), generator=generator)]
    pool = pool + task.features.std(0) * torch.randn(pool.shape, generator=generator)
    start = time.process_time()
    selected = pm.suggest_labels(posterior, pool, count)
    middle = time.process_time()
    posterior.predict(pool)
    return [
        f"{pool_size:,}",
        str(len(selected)),
        f"{middle - start:.1f}",
        f"{time.process_time() - middle:.1f}",
    ]


def print_table(header: str, rows: list[list[str]]) -> None:
    lines = [header.split(";"), ["---"] * len(header.split(";")), *rows]
    click.echo("\n".join(f"| {' | '.join(cells)} |" for cells in lines) + "\n")


@click.command(cls=Script, help=__doc__)
@click.argument("features", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--tasks", "task_count", type=click.IntRange(2), default=20, show_default=True)
@click.option("--split", "split_name", type=click.Choice(["val", "test"]), default="test", show_default=True)
@click.option("--figure", type=click.Path(dir_okay=False, path_type=Path), help="A file for the plot.")
def main(features: tuple[Path, ...], task_count: int, split_name: str, figure: Path | None) -> None:
    results = {}
    for path in features:
        run = pm.train_method(None, None, data=path, device="cpu", progress=False)
        split = getattr(run.dataset, split_name)
        if len(split.classes) < WAYS or min(split.counts) < EXAMPLES_PER_CLASS:
            raise pm.InputError(f"{path} needs {WAYS} {split_name} classes of {EXAMPLES_PER_CLASS} examples.")
        results[path.stem] = {
            name: compute_curves(run.learner, [sample_task(split, sizes, seed) for seed in range(task_count)])
            for name, sizes in POOL_CLASS_SIZES.items()
        }
    if figure:
        plot_curves(results, figure)
    print_table(
        "Features;Pool;Added labels;Accuracy, %;Over least margin;Over random;"
        "Over random with twice the added labels;Over random with twice all labels",
        [
            [name, pool_name, str(BATCH_SIZE * round_index), *format_cells(curves, round_index)]
            for name, by_pool in results.items()
            for pool_name, curves in by_pool.items()
            for round_index in (1, 2, ROUND_COUNT)
        ],
    )
    print_table(
        "Pool;Suggestions;`suggest_labels`, CPU s;`predict`, CPU s",
        [time_large_pool(run.learner, split, *request) for request in TIMED_REQUESTS],
    )


if __name__ == "__main__":
    main()
