"""Run the jobs of a study, and aggregate their results over seeds."""

import logging
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ppl_meta.evaluation.seed_intervals import mean_over_seeds
from ppl_meta.studies.jobs import Job, ResultRecord
from ppl_meta.studies.workers import run_on_devices, run_on_slurm

log = logging.getLogger("ppl_meta")

_SEED_AVERAGED_KEYS = "nll", "brier", "ece", "mce", "seconds"


def deduplicate_jobs(jobs: Iterable[Job]) -> list[Job]:
    """Return one job per run directory of `jobs` and their pretraining jobs, with merged evaluation specs."""
    jobs_by_directory: dict[Path, Job] = {}
    for job in jobs:
        if job.pretraining_job:
            jobs_by_directory.setdefault(job.pretraining_job.output_directory, job.pretraining_job)
        jobs_by_directory.setdefault(job.output_directory, job).evaluation_specs |= job.evaluation_specs
    return list(jobs_by_directory.values())


def run_pending_jobs(
    jobs: Sequence[Job], devices: Sequence[str], slurm_options: dict[str, Any] | None = None
) -> dict[Path, str]:
    """Run the unfinished `jobs` on `devices`, or on a cluster if there are `slurm_options`.

    Returns:
        The error message of each failed job, by output directory. A job fails if its pretraining job does.
    """
    pending = [job for job in jobs if not job.is_finished]
    log.info("%d of %d runs are pending.", len(pending), len(jobs))
    failures: dict[Path, str] = {}
    for stage in (
        [job for job in pending if not job.pretraining_job],
        [job for job in pending if job.pretraining_job],
    ):
        for job in stage:
            if job.pretraining_job and job.pretraining_job.output_directory in failures:
                failures[job.output_directory] = failures[job.pretraining_job.output_directory]
        if ready := [job for job in stage if job.output_directory not in failures]:
            errors = run_on_slurm(ready, slurm_options) if slurm_options else run_on_devices(ready, devices)
            failures |= {
                job.output_directory: error
                for job, error in zip(ready, errors, strict=True)
                if error is not None
            }
    return failures


def stack_episode_metric(seed_results: Sequence[ResultRecord], metric: str) -> Tensor:
    """Return the per-episode values of `metric` in `seed_results`, of shape `(num_seeds, num_episodes)`."""
    return torch.tensor([result[f"episode_{metric}"] for result in seed_results], dtype=torch.float64)


def aggregate_seed_results(seed_results: Sequence[ResultRecord]) -> ResultRecord:
    """Average the metrics of `seed_results`, all on the same episodes. Copy other fields from the first."""
    accuracy = mean_over_seeds(stack_episode_metric(seed_results, "accuracy"))
    seed_accuracies = [result["accuracy"] for result in seed_results]
    return {
        **seed_results[0],
        **{key: statistics.fmean(result[key] for result in seed_results) for key in _SEED_AVERAGED_KEYS},
        "accuracy": accuracy.value,
        "ci95": accuracy.ci95,
        "episode_ci95": accuracy.episode_ci95,
        "seed_sd": statistics.stdev(seed_accuracies) if len(seed_results) > 1 else None,
        "seeds": len(seed_results),
    }
