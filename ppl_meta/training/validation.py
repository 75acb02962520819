"""Compute validation metrics during training."""

import logging
import math
import time
from typing import Any

from ppl_meta.acceleration.execution import Execution
from ppl_meta.data import EpisodeSampler
from ppl_meta.evaluation.episodes import evaluate_episodes
from ppl_meta.evaluation.schedules import collect_schedules
from ppl_meta.learners.base.learner import Learner
from ppl_meta.training.step import TrainingStep
from ppl_meta.utils.memory import NotEnoughMemoryError, wrap_oom_errors

log = logging.getLogger("ppl_meta")

SCHEDULE_EPISODE_COUNT = 8
VALIDATION_SKIPPED_KEY = "val_skipped"
VALIDATION_SEED = 1  # the same episodes for every run, and not those that `evaluate` draws by default


def validate_with_oom_retry(
    step: TrainingStep, sampler: EpisodeSampler, execution: Execution
) -> dict[str, Any]:
    """Return the validation metrics. If memory runs out, release the CUDA graphs of `step` and retry once.

    The result is empty if the predictions are not finite. It holds only `VALIDATION_SKIPPED_KEY` if a single
    episode does not fit in memory.
    """
    for _ in range(2):
        try:
            with wrap_oom_errors("Validation", "validation_ways or validation_queries"):
                return _run_validation(step, sampler, execution)
        except NotEnoughMemoryError:
            pass  # release the graphs after the traceback, and its tensors, have been freed
        step.release_graphs()
    log.warning(
        "Update %d: validation skipped, as not one episode fits in memory. Lower validation_queries.",
        step.completed_iterations,
    )
    return {VALIDATION_SKIPPED_KEY: True}


def _run_validation(step: TrainingStep, sampler: EpisodeSampler, execution: Execution) -> dict[str, Any]:
    training, start_time = step.training, time.perf_counter()
    result = evaluate_episodes(
        step.learner, sampler, training.validation_episodes, VALIDATION_SEED, execution=execution
    )
    if step.completed_iterations > training.validate_every:  # the first validation also loads the kernels
        execution.report_remaining_time(
            (time.perf_counter() - start_time)
            * (training.iterations - step.completed_iterations)
            / training.validate_every
        )
    if not math.isfinite(result.nll):
        log.warning("Update %d: validation predictions are not finite", step.completed_iterations)
        return {}
    log.info(
        "Update %d: validation accuracy %.2f%% ± %.2f",
        step.completed_iterations,
        100 * result.accuracy,
        100 * result.ci95,
    )
    return {
        "val_accuracy": result.accuracy,
        "val_ci95": result.ci95,
        "val_nll": result.nll,
    } | _compute_schedule_metrics(step.learner, sampler)


def _compute_schedule_metrics(learner: Learner, sampler: EpisodeSampler) -> dict[str, Any]:
    """Return the mean and std over episodes of the hyperprior's step rates and ensemble weights."""
    if getattr(learner, "hyperprior", None) is None:
        return {}
    record: dict[str, Any] = {}
    schedules = collect_schedules(learner, sampler, SCHEDULE_EPISODE_COUNT, VALIDATION_SEED)
    for name, values in schedules._asdict().items():
        record |= {name: values.double().mean(0).tolist(), f"{name}_sd": values.double().std(0).tolist()}
    return record
