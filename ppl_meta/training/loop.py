"""The training loop that all methods share."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tqdm import tqdm

from ppl_meta.acceleration.devices import create_evaluation_execution
from ppl_meta.data import EpisodeSampler
from ppl_meta.errors import DivergenceError
from ppl_meta.training.checkpoint import Checkpointer
from ppl_meta.training.non_finite import describe_first_non_finite
from ppl_meta.training.step import TrainingStep
from ppl_meta.training.validation import validate_with_oom_retry

log = logging.getLogger("ppl_meta")

MetricsCallback = Callable[[dict[str, Any]], object]

METRICS_INTERVAL = 25
CHECKPOINT_INTERVAL_SECONDS = 120


class TrainingLoop:
    """The remaining updates of a run, with periodic validation and checkpoints. The caller must close it.

    Args:
        step: The training step, which counts the completed updates.
        validation: The sampler of validation episodes.
        checkpointer: Records metrics and writes checkpoints.
        callbacks: Functions to call with each metrics record.
        progress: Whether to show a progress bar.
    """

    def __init__(
        self,
        step: TrainingStep,
        validation: EpisodeSampler,
        checkpointer: Checkpointer,
        callbacks: Sequence[MetricsCallback],
        progress: bool,
    ) -> None:
        self.step, self.validation, self.checkpointer, self.callbacks = (
            step,
            validation,
            checkpointer,
            callbacks,
        )
        self._first_iteration, self._saved_iteration = (
            step.completed_iterations + 1,
            step.completed_iterations,
        )
        self._last_save_time, history = time.monotonic(), checkpointer.history
        self._start_time = self._last_save_time - (history[-1]["seconds"] if history else 0)
        self._validation_execution = create_evaluation_execution(step.device)
        self._progress_bar = tqdm(
            desc="Training",
            initial=step.completed_iterations,
            total=step.training.iterations,
            disable=None if progress else True,
        )

    @property
    def is_finished(self) -> bool:
        return self.step.completed_iterations >= self.step.training.iterations

    def run_iteration(self) -> None:
        """Make one update, followed by any metrics record, validation and checkpoint that is due."""
        step, checkpointer = self.step, self.checkpointer
        step()
        self._progress_bar.update()
        iteration = step.completed_iterations
        if iteration == self._first_iteration:
            checkpointer.write_initial_files(step)
            self._initial_execution_info = step.execution_info
            log.info("Training on %s", self._initial_execution_info)
        should_validate = iteration % step.training.validate_every == 0 or self.is_finished
        record: dict[str, Any] = {}
        if should_validate or iteration % METRICS_INTERVAL == 0:
            record = {"iteration": iteration, **step.pop_metrics()}
            _check_divergence(step, [*checkpointer.history[-METRICS_INTERVAL:], record])
            if should_validate:
                record |= validate_with_oom_retry(step, self.validation, self._validation_execution)
            record["seconds"] = round(time.monotonic() - self._start_time, 2)
            checkpointer.record_metrics(record)
        if (
            should_validate
            or iteration == self._first_iteration
            or time.monotonic() - self._last_save_time > CHECKPOINT_INTERVAL_SECONDS
        ):
            self.save_checkpoint()
        if record.get("loss") is not None:
            self._progress_bar.set_postfix(loss=f"{record['loss']:.3f}", accuracy=f"{record['accuracy']:.1%}")
        for callback in self.callbacks if record else ():
            callback(dict(record))
        if self.is_finished and step.execution_info != self._initial_execution_info:
            log.info("Trained on %s", step.execution_info)

    def save_checkpoint(self) -> None:
        """Write a checkpoint of the last completed update, unless it has one."""
        if self._saved_iteration < self.step.completed_iterations:
            self.checkpointer.save_checkpoint(self.step)
            self._saved_iteration, self._last_save_time = self.step.completed_iterations, time.monotonic()

    def close(self) -> None:
        """Close the progress bar, stop any compilation for validation, and free the CUDA graphs."""
        self._progress_bar.close()
        self._validation_execution.close()
        self.step.release_graphs()


def _check_divergence(step: TrainingStep, records: list[dict[str, Any]]) -> None:
    """Raise `DivergenceError` if `records` show that most of the recent updates were skipped."""
    iteration = step.completed_iterations
    window_start = max(
        (record["iteration"] for record in records if record["iteration"] <= iteration - METRICS_INTERVAL),
        default=0,
    )
    window_size = iteration - window_start
    skipped_count = sum(record["skipped"] for record in records if record["iteration"] > window_start)
    is_window_complete = window_size >= METRICS_INTERVAL or iteration == step.training.iterations
    if not is_window_complete or 2 * skipped_count <= window_size:
        return
    causes = (
        describe_first_non_finite(step.learner, chunk, step.execution.convolution_dtype)
        for lag in (1, 2, 3)
        for chunk in step.split_into_chunks(
            step.sample_episode(torch.tensor(iteration - lag, device=step.device))
        )
    )
    raise DivergenceError(
        f"The loss or its gradient was not finite in {skipped_count} of the last {window_size} updates. "
        f"{next((cause + ' ' for cause in causes if cause), '')}"
        "If the model is correct, lower inner.rate or learning_rate."
    )
