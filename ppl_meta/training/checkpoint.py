"""Record metrics and checkpoints during training, in memory and in the run directory if there is one."""

from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import ppl_meta
from ppl_meta.component.user_code import UserCode
from ppl_meta.data.augmentation import serialize_augmentation
from ppl_meta.data.dataset import CUSTOM_DATASET_NAME, IN_MEMORY_DATASET_NAME, SPLITS, Dataset
from ppl_meta.errors import InputError
from ppl_meta.learners.base.learner import Learner
from ppl_meta.training.config import Training
from ppl_meta.training.run import get_validation_sort_key
from ppl_meta.training.run_directory import (
    BEST_CHECKPOINT_FILE,
    LAST_CHECKPOINT_FILE,
    Checkpoint,
    DataRecord,
    RunConfig,
    RunDirectory,
)
from ppl_meta.training.serialization.loading import load_weights
from ppl_meta.training.serialization.networks import collect_definitions
from ppl_meta.training.specs import (
    fill_missing_defaults,
    restore_inference_version,
    restore_stored_damping,
    serialize_setting,
)
from ppl_meta.training.step import TrainingStep
from ppl_meta.utils.distributed import is_main_process
from ppl_meta.utils.parameters import Weights

_KEYS_CHANGEABLE_ON_RESUME = ("iterations", "execution", "precision", "tasks_at_once")


def get_stored_training_settings(config: RunConfig) -> dict[str, Any]:
    """Return the training settings of `config`, with defaults for those that were added later.

    Runs on custom data sets that predate the `mirror` setting used horizontal flips, and keep them.
    """
    is_mirrored = config.data.classes is not None and not config.training.get("distort")
    return asdict(Training()) | {"mirror": is_mirrored or None} | config.training


class Checkpointer:
    """Holds a run's configuration, history and best weights, and writes them from the main process.

    Args:
        run_directory: The run directory, or None to keep everything in memory.
        learner: The learner being trained.
        dataset: The prepared data set.
        training: The training settings.
        method: The method name to record.
        init: The path of the run that initialized the encoder.
    """

    def __init__(
        self,
        run_directory: RunDirectory | None,
        learner: Learner,
        dataset: Dataset,
        training: Training,
        method: str | None,
        init: str | None,
    ) -> None:
        self.run_directory, self.learner, self.dataset = run_directory, learner, dataset
        self.user_code = UserCode()
        self.writable_directory = run_directory if is_main_process() else None
        is_augmented = training.augment and learner.frozen_encoder is None
        self.config = RunConfig(
            method=method,
            init=init,
            learner=serialize_setting(learner, self.user_code),
            training=asdict(training),
            data=DataRecord(
                name=dataset.name,
                path=str(dataset.path) if dataset.path else None,
                framing=dataset.train.framing,
                classes={name: list(dataset.split(name).classes) for name in SPLITS}
                if dataset.name in (CUSTOM_DATASET_NAME, IN_MEMORY_DATASET_NAME)
                else None,
                fingerprint=dataset.fingerprint,
                augmentation=serialize_augmentation(dataset.train.augmentation if is_augmented else None),
            ),
            versions={"ppl-meta": ppl_meta.__version__}
            | {name: version(name) for name in ("torch", "pyro-ppl", "higher")},
            pretrained=collect_definitions(learner),
        )
        self.history: list[dict[str, Any]] = []
        self.best_weights: Weights | None = None
        self._best_sort_key, self._has_unsaved_best = (-1.0, 0.0), False

    def restore_last_checkpoint(self) -> Checkpoint | None:
        """Restore the learner and the history from the last checkpoint, and return it if it exists."""
        run_directory = self.run_directory
        assert run_directory is not None
        stored_config = run_directory.read_config()
        restore_stored_damping(self.learner, stored_config.learner)
        restore_inference_version(self.learner, stored_config.learner)
        stored_config.learner = fill_missing_defaults(stored_config.learner, self.learner)
        self.config.learner = serialize_setting(self.learner, self.user_code)
        self.config.method, self.config.init = self.config.method or stored_config.method, stored_config.init
        self.config.execution = stored_config.execution
        if not self.dataset.was_recorded_as(stored_config.data.fingerprint):
            raise InputError(
                f"Cannot resume {run_directory.path}: the images are not those that it was trained on."
            )
        old, new = (
            {**config.learner, **get_stored_training_settings(config)}
            for config in (stored_config, self.config)
        )
        if changes := [
            text for key, text in _iter_setting_differences(old, new) if key not in _KEYS_CHANGEABLE_ON_RESUME
        ]:
            raise InputError(f"Cannot resume {run_directory.path} with other settings: {'; '.join(changes)}.")
        if not run_directory.has_file(LAST_CHECKPOINT_FILE):
            return None
        checkpoint = run_directory.read_checkpoint(LAST_CHECKPOINT_FILE)
        if checkpoint.iteration > self.config.training["iterations"]:
            raise InputError(
                f"{run_directory.path} has already made {checkpoint.iteration} updates; "
                "iterations cannot be lower."
            )
        load_weights(self.learner, checkpoint.weights, run_directory.path)
        self.history = [
            record for record in run_directory.read_metrics() if record["iteration"] <= checkpoint.iteration
        ]
        validations = [record for record in self.history if "val_nll" in record]
        if best_record := max(validations, key=get_validation_sort_key, default=None):
            self._best_sort_key = get_validation_sort_key(best_record)
            if (
                best_record["iteration"] == checkpoint.iteration
            ):  # the run may have been killed between the two writes
                self.best_weights = checkpoint.weights
                if not run_directory.has_valid_checkpoint(BEST_CHECKPOINT_FILE, checkpoint.iteration):
                    self._write_best_checkpoint(checkpoint.iteration)
            else:
                self.best_weights = run_directory.read_checkpoint(BEST_CHECKPOINT_FILE).weights
        return checkpoint

    def write_initial_files(self, step: TrainingStep) -> None:
        """Write the configuration and metrics. Call it after one update, so a failed start writes no file."""
        self.config.training["tasks_at_once"] = step.task_chunk_size
        self.config.execution = step.execution_info
        if self.writable_directory:
            self.writable_directory.write_config(self.config, self.user_code.sources)
            self.writable_directory.write_metrics(self.history)

    def record_metrics(self, record: dict[str, Any]) -> None:
        """Append `record` to the history. If it holds a validation, call `save_checkpoint` next."""
        self.history.append(record)
        if self.writable_directory:
            self.writable_directory.append_metrics(record)
        if "val_nll" in record and get_validation_sort_key(record) > self._best_sort_key:
            self._best_sort_key, self._has_unsaved_best = get_validation_sort_key(record), True
            self.best_weights = self._clone_weights()

    def save_checkpoint(self, step: TrainingStep) -> None:
        """Write the last checkpoint, then the best one, which can be recovered from the last."""
        if self.writable_directory:
            checkpoint = Checkpoint(
                self.learner.state_dict(), step.optimizer.state_dict(), step.completed_iterations
            )
            self.writable_directory.write_checkpoint(LAST_CHECKPOINT_FILE, checkpoint)
        if self._has_unsaved_best:
            self._write_best_checkpoint(step.completed_iterations)
            self._has_unsaved_best = False
        if step.execution_info != self.config.execution:
            self.config.execution = step.execution_info
            if self.writable_directory:
                self.writable_directory.write_config(self.config, {})

    def update_best_checkpoint(self, iteration: int) -> None:
        """Replace the best checkpoint, made at `iteration`, with the learner's current weights."""
        self.best_weights = self._clone_weights()
        self._write_best_checkpoint(iteration)

    def _clone_weights(self) -> Weights:
        return {name: value.clone() for name, value in self.learner.state_dict().items()}

    def _write_best_checkpoint(self, iteration: int) -> None:
        if self.writable_directory and self.best_weights:
            self.writable_directory.write_checkpoint(
                BEST_CHECKPOINT_FILE, Checkpoint(self.best_weights, {}, iteration)
            )


def _iter_setting_differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and a description of each nested setting that differs from `old` to `new`."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in ["name"] if old.get("name") != new.get("name") else {**old, **new}:
            yield from _iter_setting_differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, f"{key} was {old!r} and is now {new!r}"
