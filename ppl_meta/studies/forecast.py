"""Estimate the training time of a study by timing single updates."""

import time
from collections.abc import Sequence
from datetime import timedelta

from ppl_meta.acceleration.devices import resolve_device
from ppl_meta.acceleration.execution import Execution
from ppl_meta.evaluation.features import create_episode_sampler
from ppl_meta.studies.jobs import Job
from ppl_meta.training.step import TrainingStep

MIN_UPDATES_FOR_TIMING = 30
"""Timing a job costs about three updates, so this limit keeps the overhead under 10%."""


def _measure_update_seconds(job: Job, device: str) -> float:
    """Return the duration of one eager update of `job` on `device`."""
    learner, training, split = job.build_learner()
    learner.to(resolve_device(device))
    sampler = create_episode_sampler(
        learner, split.subset(range(training.ways)), training.episode_shape, training.augment
    )
    step = TrainingStep(learner, sampler, training, Execution())
    for _ in range(2):  # the first update is a warm-up
        start_time = time.perf_counter()
        step()
        step.pop_metrics()  # synchronizes the device
    return time.perf_counter() - start_time


def forecast_training_time(jobs: Sequence[Job], device: str) -> str:
    """Return a message with the estimated time to finish `jobs` on `device`.

    Jobs that differ only in their seed are timed once. Jobs with fewer than `MIN_UPDATES_FOR_TIMING`
    remaining updates are not timed.
    """
    remaining_updates = {job: job.remaining_update_count for job in jobs if not job.is_finished}
    timed_jobs = [job for job, count in remaining_updates.items() if count >= MIN_UPDATES_FOR_TIMING]
    seconds_per_update: dict[str, float] = {}
    total_seconds = 0.0
    for job in timed_jobs:
        key = repr((job.settings | {"seed": 0}, job.data.dataset.name))
        if key not in seconds_per_update:
            seconds_per_update[key] = _measure_update_seconds(job, device)
        total_seconds += seconds_per_update[key] * remaining_updates[job]
    message = f"{len(remaining_updates)} of {len(jobs)} runs are pending."
    if timed_jobs:
        message += (
            f" Training takes about {timedelta(seconds=round(total_seconds))} on one {device}"
            f"{', or less once compiled' * (device != 'cpu')}, plus validation and evaluation."
        )
    if untimed_count := len(remaining_updates) - len(timed_jobs):
        message += (
            f" {untimed_count} have fewer than {MIN_UPDATES_FOR_TIMING} updates left and were not timed."
        )
    return message
