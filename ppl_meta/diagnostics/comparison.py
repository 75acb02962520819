"""Comparison of runs by paired differences on the same episodes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_meta.data import Dataset, Split
from ppl_meta.data.dataset import CUSTOM_DATASET_NAME
from ppl_meta.diagnostics import arviz_calls
from ppl_meta.diagnostics.comparison_report import CROSS_VALIDATION_FOLD_COUNT, create_comparison_report
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks, has_prototypes
from ppl_meta.diagnostics.loo import SINGLETON_CLASS_REASON, predict_held_out
from ppl_meta.errors import InputError
from ppl_meta.evaluation.episodes import evaluate, resolve_evaluation_shape
from ppl_meta.evaluation.intervals import estimate_ece_difference, estimate_ece_over_seeds
from ppl_meta.evaluation.seed_intervals import Mean, difference, mean_over_seeds
from ppl_meta.structures.episode import EpisodeShape
from ppl_meta.training.budget import describe_budget
from ppl_meta.training.run import Run
from ppl_meta.training.run_directory import LABEL_FILE
from ppl_meta.utils.metrics import ReliabilityBins, compute_reliability_bins


@dataclass
class _RunGroup:
    """Runs that differ only in their training seed."""

    names: list[str] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    label: str = ""

    @property
    def seeds(self) -> list[int]:
        return [run.config.training["seed"] for run in self.runs]


class _Scores(NamedTuple):
    """A group's `accuracy` and `nll` [seed, episode], and each seed's `bins` [episode, bin]."""

    accuracy: Tensor
    nll: Tensor
    bins: Sequence[ReliabilityBins]


def _read_run_label(run: Run) -> str | None:
    """Return the label that a sweep or an experiment gave `run`, if any."""
    return (
        (run.path / LABEL_FILE).read_text("utf-8") if run.path and (run.path / LABEL_FILE).exists() else None
    )


def _get_configuration_key(run: Run) -> str:
    ignored_keys = "seed", "execution", "tasks_at_once"
    training = {key: value for key, value in run.config.training.items() if key not in ignored_keys}
    initialization = _read_run_label(run) or run.config.init  # a study pretrains an encoder for each seed
    return json.dumps(
        [run.config.learner, training, run.config.data.fingerprint, initialization],
        sort_keys=True,
    )


def _group_runs(runs_by_name: dict[str, Run], labels: Sequence[str]) -> list[_RunGroup]:
    """Group the runs, and name the groups by `labels`, or else by their stored labels or directories."""
    by_configuration: dict[str, _RunGroup] = {}
    for name, run in runs_by_name.items():
        group = by_configuration.setdefault(_get_configuration_key(run), _RunGroup())
        if run.config.training["seed"] in group.seeds:  # a duplicate run is not a new seed
            group = by_configuration.setdefault(name, _RunGroup())
        group.names.append(name)
        group.runs.append(run)
    groups = list(by_configuration.values())
    if labels and not len(labels) == len(set(labels)) == len(groups):
        listing = "; ".join(", ".join(group.names) for group in groups)
        raise InputError(
            f"Expected {len(groups)} distinct labels, one per group of runs ({listing}), but got {labels}."
        )
    candidates = labels or [_read_run_label(group.runs[0]) or "" for group in groups]
    for group, label in zip(groups, candidates, strict=True):
        directories = ", ".join(group.names)
        group.label = (
            directories
            if not label
            else label
            if candidates.count(label) == 1
            else f"{label} ({directories})"
        )
    return groups


def _evaluate_group(group: _RunGroup, source: Split, **settings: Any) -> _Scores:
    evaluations = (evaluate(run.learner, source, **settings) for run in group.runs)
    accuracy, nll, bins = zip(
        *(
            (
                result.episode_accuracy,
                result.episode_nll,
                compute_reliability_bins(result.log_probs, result.labels),
            )
            for result in evaluations
        ),
        strict=True,
    )
    return _Scores(torch.stack(accuracy), torch.stack(nll), bins)


def _serialize_mean(mean: Mean) -> dict[str, Any]:
    return {
        "value": mean.value,
        "ci95": mean.episode_ci95,
        "seed_ci95": mean.seed_ci95,
        "total_ci95": mean.ci95,
    }


def _serialize_difference(metric: str, estimate: Mean) -> dict[str, Any]:
    verdict = "better" if (estimate.value > 0) == (metric == "accuracy") else "worse"
    verdict += " with these seeds" * (estimate.seed_ci95 is None)
    is_clear = abs(estimate.value) > estimate.ci95
    return _serialize_mean(estimate) | {"verdict": verdict if is_clear else "no clear difference"}


def _summarize_group(
    group: _RunGroup, scores: _Scores, reference: _RunGroup, reference_scores: _Scores
) -> dict[str, Any]:
    """Return the metadata and `scores` of `group`, and their paired differences from `reference_scores`."""
    run, seeds = group.runs[0], (group.seeds, reference.seeds)
    differences = {
        "accuracy": difference(scores.accuracy, reference_scores.accuracy, *seeds),
        "nll": difference(scores.nll, reference_scores.nll, *seeds),
        "ece": estimate_ece_difference(scores.bins, reference_scores.bins, *seeds),
    }
    data = run.config.data
    return {
        "label": group.label,
        "seeds": group.seeds,
        "runs": group.names,
        **{key: getattr(run.learner, key) for key in ("transductive", "mirror_average", "shift_average")},
        **min(map(describe_budget, group.runs), key=lambda budget: budget["updates"]),
        "init": run.config.init,
        "data_copy": _describe_data_copy(data.name, data.path, data.fingerprint["train"]),
        "accuracy": _serialize_mean(mean_over_seeds(scores.accuracy)),
        "nll": _serialize_mean(mean_over_seeds(scores.nll)),
        "ece": _serialize_mean(estimate_ece_over_seeds(scores.bins)),
        "difference": None
        if group is reference
        else {metric: _serialize_difference(metric, estimate) for metric, estimate in differences.items()},
    }


def _describe_data_copy(name: str, path: str | Path | None, fingerprint: str) -> str:
    return f"{Path(path).name if path and name == CUSTOM_DATASET_NAME else name} {fingerprint[:8]}"


def _build_loo_table(
    groups: Sequence[_RunGroup], source: Split, shape: EpisodeShape, seed: int
) -> dict[str, Any]:
    """Run `az.compare` on the support sets, using the first run of each of `groups`."""
    if len(groups) < 2:
        return {"not_applicable": "There is only one configuration."}
    tasks = {}
    for group in groups:
        name, learner = group.label, group.runs[0].learner
        if not has_prototypes(learner):
            return {"not_applicable": f"{name} has no posterior over prototypes."}
        tasks[name] = FrozenTasks.sample(learner, source, shape.ways, shape.shots, seed=seed)
        if learner.adapted_weight_names:
            return {"not_applicable": f"{name} adapts its network to the images that would be left out."}
    first, *others = tasks.values()
    if first.support.counts.min() < 2:
        return {"not_applicable": SINGLETON_CLASS_REASON}
    has_same_embeddings = all(torch.equal(batch.support.loc, first.support.loc) for batch in others)
    scores_embeddings = has_same_embeddings and all(batch.has_embedding_density for batch in tasks.values())
    densities = {}
    for name, batch in tasks.items():
        predictions = predict_held_out(batch, CROSS_VALIDATION_FOLD_COUNT)
        label_log_probs = predictions.score_labels(batch, batch.learner.calibration)
        values = predictions.log_densities if scores_embeddings else label_log_probs
        assert values is not None
        densities[name] = values[batch.support.mask.flatten(1)].numpy()
    table = arviz_calls.compare_held_out_elpd(densities)
    return {
        "of": "embeddings" if scores_embeddings else "labels",
        "table": [{"run": row.pop("label"), **row, "unreliable_share": 0.0} for row in table],
    }


def _require_equal_values(description: str, values: dict[str, Any], option: str) -> None:
    if len({json.dumps(value, sort_keys=True) for value in values.values()}) > 1:
        listing = "; ".join(f"{name}: {value}" for name, value in values.items())
        raise InputError(
            f"Cannot rank these runs: their {description} differ ({listing}). Choose for all with {option}."
        )


def compare(
    runs: Sequence[Run],
    dataset: Dataset | None = None,
    *,
    split: str = "test",
    ways: int | None = None,
    shots: int | Sequence[int] | None = None,
    queries: int | None = None,
    episodes: int = 600,
    seed: int = 0,
    progress: bool = False,
    labels: Sequence[str] = (),
    raw: bool = False,
) -> Any:
    """Evaluate all runs on the same episodes, and compare each configuration with the first.

    Args:
        runs: At least two runs. Those that differ only in their seed are grouped.
        dataset: Defaults to the runs' own, which must then be the same.
        split: The split to sample episodes from.
        ways: The number of classes per episode. Defaults to the runs', which must then agree.
        shots: The number of support images per class, or a sequence of such numbers. Defaults to the runs',
            which must then agree.
        queries: The number of queries per class. Defaults to 15, or fewer if a class is too small.
        episodes: The number of episodes.
        seed: The seed of the episodes.
        progress: Whether to show progress bars.
        labels: A name for each group, in order. Defaults to the runs' stored labels or their directories.
        raw: Whether to score the uncalibrated probabilities instead of those of `predict`.

    Returns:
        JSON data with the episode settings, the "groups" with their metrics and paired "difference", and the
        "loo" comparison. If `shots` is a sequence, a list with one such dictionary for each distinct value.
        `create_comparison_report` turns either into tables and a figure.
    """
    if len(runs) < 2:
        raise InputError("Give at least two runs to compare.")
    runs_by_name = {str(run.path or f"run {index + 1}"): run for index, run in enumerate(runs)}
    if len(runs_by_name) < len(runs):
        raise InputError("The same run is given twice.")
    if dataset is None:
        data = {
            name: f"{run.config.data.name} {run.config.data.fingerprint.get(split)}"
            for name, run in runs_by_name.items()
        }
        _require_equal_values("data", data, "--dataset and --data")
    for option, requested in (("ways", ways), ("shots", shots)):
        if requested is None:
            _require_equal_values(
                option,
                {name: getattr(run.learner.episode_shape, option) for name, run in runs_by_name.items()},
                f"--{option}",
            )
    groups, dataset = _group_runs(runs_by_name, list(labels)), dataset or runs[0].dataset
    source = dataset.split(split)
    shapes = [
        resolve_evaluation_shape(runs[0].learner, source, ways, shot_count, queries)
        for shot_count in (dict.fromkeys(shots) if isinstance(shots, Sequence) else [shots])
    ]
    if not shapes:
        raise InputError("`shots` is empty. Give at least one number of shots.")
    for shape in shapes:  # fail before the first evaluation
        Split.check(*source.fitted(shape))
    for run in runs:
        run.note_seen_classes(source)
    data_copy = _describe_data_copy(dataset.name, dataset.path, source.fingerprint)
    settings = {"episodes": episodes, "seed": seed, "raw": raw}
    comparisons = []
    for shape in shapes:
        scores = [
            _evaluate_group(group, source, progress=progress, **settings, **shape._asdict())
            for group in groups
        ]
        comparisons.append(
            {
                "dataset": dataset.name,
                "data_copy": f"{data_copy} ({sum(source.counts):,} images)",
                "split": split,
                **settings,
                **source.fitted(shape)[1]._asdict(),
                "groups": [
                    _summarize_group(group, group_scores, groups[0], scores[0])
                    for group, group_scores in zip(groups, scores, strict=True)
                ],
                "loo": _build_loo_table(groups, source, shape, seed),
            }
        )
    return comparisons if isinstance(shots, Sequence) else comparisons[0]


def format_comparison(comparison: dict[str, Any] | Sequence[dict[str, Any]]) -> str:
    """Format `comparison`, the output of `compare`, as `ppl-meta compare` prints it."""
    return str(create_comparison_report(comparison))
