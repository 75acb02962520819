"""Measure the error rates of `at_error_rate` on imbalanced test tasks, calibrated on the support set alone.

SOURCE is a run directory, or an .npz file of embeddings, which EmpiricalBayes classifies.
"""

from pathlib import Path

import click
import numpy as np
import torch

import ppl_meta as pm
from ppl_meta.studies import Script, mean_over_seeds

COLUMNS = "Plain error", "Set misses", "In the smallest class", "Answered", "Wrong answers"


def measure_task(
    learner: pm.Learner, split: pm.Split, sizes: np.ndarray, rate: float, per_class: bool
) -> list[float]:
    """Sample a task from `split` with the class `sizes`, and return its `COLUMNS` at the error `rate`.

    All classes have the same number of queries, so they have equal weight.
    """
    class_indices = torch.randperm(len(split.classes))[: len(sizes)].tolist()
    class_rows = [rows[torch.randperm(len(rows))] for rows in map(split.rows_of, class_indices)]
    support_rows = torch.cat([rows[:size] for rows, size in zip(class_rows, sizes, strict=True)])
    queries = split.images(torch.cat([rows[sizes.max() - min(split.counts) :] for rows in class_rows]))
    labels = np.arange(len(sizes)).repeat(len(queries) // len(sizes))
    posterior = learner.adapt(split.images(support_rows), np.arange(len(sizes)).repeat(sizes))
    sets = pm.at_error_rate(posterior, rate, per_class=per_class).predict_sets(queries)
    is_missed = np.array([label not in names for label, names in zip(labels, sets, strict=True)])
    is_answered = np.array([len(names) == 1 for names in sets])
    is_wrong = posterior.predict(queries).argmax(1).cpu().numpy() != labels
    masks = is_wrong, is_missed, is_missed[labels == sizes.argmin()], is_answered, is_missed & is_answered
    return [mask.mean() for mask in masks]


@click.command(cls=Script, help=__doc__)
@click.argument("source", type=click.Path(exists=True, path_type=Path))
@click.option("--rate", default=0.05, show_default=True)
@click.option("--per-class", is_flag=True, help="Control the error rate within each class.")
@click.option("--ways", default=10, show_default=True)
@click.option(
    "--shots", nargs=2, default=(4, 40), show_default=True, help="The minimum and maximum class size."
)
@click.option("--tasks", type=click.IntRange(2), default=300, show_default=True)
def main(source: Path, rate: float, per_class: bool, ways: int, shots: tuple[int, int], tasks: int) -> None:
    if source.is_dir():
        run = pm.load_run(source)
        learner, split = run.learner, run.dataset.test
    else:
        learner, split = pm.EmpiricalBayes(pm.Features()), pm.load_dataset(path=source).test
    split.check(pm.EpisodeShape(ways, max(shots), 1))
    torch.manual_seed(0)
    sizes = np.geomspace(*shots, ways).round().astype(int)
    results = torch.tensor([measure_task(learner, split, sizes, rate, per_class) for _ in range(tasks)])
    for name, values in zip(COLUMNS, results.T, strict=True):
        mean = mean_over_seeds(values[None])
        click.echo(f"{name}: {mean.value:.1%} ± {mean.ci95:.1%}")


if __name__ == "__main__":
    main()
