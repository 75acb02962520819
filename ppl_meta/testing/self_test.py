"""Compare a few updates on a device's accelerated path with eager PyTorch, for each method and part."""

import copy
import logging
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from tqdm import tqdm

from ppl_meta.acceleration.cuda_graph import WARMUP_CALL_COUNT
from ppl_meta.acceleration.devices import create_training_execution, resolve_device
from ppl_meta.acceleration.execution import Execution
from ppl_meta.errors import summarize_error
from ppl_meta.testing.cases import SelftestCase, select_cases
from ppl_meta.training.step import TrainingStep
from ppl_meta.utils.resources import get_cpu_count, get_free_memory

_MIN_COMPARISONS, _MAX_COMPARISONS, _TIMED_UPDATE_COUNT = 3, 21, 5
_BYTES_PER_PROCESS = 3 * 2**30
# Rounding occasionally flips a pooling decision. The error of a first-order gradient is much larger.
_GRADIENT_TOLERANCE = 0.02
_WEIGHT_UPDATE_TOLERANCE = 0.5  # Adam amplifies the rounding noise of weights that have no gradient
_LOSS_TOLERANCE = 0.05


def selftest(
    device: str = "auto",
    execution: str = "auto",
    only: Sequence[str] = (),
    progress: bool = False,
    *,
    all_cases: bool = False,
    on_result: Callable[[dict[str, Any]], None] | None = None,
) -> list[dict[str, Any]]:
    """Check that methods and parts train on this machine's accelerated path as they do in eager PyTorch.

    Cases run in parallel subprocesses, so call this under `if __name__ == "__main__"`.

    Args:
        device: A device such as "cpu" or "cuda:1", or "auto" for a GPU if one is available.
        execution: The mode to test, as in `Training`. "auto" is "compiled" on a GPU and "eager" on a CPU.
        only: The names of the cases to run, such as "abpml" or "guide flow". By default a CPU runs every
            case, and a GPU runs a subset that compiles quickly.
        progress: Whether to show a progress bar.
        all_cases: Whether a GPU also runs every case when `only` is empty.
        on_result: A function to call with each row as soon as its case finishes.

    Returns:
        One dictionary per case, with the keys `case`, `passed`, `reason` (None if it passed), `captured`,
        `fused`, `error` (relative to eager), `path`, `ms` (per update) and `seconds` (for the case).
    """
    target_device = resolve_device(device)
    selected = select_cases(target_device, only, all_cases)
    available_bytes = min(map(get_free_memory, {target_device, torch.device("cpu")}))
    process_count = max(1, min(len(selected), get_cpu_count(), available_bytes // _BYTES_PER_PROCESS))
    # A case spends much of its time generating code on one core, so the cases can share their threads.
    compile_threads = min(get_cpu_count(), 2 * (get_cpu_count() // process_count))
    context = multiprocessing.get_context(
        "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    )
    context.set_forkserver_preload([__name__, "ppl_meta.api", "torch._dynamo"])

    def run_in_subprocess(name: str) -> dict[str, Any]:
        start_time = time.perf_counter()
        try:
            with ProcessPoolExecutor(1, context, _initialize_worker, (compile_threads,)) as process:
                row = process.submit(run_case, name, selected[name], target_device, execution).result()
        except BrokenProcessPool:
            row = _create_result_row(name, "its process crashed")
        return row | {"seconds": round(time.perf_counter() - start_time, 1)}

    pool = ThreadPoolExecutor(process_count)
    try:
        futures = [pool.submit(run_in_subprocess, name) for name in selected]
        for future in tqdm(
            as_completed(futures), "Testing", len(futures), leave=False, disable=None if progress else True
        ):
            if on_result:
                with tqdm.external_write_mode():
                    on_result(future.result())
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker(compile_threads: int) -> None:
    from torch._inductor import config

    logging.getLogger("ppl_meta").setLevel(logging.ERROR)  # the result row reports any fallback
    torch.set_num_threads(1)
    config.compile_threads, torch.backends.cudnn.allow_tf32 = compile_threads, False


def _create_result_row(name: str, reason: str | None, **fields: Any) -> dict[str, Any]:
    defaults = {"ms": None, "captured": False, "fused": False, "error": None, "path": None}
    return {"case": name, "passed": reason is None, "reason": reason} | defaults | fields


def run_case(name: str, case: SelftestCase, device: torch.device, execution: str) -> dict[str, Any]:
    """Run `case` on `device` in the mode `execution`, and return its result row, labeled `name`."""
    try:
        learner, training = case.build_learner(device, execution)
        with closing(
            create_training_execution(training.execution, training.precision, training.iterations, device)
        ) as accelerated:
            sampler = case.create_sampler(learner, training, is_accelerated=False)
            reference_step = TrainingStep(copy.deepcopy(learner), sampler, training, Execution(kernels=False))
            sampler = case.create_sampler(learner, training, is_accelerated=True)
            return _compare_with_eager(
                name, TrainingStep(learner, sampler, training, accelerated), reference_step
            )
    except Exception as error:
        return _create_result_row(name, summarize_error(error))


def _compare_with_eager(name: str, step: TrainingStep, reference_step: TrainingStep) -> dict[str, Any]:
    step()
    while step.execution_info.compiling:
        time.sleep(0.5)
        if step.execution.load_compiled_stages():
            step.release_graphs()
    for _ in range(WARMUP_CALL_COUNT if step.device.type == "cuda" else 0):
        step()
    is_mixed_precision = step.execution.convolution_dtype is not None
    tolerances = {"loss": _LOSS_TOLERANCE} | (
        {}
        if is_mixed_precision
        else {"gradient": _GRADIENT_TOLERANCE, "weight update": _WEIGHT_UPDATE_TOLERANCE}
    )
    errors = _compute_median_errors(step, reference_step, list(tolerances.values()))
    info = step.execution_info
    failures = list(info.shortfalls)
    if step.pop_metrics()["skipped"]:
        failures.append("an update was not finite")
    for (quantity, tolerance), error in zip(tolerances.items(), errors, strict=False):
        if not error <= tolerance:
            failures.append(f"the {quantity} differs from eager PyTorch's by {error:.1%}")
    if step.device.type == "cuda" and info.mode != "eager" and not (info.captured or failures):
        failures.append("the step was not captured")
    reported_error = errors[0 if is_mixed_precision else 1]
    return _create_result_row(
        name,
        "; ".join(failures) or None,
        ms=round(statistics.median(_measure_update_ms(step) for _ in range(_TIMED_UPDATE_COUNT)), 2),
        captured=info.captured,
        fused=info.mode == "compiled" and not step.execution.fallback_reasons,
        error=reported_error if reported_error < float("inf") else None,
        path=str(info),
    )


def _compute_median_errors(
    step: TrainingStep, reference_step: TrainingStep, tolerances: list[float]
) -> list[float]:
    """Return the median update errors over a few updates, or over more if one exceeds its `tolerances`.

    A pooling decision that rounding flips affects only some updates, whereas a bug affects them all.
    """
    samples: list[list[float]] = []
    for sample_count in (_MIN_COMPARISONS, _MAX_COMPARISONS):
        samples += [_compute_update_errors(step, reference_step) for _ in range(sample_count - len(samples))]
        medians = [statistics.median(column) for column in zip(*samples, strict=True)]
        if all(median <= tolerance for median, tolerance in zip(medians, tolerances, strict=False)):
            break
    return medians


def _compute_update_errors(step: TrainingStep, reference_step: TrainingStep) -> list[float]:
    """Update both steps from one state. Return the relative errors in loss, gradient and weight update."""
    reference_step.learner.load_state_dict(step.learner.state_dict())
    reference_step.restore_state(step.completed_iterations, step.optimizer.state_dict())
    initial_weights, results = parameters_to_vector(step.learner.parameters()).detach(), []
    for current_step in (step, reference_step):
        current_step()
        weight_update = parameters_to_vector(current_step.learner.parameters()).detach() - initial_weights
        results.append((*current_step.latest_loss_and_gradient, weight_update))
    return [_compute_relative_error(actual, expected) for actual, expected in zip(*results, strict=True)]


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float(
        ((actual - expected).norm() / expected.norm().clamp(min=1e-12)).nan_to_num(float("inf"), float("inf"))
    )


def _measure_update_ms(step: TrainingStep) -> float:
    start_time = time.perf_counter()
    step()
    step.pop_metrics()  # synchronizes with the device
    return 1000 * (time.perf_counter() - start_time)
