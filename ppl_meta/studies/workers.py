"""Run independent jobs in parallel, on local devices or on a Slurm cluster."""

import logging
import math
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import batched, chain
from typing import Any

import torch

from ppl_meta.acceleration.devices import resolve_device
from ppl_meta.errors import InputError
from ppl_meta.studies.jobs import Job
from ppl_meta.training.scheduler import run_training_coroutines
from ppl_meta.utils.resources import get_free_memory

log = logging.getLogger("ppl_meta")

_MAX_TIMEOUTS = 20
MAX_RUNS_PER_GPU = 4
_MIN_FREE_MEMORY_FRACTION = 0.7  # of a GPU, for another run to start on it
_worker_device = "cpu"


def resolve_devices(names: Sequence[str]) -> list[str]:
    """Validate the device `names`. If there are none, return all GPUs, or the CPU if there is no GPU."""
    default_devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]
    return [str(resolve_device(name)) for name in names] or default_devices


def _init_worker(device_queue: "multiprocessing.Queue[str]", thread_count: int) -> None:
    """Assign the next device in `device_queue`, and `thread_count` threads, to this worker process."""
    global _worker_device
    _worker_device = device_queue.get()
    torch.set_num_threads(thread_count)


def _run_jobs_in_worker(jobs: Sequence[Job]) -> list[str | None]:
    return run_on_device(jobs, _worker_device)


def run_on_device(jobs: Sequence[Job], device: str) -> list[str | None]:
    """Run `jobs` in this process, several at a time if `device` is a GPU. Return each job's error message.

    Most kernels of a step are too small to fill a GPU, so the steps of runs on separate streams overlap.
    """
    if len(jobs) <= 1 or (target_device := resolve_device(device)).type != "cuda":
        return [job.run_job(device) for job in jobs]
    torch.cuda.synchronize(target_device)  # the new streams do not wait for the default one
    min_free_bytes = _MIN_FREE_MEMORY_FRACTION * torch.cuda.mem_get_info(target_device)[1]
    return run_training_coroutines(
        [job.create_coroutine(device) for job in jobs],
        [torch.cuda.stream(torch.cuda.Stream(target_device)) for _ in range(MAX_RUNS_PER_GPU)],
        lambda: get_free_memory(target_device) >= min_free_bytes,
    )


def _are_jobs_picklable(jobs: Sequence[Job]) -> bool:
    """Return whether a worker process can reload the data and the user code of all `jobs`."""
    if all(job.data.is_reloadable and not getattr(job.code, "registered_objects", None) for job in jobs):
        return True
    log.info("The data or parts exist only in this process, so the jobs run on one device.")
    return False


def run_on_devices(jobs: Sequence[Job], devices: Sequence[str]) -> list[str | None]:
    """Run `jobs` with one worker process for each of `devices`. Return each job's error message, or None."""
    if len(devices) == 1 or len(jobs) <= 1 or not _are_jobs_picklable(jobs):
        return run_on_device(jobs, devices[0])
    context = multiprocessing.get_context("spawn")
    device_queue = context.Queue()
    for device in devices:
        device_queue.put(device)
    thread_count = max(1, torch.get_num_threads() // len(devices))
    batch_size = 1 if "cpu" in devices else min(MAX_RUNS_PER_GPU, math.ceil(len(jobs) / len(devices)))
    with ProcessPoolExecutor(len(devices), context, _init_worker, (device_queue, thread_count)) as pool:
        return list(chain.from_iterable(pool.map(_run_jobs_in_worker, batched(jobs, batch_size))))


class _RequeueableJobRunner:
    """Runs a job. submitit requeues a timed-out job only if its callable has a `checkpoint` method."""

    def __call__(self, job: Job) -> str | None:
        return job.run_job("auto")

    def checkpoint(self, job: Job) -> Any:
        """Resubmit `job` unchanged, because it resumes from its run directory."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job)


def _add_slurm_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Add default resource requests to `options`. Many clusters otherwise allocate one CPU and a few GB."""
    defaults = {"cluster": "slurm", "gpus_per_node": 1, "timeout_min": 24 * 60}
    # sbatch rejects two forms of the same request.
    if "slurm_cpus_per_gpu" not in options:
        defaults["cpus_per_task"] = 4
    if not options.keys() & {"slurm_mem_per_cpu", "slurm_mem_per_gpu"}:
        defaults["mem_gb"] = 32
    return defaults | options


def run_on_slurm(jobs: Sequence[Job], options: dict[str, Any]) -> list[str | None]:
    """Submit `jobs` as one job array, and wait for them. Return each job's error message, or None.

    `options` are passed to submitit. With `cluster="local"`, the jobs run on this machine.
    """
    try:
        import submitit
    except ImportError:
        raise InputError("submitit is not installed. Install ppl-meta's slurm extra.") from None
    options = _add_slurm_defaults(options)
    try:
        executor = submitit.AutoExecutor(
            jobs[0].runs_directory.with_name("slurm"),
            str(options.pop("cluster")),
            slurm_max_num_timeout=_MAX_TIMEOUTS,
        )
        executor.update_parameters(**options)
    except (AssertionError, RuntimeError, NameError, ValueError) as error:
        raise InputError(f"Cannot submit to Slurm: {error}") from None
    return [
        f"The Slurm job failed; see {slurm_job.paths.stderr}."
        if slurm_job.exception()
        else slurm_job.result()
        for slurm_job in executor.map_array(_RequeueableJobRunner(), jobs)
    ]
