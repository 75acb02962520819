"""The default model on frozen features, beside logistic regression, the nearest mean and shrinkage LDA.

Each of FEATURES is a file of features with training, validation and test classes. The model trains on each in
turn. Files with the same number of features count as other domains of the same encoder. The baselines get
unit-length features, centred on the training classes, and their settings and temperature from validation.
"""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import Tensor

import ppl_meta as pm
from ppl_meta.diagnostics import calibration_check
from ppl_meta.studies import Script, difference, mean_over_seeds, tables

QUERY_COUNT, MAX_SHOTS, TASKS_PER_BATCH = 10, 10, 25
TEMPERATURES = torch.logspace(-2.5, 2.5, 51)
Classifier = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From one task's support features, their labels and its queries, to logits."""


class Tasks(NamedTuple):
    support: Tensor
    """[task, row, feature]"""
    support_labels: Tensor
    """[row]"""
    queries: Tensor
    """[task, row, feature]. Those of a class outside the support set come last."""
    labels: Tensor
    """[row]: of the other queries."""


def sample_tasks(split: pm.Split, sizes: Sequence[int], count: int, has_new_class: bool = False) -> Tasks:
    """Return `count` tasks whose classes have these `sizes`. Other sizes get the same classes and queries."""
    generator, row_count = torch.Generator().manual_seed(0), QUERY_COUNT + MAX_SHOTS
    features, tasks = split.images(slice(None)).flatten(1), []
    for _ in range(count):
        classes = torch.randperm(len(split.classes), generator=generator)[: len(sizes) + has_new_class]
        rows = [split.rows_of(index) for index in classes.tolist()]
        tasks.append(
            [values[torch.randperm(len(values), generator=generator)[:row_count]] for values in rows]
        )
    support = [torch.cat([rows[-size:] for rows, size in zip(task, sizes, strict=False)]) for task in tasks]
    queries = [torch.cat([rows[:QUERY_COUNT] for rows in task]) for task in tasks]
    classes = torch.arange(len(sizes))
    return Tasks(
        features[torch.stack(support)],
        classes.repeat_interleave(torch.tensor(sizes)),
        features[torch.stack(queries)],
        classes.repeat_interleave(QUERY_COUNT),
    )


def predict_tasks(learner: pm.Learner, tasks: Tasks) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities [task, query, class] and the novelty [task, query]."""
    results = [
        learner.adapt(support, tasks.support_labels.expand(len(support), -1)).log_predict_with_novelty(
            queries
        )
        for support, queries in zip(*(x.split(TASKS_PER_BATCH) for x in tasks[::2]), strict=True)
    ]
    log_probs, novelty = (torch.cat(parts) for parts in zip(*results, strict=True))
    return log_probs, novelty


def score_tasks(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each task's accuracy in percent, and its negative log-likelihood."""
    losses = F.cross_entropy(logits.mT, labels.expand(len(logits), -1), reduction="none")
    return 100 * (logits.argmax(-1) == labels).double().mean(1), losses.double().mean(1)


def classify_by_nearest_mean(support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    return queries @ F.normalize(F.one_hot(labels).T.to(support) @ support, dim=-1).T


def wrap_estimator(estimator: LogisticRegression | LinearDiscriminantAnalysis) -> Classifier:
    return lambda support, labels, queries: torch.as_tensor(
        estimator.fit(support.numpy(), labels.numpy()).decision_function(queries.numpy())
    )


def get_baselines(shots: int) -> dict[str, list[Classifier]]:
    """Return the candidates of each baseline. LDA needs a second example of some class."""
    lda = [LinearDiscriminantAnalysis("lsqr", shrinkage) for shrinkage in (0.5, 0.9) if shots > 1]
    return {
        "logistic": [wrap_estimator(LogisticRegression(C=penalty)) for penalty in (1, 10, 100)],
        "nearest mean": [classify_by_nearest_mean],
        "LDA": [wrap_estimator(estimator) for estimator in lda],
    }


def score_baseline(
    candidates: list[Classifier], centre: Tensor, validation: Tasks, test: Tasks
) -> tuple[Tensor, Tensor]:
    def compute_logits(classify: Classifier, tasks: Tasks) -> Tensor:
        support, queries = (F.normalize(F.normalize(x, dim=-1) - centre, dim=-1) for x in tasks[::2])
        pairs = zip(support, queries, strict=True)
        return torch.stack([classify(rows, tasks.support_labels, points) for rows, points in pairs])

    choices = []
    for index, classify in enumerate(candidates):
        logits = compute_logits(classify, validation)
        choices += [(score_tasks(logits / t, validation.labels)[1].mean(), index, t) for t in TEMPERATURES]
    _, index, temperature = min(choices)
    return score_tasks(compute_logits(candidates[index], test) / temperature, test.labels)


def format_mean(scores: Tensor, digits: int, reference: Tensor | None = None) -> str:
    mean = mean_over_seeds(scores[None]) if reference is None else difference(scores[None], reference[None])
    return f"{mean.value:{'' if reference is None else '+'}.{digits}f} ± {mean.ci95:.{digits}f}"


class Comparison(NamedTuple):
    task: str
    scores: tuple[Tensor, Tensor]
    """The model's, from `score_tasks`."""
    baselines: dict[str, tuple[Tensor, Tensor]]

    def format_cells(self) -> list[str]:
        (accuracy, loss), baselines = self.scores, self.baselines
        most_accurate = max(baselines, key=lambda name: baselines[name][0].mean())
        lowest_loss = min(baselines, key=lambda name: baselines[name][1].mean())
        return [
            self.task,
            format_mean(accuracy, 1),
            f"{format_mean(accuracy, 1, baselines[most_accurate][0])} ({most_accurate})",
            f"{loss.mean():.3f}",
            f"{format_mean(loss, 3, baselines[lowest_loss][1])} ({lowest_loss})",
        ]


def compare_with_baselines(run: pm.Run, task_count: int) -> Iterator[Comparison]:
    dataset = run.dataset
    centre = F.normalize(dataset.train.images(slice(None)).flatten(1), dim=-1).mean(0)
    ways = min(20, len(dataset.val.classes), len(dataset.test.classes))
    for shots in (1, 5):
        validation = sample_tasks(dataset.val, [shots] * ways, max(2, task_count // 4))
        test = sample_tasks(dataset.test, [shots] * ways, task_count)
        scores = score_tasks(predict_tasks(run.learner, test)[0], test.labels)
        baselines = {
            name: score_baseline(candidates, centre, validation, test)
            for name, candidates in get_baselines(shots).items()
            if candidates
        }
        yield Comparison(f"{ways}-way {shots}-shot", scores, baselines)


def plot_comparisons(comparisons: dict[str, list[Comparison]], path: Path) -> None:
    """Save a figure of each classifier's accuracy minus the nearest mean's, with paired 95% intervals."""
    figure = Figure((9, 1.1 + 0.36 * len(comparisons)), layout="constrained")
    for column, axes in enumerate(figure.subplots(1, 2, sharex=True, sharey=True)):
        for offset, name in enumerate(("two-covariance", "logistic", "LDA")):
            for row, comparison in enumerate(tasks[column] for tasks in comparisons.values()):
                if scores := comparison.scores if not offset else comparison.baselines.get(name):
                    gain = difference(scores[0][None], comparison.baselines["nearest mean"][0][None])
                    style = {"fmt": "os^"[offset], "color": f"C{offset}", "label": None if row else name}
                    axes.errorbar(
                        gain.value, row + 0.22 * (offset - 1), xerr=gain.ci95, markersize=4, **style
                    )
        axes.axvline(0, color="grey", linewidth=0.8)
        axes.set(title=comparison.task, xlabel="Accuracy over the nearest mean, points")
    axes.set_yticks(range(len(comparisons)), comparisons)
    axes.invert_yaxis()
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


def measure_probabilities(learner: pm.Learner, split: pm.Split, task_count: int) -> list[str]:
    """Return the cells for a small class's recall, the ECE and the novelty, on 5-way tasks."""
    recalls, errors, aurocs = [], [], []
    for sizes in ([1] * 5, [5] * 5, [1, 10, 3, 5, 2], [1, 10, 10, 10, 10]):
        tasks = sample_tasks(split, sizes, task_count, has_new_class=True)
        log_probs, novelty = predict_tasks(learner, tasks)
        known, is_new = log_probs[:, : len(tasks.labels)], torch.arange(novelty.shape[1]) >= len(tasks.labels)
        recalls.append(score_tasks(known[:, :QUERY_COUNT], tasks.labels[:QUERY_COUNT])[0])
        ece = calibration_check(known, tasks.labels.expand(task_count, -1)).summary()["ece"]
        errors.append(f"{ece['value']:.3f}")
        targets = is_new.repeat(task_count)
        auroc, baseline = (roc_auc_score(targets, x.flatten()) for x in (novelty, -log_probs.amax(-1)))
        aurocs.append(f"{auroc:.3f} ({auroc - baseline:+.3f})")
    return [f"{recalls[0].mean():.1f}", format_mean(recalls[3], 1, recalls[0]), *errors[:3], *aurocs[:2]]


def time_prediction(run: pm.Run, shots: int) -> str:
    """Return the median CPU milliseconds to adapt to a task and predict its queries, beside scikit-learn."""
    tasks, durations = (
        sample_tasks(run.dataset.test, [shots] * min(20, len(run.dataset.test.classes)), 15),
        [],
    )
    for support, queries in zip(tasks.support, tasks.queries, strict=True):
        start = time.process_time()
        run.learner.adapt(support, tasks.support_labels).predict(queries)
        middle = time.process_time()
        LogisticRegression().fit(support.numpy(), tasks.support_labels.numpy()).predict_proba(queries.numpy())
        durations.append([middle - start, time.process_time() - middle])
    return "{:.1f} ({:.1f})".format(*1000 * torch.tensor(durations).median(0).values)


def print_table(header: str, rows: list[list[str]]) -> None:
    click.echo(tables.Table(header.split(";"), rows).markdown() + "\n")


@click.command(cls=Script, help=__doc__)
@click.argument("features", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--tasks", "task_count", type=click.IntRange(2), default=100, show_default=True)
@click.option("--figure", type=click.Path(dir_okay=False, path_type=Path), help="A file for the plot.")
def main(features: tuple[Path, ...], task_count: int, figure: Path | None) -> None:
    warnings.filterwarnings("ignore", module="sklearn")  # the baselines warn of classes with one example
    runs, costs = {}, []
    for path in features:
        start = time.process_time()
        runs[path.stem] = run = pm.train_method(None, None, data=path, device="cpu", progress=False)
        costs.append(
            [path.stem, f"{time.process_time() - start:.1f}", *(time_prediction(run, n) for n in (1, 5))]
        )
    print_table("Features;Training, CPU s;1-shot task, ms (logistic);5-shot task, ms (logistic)", costs)
    comparisons = {name: list(compare_with_baselines(run, task_count)) for name, run in runs.items()}
    if figure:
        plot_comparisons(comparisons, figure)
    print_table(
        "Features;Task;Accuracy, %;Over the best baseline;NLL;Over the best baseline",
        [[name, *row.format_cells()] for name, rows in comparisons.items() for row in rows],
    )
    print_table(
        "Trained on;Tested on;Recall, %;Change;ECE 1;ECE 5;ECE mixed;AUROC 1 (gain);AUROC 5 (gain)",
        [
            [source, target, *measure_probabilities(run.learner, other.dataset.test, 3 * task_count)]
            for source, run in runs.items()
            for target, other in runs.items()
            if run.learner.image_shape == other.learner.image_shape
        ],
    )


if __name__ == "__main__":
    main()
