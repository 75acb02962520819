"""A trained learner with its settings, data and history."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ppl_meta.acceleration.devices import resolve_device
from ppl_meta.component.user_code import UserCode
from ppl_meta.data import Dataset, EpisodeSampler, Split, load_dataset
from ppl_meta.data.custom import load_dataset_from_files
from ppl_meta.data.dataset import CUSTOM_DATASET_NAME
from ppl_meta.data.files import resolve_existing_path
from ppl_meta.data.side_information_files import read_side_information
from ppl_meta.data.standard_split import BenchmarkNotFoundError
from ppl_meta.errors import InputError
from ppl_meta.evaluation.features import create_episode_sampler
from ppl_meta.inference.strategies import allow_stored_closed_form
from ppl_meta.learners.base.learner import Learner
from ppl_meta.registry import REGISTRY, resolve_builtin
from ppl_meta.training.calibration import MIN_EPISODES, calibrate_learner
from ppl_meta.training.config import Training
from ppl_meta.training.run_directory import CALIBRATION_FILE, DataRecord, RunConfig, RunDirectory
from ppl_meta.training.serialization.calibration_migrations import (
    get_unfitted_calibration,
    upgrade_calibration,
)
from ppl_meta.training.serialization.loading import load_weights, restore_learner
from ppl_meta.utils.atomic_io import wrap_read_errors
from ppl_meta.utils.memory import NotEnoughMemoryError
from ppl_meta.utils.notebook import render_html_table
from ppl_meta.utils.resources import get_cache_directory

log = logging.getLogger("ppl_meta")


def get_validation_sort_key(record: dict[str, Any]) -> tuple[float, float]:
    """Return a key that orders validation records by accuracy, then by lower NLL."""
    return record["val_accuracy"], -record["val_nll"]


@dataclass(eq=False)
class Run:
    """A trained learner with its settings and metrics, as training and `load_run` return it."""

    learner: Learner = field(repr=False)
    """The learner, with the weights of the best validation."""
    config: RunConfig = field(repr=False)
    """The settings and the data set metadata, as in config.json."""
    history: list[dict[str, Any]] = field(repr=False)
    """The metrics records, as in metrics.jsonl."""
    path: Path | None
    """The run directory, or None if the run was not stored."""
    _load_dataset: Callable[[], Dataset] = field(repr=False)

    @cached_property
    def dataset(self) -> Dataset:
        """The data set that the run was trained on. It is loaded on first access."""
        return self._attach_side_information(self._load_dataset())

    def _attach_side_information(self, dataset: Dataset) -> Dataset:
        path = self.config.training.get("side_information")
        return dataset.with_side_information(read_side_information(path)) if path else dataset

    @property
    def best_validation(self) -> dict[str, Any]:
        """The metrics record of the validation that selected the weights."""
        return max((record for record in self.history if "val_nll" in record), key=get_validation_sort_key)

    @property
    def is_validated(self) -> bool:
        """Whether any validation succeeded, so that `best_validation` exists."""
        return any("val_nll" in record for record in self.history)

    def _repr_html_(self) -> str:
        config = self.config
        best_format = "{val_accuracy:.2%}, with NLL {val_nll:.3f}, at update {iteration:,}"
        rows = {
            "Method": config.method,
            "Parts": ", ".join(
                f"{kind}: {part['name']}" for kind, part in config.learner.items() if isinstance(part, dict)
            ),
            "Data": config.data.path or config.data.name,
            "Validated on": "{}-way {}-shot episodes".format(*self.learner.episode_shape),
            "Updates": f"{max((record['iteration'] for record in self.history), default=0):,}",
            "Best validation": best_format.format(**self.best_validation) if self.is_validated else None,
            "Folder": self.path,
        }
        return render_html_table(f"Run of {type(self.learner).__name__}", rows)

    def calibrate(
        self,
        validation: Callable[[], EpisodeSampler | None],
        folder: RunDirectory | None,
        progress: bool = True,
    ) -> None:
        """Fit the learner's calibration. With too few validation episodes or no data, it stays unfitted.

        Args:
            validation: Returns the sampler of the validation classes, or None if the data are unavailable.
            folder: The run directory in which to store the calibration, if any.
            progress: Whether to show a progress bar.
        """
        learner, episodes = self.learner, self.config.training["validation_episodes"]
        learner.calibration = get_unfitted_calibration(learner, self.config.format)
        if not self.is_validated or episodes < MIN_EPISODES or (sampler := validation()) is None:
            return
        try:
            learner.calibration = calibrate_learner(learner, sampler, episodes, learner.calibration, progress)
        except NotEnoughMemoryError:
            log.warning(
                "Calibration ran out of memory on a single episode. The run keeps its weights with a "
                "default calibration, and is calibrated when it is loaded with more memory."
            )
            return
        if folder:
            try:
                folder.write_calibration(learner.calibration, learner.state_dict())
            except OSError as error:  # for example, a read-only directory
                log.warning("The calibration could not be stored, so it will be fitted again: %s", error)

    def dataset_for(self, name: str | None, path: str | PathLike[str] | None) -> Dataset:
        """Return a data set with the framing that the run's learner expects.

        Args:
            name: A built-in name, or None. If `path` is also None, the result is the run's data set.
            path: The path of custom data, or of a local copy of a built-in data set.
        """
        record = self.config.data
        if path is None and name in (None, record.name):
            return self.dataset
        if name is None and record.name in REGISTRY["dataset"] and record.name != "glyphs":
            with suppress(BenchmarkNotFoundError):  # a path alone is most likely the same data, moved
                return self._attach_side_information(_open_dataset(record, record.name, path))
        return self._attach_side_information(_open_dataset(record, name or CUSTOM_DATASET_NAME, path))

    def note_seen_classes(self, source: Split) -> None:
        """Log a warning if the split `source` shares class names with the run's training split."""
        overlap = set((self.config.data.classes or {}).get("train", ())) & set(source.classes)
        if overlap and source.name != "train":
            log.warning(
                "%d of the %s classes, such as %r, have the names of classes that %s was trained on.",
                len(overlap),
                source.name,
                min(overlap),
                self.path,
            )


def _open_dataset(record: DataRecord, name: str, path: str | PathLike[str] | None) -> Dataset:
    if name == CUSTOM_DATASET_NAME and path is not None:
        return load_dataset_from_files(
            resolve_existing_path(path), 0, record.classes, record.framing
        ).reframed(record.framing)
    return load_dataset(name, path).reframed(record.framing)


def load_recorded_dataset(record: DataRecord) -> Dataset:
    """Load the data set that `record` describes. Raise `InputError` if it is missing or has changed."""
    if record.name != CUSTOM_DATASET_NAME and record.name not in REGISTRY["dataset"]:
        raise InputError(
            "The run's images were given in Python and are not stored. Specify images with --data."
        )
    if record.path is not None and not Path(record.path).exists():
        raise InputError(f"The run's data were at {record.path}, which no longer exists. Specify --data.")
    dataset = _open_dataset(record, record.name, record.path)
    if not dataset.was_recorded_as(record.fingerprint):
        raise InputError(
            f"The images of {record.path or record.name} are not those that the run was trained on. "
            "To use them anyway, specify them with --data."
        )
    return dataset


def load_run(
    path: str | PathLike[str],
    *,
    device: str | torch.device = "auto",
    trust_code: bool = False,
    learner: Learner | None = None,
) -> Run:
    """Load a stored run.

    Args:
        path: The run directory.
        device: A device such as "cpu" or "cuda:1", or "auto" for a GPU if one is available.
        trust_code: Whether to import any code that the run references.
        learner: A learner to load the weights into. No code is then imported.

    Returns:
        The run, whose learner is calibrated and has the weights of the best validation.
    """
    run_directory, target_device = RunDirectory(path), resolve_device(device)
    config = run_directory.read_config()
    learner = restore_learner(
        learner, config.learner, config.pretrained, UserCode(trust_code, run_directory.path)
    )
    training, weights = Training.checked(config.training), run_directory.read_best_checkpoint().weights
    with allow_stored_closed_form():
        learner.build(config.data.framing.shape, training.seed, training.ways)
    learner.to(target_device, weights["updates"].dtype)
    learner.trains_on(training.validation_shape)
    learner.framing = config.data.framing
    load_weights(learner, weights, run_directory.path)
    run = Run(
        learner,
        config,
        run_directory.read_metrics(),
        run_directory.path,
        lambda: load_recorded_dataset(config.data),
    )
    if (stored_calibration := run_directory.read_calibration(learner.state_dict())) is not None:
        with wrap_read_errors(run_directory.path / CALIBRATION_FILE):
            learner.calibration = upgrade_calibration(stored_calibration, learner, config.format)
    else:  # the run was stopped early, or stored by release 0.1.0
        with torch.inference_mode(False):
            run.calibrate(lambda: _create_local_val_sampler(run), run_directory)
    return run


def _create_local_val_sampler(run: Run) -> EpisodeSampler | None:
    """Create the validation sampler of `run`, or return None if its data are not available locally."""
    record = run.config.data
    if record.path is None and record.name in REGISTRY["dataset"]:
        downloads = getattr(resolve_builtin("dataset", record.name), "downloads", ())
        if not all(any(get_cache_directory().glob(f"downloads/*/{download.name}")) for download in downloads):
            return None
    try:
        return create_episode_sampler(run.learner, run.dataset.val, run.learner.episode_shape)
    except (InputError, OSError):
        return None
