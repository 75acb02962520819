"""`diagnose`, which runs every check on a run, and the `Diagnosis` that it returns."""

import json
import logging
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import xarray as xr
from pydantic import Field
from torch import Tensor

from ppl_meta.component.settings import EpisodeCount, Probability, Seed, validate_setting
from ppl_meta.data import Dataset, EpisodeSampler, Split
from ppl_meta.diagnostics import importance
from ppl_meta.diagnostics.arviz_export import to_arviz
from ppl_meta.diagnostics.calibration_checks import run_calibration_checks
from ppl_meta.diagnostics.findings import Finding, create_skipped_finding
from ppl_meta.diagnostics.frozen_tasks import CPU, FrozenTasks, has_prototypes
from ppl_meta.diagnostics.loo import psis_loo, refit_loo
from ppl_meta.diagnostics.nuts import (
    DEFAULT_NUTS_DRAW_COUNT,
    NUTS_COST_REASON,
    get_nuts_skip_reason,
    nuts_check,
)
from ppl_meta.diagnostics.predictions import CLEAN_CONDITION, Predictions, collect_predictions
from ppl_meta.diagnostics.predictive_checks import predictive_check
from ppl_meta.diagnostics.recalibration import Recalibration, store_recalibration
from ppl_meta.diagnostics.report import describe_model, render_report
from ppl_meta.diagnostics.sbc import simulation_based_calibration
from ppl_meta.diagnostics.sensitivity import prior_sensitivity
from ppl_meta.diagnostics.shifts import get_distribution_shifts
from ppl_meta.diagnostics.unequal_shots import unequal_shots_check
from ppl_meta.diagnostics.verdict import build_verdicts
from ppl_meta.errors import InputError
from ppl_meta.evaluation.episodes import (
    create_episode_keys,
    evaluate,
    resolve_evaluation_shape,
    sample_episodes,
)
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.base.posterior import Posterior
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.structures.episode import EpisodeShape
from ppl_meta.training.checkpoint import Checkpointer
from ppl_meta.training.config import Training
from ppl_meta.training.run import Run
from ppl_meta.utils.atomic_io import write_atomically
from ppl_meta.utils.metrics import compute_entropy
from ppl_meta.utils.notebook import render_html_table

log = logging.getLogger("ppl_meta")

RECALIBRATION_SEED = 2  # differs from the seed of the validation episodes that selected the weights
EXPORTED_TASK_COUNT, MAX_EXPORTED_VALUES = 4, 8_000_000
MAX_LOO_BASELINE_EPISODES = 50
OTHER_DATASET_CONDITION = "other data"
CONTRACTION_SHOTS = (1, 2, 5, 10)
PREDICTIVE_SHOTS, GALLERY_SIZE = 5, 12
AUTOMATIC_GUIDE_GAP_STEPS = 100  # that guide is already fitted to each task, so SVI starts near the optimum

# Limits on the cost of checking the two-covariance model, which is the default on features of any width.
MAX_DEFAULT_NUTS_SIZE = 100
"""The largest number of prototype values per task (ways × features) for which NUTS runs by default."""
MAX_FULL_SAMPLE_FEATURES, MIN_SAMPLE_FRACTION = 256, 0.25
"""With more features, the Monte Carlo sample sizes shrink in proportion, down to this fraction."""


class GalleryExample(NamedTuple):
    """A query image with its true and predicted class names, for the report."""

    image: Tensor
    true: str
    predicted: str
    probability: float


@dataclass(eq=False)
class Diagnosis:
    """The results of `diagnose`."""

    run: Run = field(repr=False)
    """The run that was checked. A bare learner is wrapped in a run with an empty history."""
    setting: dict[str, Any]
    """The model's name and the data set, episode shape and seed of the checks, as JSON data."""
    recalibration: Recalibration
    """The additional temperature and the conformal threshold, fitted on validation classes."""
    conditions: dict[str, dict[str, Finding]] = field(repr=False)
    """The calibration checks, for clean queries and for each distribution shift."""
    galleries: dict[str, list[GalleryExample]] = field(repr=False)
    """The queries with the highest entropy, and the misclassified ones with the highest confidence."""
    unequal_shots: Finding = field(repr=False)
    """The recall of a small class under class imbalance."""
    posterior_checks: dict[str, Finding] = field(default_factory=dict, repr=False)
    """The checks of the guide and the model, by name. A learner without prototypes has none."""
    posterior: Posterior | None = field(default=None, repr=False)
    """The posterior that `data` exports: a few tasks with the same classes."""
    data: xr.DataTree | None = field(default=None, repr=False)
    """The draws for ArviZ, as in posterior.nc."""

    def summary(self) -> dict[str, Any]:
        """Return the verdicts and all numeric results, as in summary.json."""
        numbers = {
            **self.setting,
            "recalibration": asdict(self.recalibration),
            "calibration": {name: _summarize_findings(checks) for name, checks in self.conditions.items()},
            "unequal_shots": self.unequal_shots.summary(),
            "posterior": _summarize_findings(self.posterior_checks),
        }
        return {"verdict": build_verdicts(numbers), **numbers}

    def _repr_html_(self) -> str:
        title = "Diagnosis of {model} on {episodes} {split} episodes, {ways}-way {shots}-shot".format(
            **self.setting
        )
        return render_html_table(
            title, {entry["question"]: entry["answer"] for entry in self.summary()["verdict"]}
        )

    def write(self, out: str | PathLike[str]) -> Path:
        """Write summary.json, report.html and posterior.nc to the directory `out`. Return the report path."""
        directory = Path(out).expanduser()
        directory.mkdir(parents=True, exist_ok=True)
        summary = self.summary()
        checks = self.posterior_checks | {"unequal_shots": self.unequal_shots}
        page = render_report(self.run, summary, self.conditions, checks, self.posterior, self.galleries)
        texts = {"summary.json": json.dumps(summary, indent=2) + "\n", "report.html": page}
        for name, text in texts.items():
            with write_atomically(directory / name) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")
        if self.data is not None:
            with write_atomically(directory / "posterior.nc") as temporary_path:
                self.data.to_netcdf(temporary_path, engine="h5netcdf")
        return directory / "report.html"


def _summarize_findings(findings: dict[str, Finding]) -> dict[str, Any]:
    return {name: finding.summary() for name, finding in findings.items()}


def _build_galleries(
    source: Split, shape: EpisodeShape, seed: int, predictions: Predictions
) -> dict[str, list[GalleryExample]]:
    """Select the most uncertain and the most confidently misclassified queries in `predictions`."""
    if source.framing.features:
        return {}
    sampler, keys = (
        EpisodeSampler(source, shape, CPU),
        create_episode_keys(seed, len(predictions.labels), CPU),
    )
    confidence, predicted = predictions.log_probs.max(-1)

    def load_example(episode: int, query: int) -> GalleryExample:
        batch, (names,) = sample_episodes(sampler, keys[episode, None])
        true_name, predicted_name = (
            names[labels[episode, query]] for labels in (predictions.labels, predicted)
        )
        probability = float(confidence[episode, query].exp())
        return GalleryExample(batch.query[0, query], true_name, predicted_name, probability)

    scores_by_title = {
        "Highest entropy": compute_entropy(predictions.log_probs).flatten(),
        "Most confident errors": confidence.where(predicted != predictions.labels, -torch.inf).flatten(),
    }
    return {
        title: [
            load_example(*divmod(index, predicted.shape[1]))
            for index in scores.argsort(descending=True, stable=True)[:GALLERY_SIZE].tolist()
            if scores[index] > -torch.inf
        ]
        for title, scores in scores_by_title.items()
    }


def _has_automatic_guide(learner: Learner) -> bool:
    return isinstance(learner, PrototypeLearner) and bool(learner.head.program.structure.autoguide_sites)


def _sample_export_tasks(
    learner: Learner, source: Split, shape: EpisodeShape, seed: int
) -> tuple[Posterior, Tensor, Any]:
    """Return the posterior, query images and query labels of the tasks to export.

    All tasks have the first episode's classes, so that one coordinate can name the classes.
    """
    keys = create_episode_keys(seed, EXPORTED_TASK_COUNT, CPU)
    class_indices = EpisodeSampler(source, shape, CPU).sample_indices(keys[:1])[0][0].tolist()
    subset = source.subset(class_indices)
    episode, names = sample_episodes(EpisodeSampler(subset, shape, CPU), keys)
    support_labels, query_labels = (
        [[name for name in row for _ in range(count)] for row in names] for count in shape[1:]
    )
    vectors = subset.side if learner.side_size else None
    side = None if vectors is None else dict(zip(subset.classes, vectors, strict=True))
    return (
        learner.adapt(episode.support.images, support_labels, seed=seed, side=side),
        episode.query,
        query_labels,
    )


def _add_posterior_checks(
    diagnosis: Diagnosis,
    source: Split,
    shape: EpisodeShape,
    seed: int,
    nuts_draws: int | None,
    progress: bool,
) -> Diagnosis:
    """Return `diagnosis` with the ArviZ export and any checks of the guide and the model."""
    learner, ways, max_shots = diagnosis.run.learner, shape.ways, min(source.counts) - 1
    shots = min(max(shape.shots, 2), max_shots)  # leave-one-out needs two
    shape = EpisodeShape(ways, shots, min(shape.queries, 5, max_shots + 1 - shots))
    posterior, queries, labels = _sample_export_tasks(learner, source, shape, seed)
    if not has_prototypes(learner):
        return replace(diagnosis, data=to_arviz(posterior, queries, labels))

    def sample_tasks(shot_count: int, task_count: int) -> FrozenTasks:
        return FrozenTasks.sample(learner, source, ways, shot_count, task_count, seed)

    tasks = sample_tasks(shots, 8)
    feature_count, is_two_covariance = tasks.support.loc.shape[-1], tasks.two_covariance_prior is not None
    values_per_draw = EXPORTED_TASK_COUNT * ways * ((2 * shots + 2) * feature_count + shape.queries * ways)
    export_draws = max(100, min(1000, MAX_EXPORTED_VALUES // values_per_draw))
    skip_nuts = nuts_draws is None and is_two_covariance and ways * feature_count > MAX_DEFAULT_NUTS_SIZE

    def scale_sample_size(size: int) -> int:
        fraction = max(MIN_SAMPLE_FRACTION, MAX_FULL_SAMPLE_FEATURES / feature_count)
        return min(size, round(fraction * size)) if is_two_covariance else size

    def check_refit_loo() -> Finding:
        """Run `refit_loo`, and add the query accuracy at `shots - 1` shots and the chance accuracy."""
        if not (finding := refit_loo(tasks)):
            return finding
        episodes = min(diagnosis.setting["episodes"], MAX_LOO_BASELINE_EPISODES)
        baseline = evaluate(
            learner, source, episodes, ways=ways, shots=shots - 1, queries=shape.queries, seed=seed
        )
        return Finding(finding.numbers | {"query_accuracy": baseline.accuracy, "chance": 1 / ways})

    checks = {
        "importance": lambda: importance.importance_check(tasks, scale_sample_size(2000)),
        "inner_objective": lambda: importance.inner_objective(tasks),
        "amortization_gap": lambda: (
            importance.amortization_gap(tasks.only(torch.arange(4)), steps=AUTOMATIC_GUIDE_GAP_STEPS)
            if _has_automatic_guide(learner)
            else importance.amortization_gap(tasks)
        ),
        "contraction": lambda: importance.contraction(
            [sample_tasks(count, 4) for count in CONTRACTION_SHOTS if count <= max_shots],
            scale_sample_size(200),
        ),
        "sbc": lambda: simulation_based_calibration(tasks, scale_sample_size(200)),
        "nuts": lambda: (
            create_skipped_finding(get_nuts_skip_reason(tasks) or NUTS_COST_REASON)
            if skip_nuts
            else nuts_check(tasks, draws=nuts_draws or DEFAULT_NUTS_DRAW_COUNT, progress=progress)
        ),
        "sensitivity": lambda: prior_sensitivity(tasks),
        "loo": lambda: psis_loo(FrozenTasks.of(posterior), export_draws),
        "loo_refit": check_refit_loo,
        "predictive": lambda: predictive_check(
            sample_tasks(min(PREDICTIVE_SHOTS, max_shots), scale_sample_size(8))
        ),
    }
    findings = {}
    for name, check in checks.items():
        log.info("Posterior check: %s", name)
        findings[name] = check()
    setting = diagnosis.setting | {
        "posterior_shots": shots,
        "posterior_tasks": tasks.support.tasks,
        "network_adapts": bool(tasks.learner.adapted_weight_names),
        "summed_out": tasks.summed_out,
    }
    data = to_arviz(posterior, queries, labels, export_draws)
    return replace(diagnosis, setting=setting, posterior_checks=findings, posterior=posterior, data=data)


def _create_untrained_run(learner: Learner, dataset: Dataset | None) -> Run:
    if dataset is None:
        raise InputError("A learner has no data of its own. Give a data set as `dataset` to diagnose it.")
    framed = dataset.reframed(learner.framing)
    learner.build(framed.train.image_shape)
    return Run(
        learner, Checkpointer(None, learner, framed, Training(), None, None).config, [], None, lambda: framed
    )


def diagnose(
    run: Run | Learner,
    dataset: Dataset | None = None,
    *,
    split: str = "test",
    ways: int | None = None,
    shots: int | None = None,
    queries: int | None = None,
    episodes: int = 150,
    seed: int = 0,
    coverage: float = 0.95,
    nuts_draws: int | None = None,
    progress: bool = False,
) -> Diagnosis:
    """Check a run's calibration and posterior, and store a temperature and a conformal threshold with it.

    For the two-covariance model with more than 256 features, the sample sizes of the importance, SBC,
    contraction and predictive checks are multiplied by max(256 / features, 1 / 4).

    Args:
        run: A trained run, or a learner that needs no training, such as `EmpiricalBayes`, with a `dataset`.
        dataset: Defaults to the run's own. Any other data set is checked as an additional distribution shift.
        split: The split to sample episodes from.
        ways: The number of classes per episode. Defaults to the run's.
        shots: The number of support images per class. Defaults to the run's.
        queries: The number of queries per class. Defaults to 15, or fewer if a class is too small.
        episodes: The number of episodes for the calibration checks.
        seed: The seed of the episodes and of all draws.
        coverage: The nominal fraction of prediction sets that contain the true class.
        nuts_draws: The number of draws in each of the four NUTS chains. None means 300, except that NUTS is
            then skipped for a two-covariance model with ways × features > 100, where it takes minutes.
        progress: Whether to show progress bars.

    Returns:
        The results. Their `write` method saves the report.
    """
    episodes, seed = (
        validate_setting("episodes", EpisodeCount, episodes),
        validate_setting("seed", Seed, seed),
    )
    coverage = validate_setting("coverage", Probability, coverage)
    nuts_draws = validate_setting("nuts_draws", Annotated[int, Field(ge=10, le=10_000)] | None, nuts_draws)
    if isinstance(run, Learner):
        run, dataset = _create_untrained_run(run, dataset), None
    learner, other_dataset = run.learner, dataset
    if dataset is None or dataset.fingerprint == run.config.data.fingerprint:
        base_dataset, other_dataset = dataset or run.dataset, None
    else:
        base_dataset = run.dataset
    source = base_dataset.split(split).reframed(learner.framing)
    shape = resolve_evaluation_shape(learner, source, ways, shots, queries)

    log.info("Fitting a temperature and prediction sets on validation classes")
    held_out = evaluate(
        learner,
        base_dataset.val,
        episodes,
        ways=shape.ways,
        shots=shape.shots,
        queries=queries,
        seed=RECALIBRATION_SEED,
        progress=progress,
    )
    recalibration = Recalibration.fit(held_out.log_probs, held_out.labels, coverage)
    log.info("Predicting, clean and shifted")
    predictions = collect_predictions(
        learner, source, shape, episodes, seed, get_distribution_shifts(source), progress
    )
    if other_dataset is not None:
        other_source = other_dataset.split(split)
        other_shape = resolve_evaluation_shape(learner, other_source, shape.ways, shape.shots, queries)
        predictions[OTHER_DATASET_CONDITION] = collect_predictions(
            learner, other_source, other_shape, episodes, seed, None, progress
        )[CLEAN_CONDITION]
    setting = {
        "model": describe_model(run.config),
        "dataset": base_dataset.name,
        "other_dataset": other_dataset and other_dataset.name,
        "split": split,
        **shape._asdict(),
        "episodes": episodes,
        "seed": seed,
        "transductive": learner.transductive,
        "mirror_average": learner.mirror_average,
        "shift_average": learner.shift_average,
    }
    conditions = {}
    for name, values in predictions.items():
        unshifted = values if name == OTHER_DATASET_CONDITION else predictions[CLEAN_CONDITION]
        conditions[name] = run_calibration_checks(
            values, None if learner.transductive else unshifted, recalibration
        )
    log.info("Predicting with classes of unequal size")
    # If each episode needs an optimization, use a third as many to limit this check's cost.
    is_amortized = learner.encodes_images_alone and not _has_automatic_guide(learner)
    imbalance = unequal_shots_check(
        learner, source, shape.ways, episodes if is_amortized else max(2, episodes // 3), seed
    )
    galleries = _build_galleries(source, shape, seed, predictions[CLEAN_CONDITION])
    diagnosis = Diagnosis(run, setting, recalibration, conditions, galleries, imbalance)
    try:
        store_recalibration(run, shape, recalibration)
    except OSError as error:  # for example, a read-only run directory
        log.warning("The calibration is in the summary, but could not be stored with the run: %s", error)
    return _add_posterior_checks(diagnosis, source, shape, seed, nuts_draws, progress)
