"""A job trains one run of a study, evaluates it, and caches the results in the run directory."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, NamedTuple

from ppl_meta.component.user_code import UserCode
from ppl_meta.data import Dataset, Split
from ppl_meta.data.framing import Framing
from ppl_meta.errors import PplMetaError
from ppl_meta.evaluation.episodes import Evaluation, evaluate
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.presets.features import FEATURE_DATASET_NAME
from ppl_meta.studies.code import HashedUserCode
from ppl_meta.studies.hardware import describe_hardware
from ppl_meta.training.budget import describe_budget
from ppl_meta.training.config import Training
from ppl_meta.training.meta_training import create_training_coroutine
from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from ppl_meta.training.preparation import prepare_dataset
from ppl_meta.training.run import Run
from ppl_meta.training.run_directory import LABEL_FILE, LAST_CHECKPOINT_FILE, RunDirectory
from ppl_meta.training.scheduler import TrainingCoroutine, run_training_coroutines
from ppl_meta.training.specs import merge_settings, serialize_setting
from ppl_meta.utils.atomic_io import wrap_read_errors, write_atomically
from ppl_meta.utils.command_line import parse_set_option
from ppl_meta.utils.metrics import compute_reliability_bins
from ppl_meta.utils.parameters import compute_checksum

log = logging.getLogger("ppl_meta")

Settings = dict[str, Any]
ResultRecord = dict[str, Any]

_MAX_DIRECTORY_PREFIX_LENGTH = 80


def settings_from(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse assignments in the syntax of `--set`.

    Args:
        assignments: Strings such as "inner.rate=0.05". Later ones take precedence.

    Returns:
        The nested settings, such as `{"inner": {"rate": 0.05}}`.
    """
    return reduce(merge_settings, map(parse_set_option, assignments), {})


def resolve_method_settings(method: str, dataset: Dataset, overrides: Settings) -> Settings:
    """Return the preset of `method` for `dataset`, merged with `overrides`."""
    name = FEATURE_DATASET_NAME if dataset.train.framing.features else dataset.name
    settings = merge_settings(get_method_settings(method, name, overrides), overrides)
    return resolve_class_count(settings, dataset)


def resolve_class_count(settings: Settings, dataset: Dataset) -> Settings:
    """Return `settings` with "classes", if it is set, equal to the training class count of `dataset`."""
    return settings | ({"classes": len(dataset.train.classes)} if settings.get("classes") else {})


@dataclass(eq=False)
class DatasetHandle:
    """A `dataset` that is pickled as its `load` function, so that worker processes reload it from disk."""

    load: Callable[[], Dataset]
    dataset: Dataset

    @cached_property
    def is_reloadable(self) -> bool:
        """Whether `load` reproduces `dataset`. It does not if `dataset` was built or modified in memory."""
        try:
            reloaded = _reload_dataset(self.load, self.dataset.train.framing)
            return reloaded.dataset.fingerprint == self.dataset.fingerprint
        except PplMetaError:
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        return _reload_dataset, (self.load, self.dataset.train.framing)


def _reload_dataset(load: Callable[[], Dataset], framing: Framing) -> DatasetHandle:
    return DatasetHandle(load, load().reframed(framing))


class EvaluationSpec(NamedTuple):
    """The episodes on which to evaluate a run, and whether to score calibrated or raw predictions."""

    split: str
    ways: int
    shots: int
    episodes: int
    calibrated: bool = False


@dataclass(eq=False)
class Job:
    """One training run and its evaluations.

    Attributes:
        method: The name of the method, which is stored in the run's configuration.
        data: The data set.
        settings: All settings of the learner and of `meta_train`.
        runs_directory: The parent of `output_directory`.
        pretraining_job: The job that pretrains the encoder.
        pretrained_run_directory: An existing run to initialize from, if there is no `pretraining_job`.
        evaluation_specs: The evaluations to run after training.
        label: The name that `compare` shows for the run.
        name: The prefix of the name of `output_directory`. The default is the method and the data set.
        code: Resolves references to user code in `settings`.
        should_calibrate: Whether to store a calibration even if no evaluation needs one, so that `load_run`
            does not fit it.
    """

    method: str
    data: DatasetHandle
    settings: Settings
    runs_directory: Path
    pretraining_job: "Job | None" = None
    pretrained_run_directory: Path | None = None
    evaluation_specs: set[EvaluationSpec] = field(default_factory=set)
    label: str = ""
    name: str = ""
    code: UserCode | None = None
    should_calibrate: bool = False

    def create_learner(self) -> tuple[Learner, Settings]:
        """Return a new learner, and the keyword arguments for `meta_train`."""
        return create_learner_from_settings(self.settings, self.code)

    def build_learner(self) -> tuple[Learner, Training, Split]:
        """Return a new learner with initialized weights, its training settings and its training split."""
        learner, settings = self.create_learner()
        training = Training.checked(settings)
        split = prepare_dataset(learner, self.data.dataset, training).train
        split.check(training.episode_shape)
        return learner.build(split.image_shape, training.seed, training.ways), training, split

    def compute_cache_key(self) -> tuple[Any, ...]:
        """Return everything that determines the run: settings, user code, data and initial weights."""
        learner, training = create_learner_from_settings(self.settings, self.code)
        return (
            serialize_setting(learner, HashedUserCode()),
            Training.checked(training),
            self.data.dataset.fingerprint,
            self.pretraining_job.output_directory.name
            if self.pretraining_job
            else self.pretrained_run_directory
            and compute_checksum(RunDirectory(self.pretrained_run_directory).read_best_checkpoint().weights),
        )

    @cached_property
    def output_directory(self) -> Path:
        """The run directory, whose name ends with a hash of the cache key."""
        digest = hashlib.sha256(repr(self.compute_cache_key()).encode()).hexdigest()[:10]
        words = re.findall(r"[a-z0-9]+", (self.name or f"{self.method} {self.data.dataset.name}").lower())
        return self.runs_directory / f"{'-'.join(words)[-_MAX_DIRECTORY_PREFIX_LENGTH:].lstrip('-')}-{digest}"

    @property
    def remaining_update_count(self) -> int:
        directory = RunDirectory(self.output_directory)
        has_checkpoint = directory.has_file(LAST_CHECKPOINT_FILE)
        completed_count = directory.read_checkpoint(LAST_CHECKPOINT_FILE).iteration if has_checkpoint else 0
        return self.settings.get("iterations", Training.iterations) - completed_count

    @property
    def is_finished(self) -> bool:
        return all(map(self.has_result, self.evaluation_specs)) and not self.remaining_update_count

    def _get_result_path(self, spec: EvaluationSpec) -> Path:
        stem = f"test-{spec.split}-{spec.ways}-{spec.shots}-{spec.episodes}" + "-calibrated" * spec.calibrated
        return self.output_directory / f"{stem}.json"

    def has_result(self, spec: EvaluationSpec) -> bool:
        return self._get_result_path(spec).exists()

    def read_result(self, spec: EvaluationSpec) -> ResultRecord:
        with wrap_read_errors(self._get_result_path(spec)) as path:
            return json.loads(path.read_text())

    def run_job(self, device: str) -> str | None:
        """Train or resume on `device`, and store the missing evaluations. Return any error message."""
        return run_training_coroutines([self.create_coroutine(device)])[0]

    def create_coroutine(self, device: str) -> TrainingCoroutine[str | None]:
        """Return `run_job` on `device` as a coroutine for `run_training_coroutines`."""
        log.info("Training %s, seed %d", self.label or self.method, self.settings.get("seed", 0))
        try:
            learner, training = self.create_learner()
            run = yield from create_training_coroutine(
                learner,
                self.data.dataset,
                self.output_directory,
                training,
                resume=RunDirectory(self.output_directory).has_run,
                init=self.pretraining_job.output_directory
                if self.pretraining_job
                else self.pretrained_run_directory,
                device=device,
                method=self.method,
                calibrate=self.should_calibrate or any(spec.calibrated for spec in self.evaluation_specs),
            )
            if self.label:
                RunDirectory(self.output_directory).write_file(LABEL_FILE, self.label.encode())
            for spec in sorted(self.evaluation_specs):
                if not self.has_result(spec):
                    with write_atomically(self._get_result_path(spec)) as temporary_path:
                        temporary_path.write_text(json.dumps(self.evaluate_run(run, spec)))
        except PplMetaError as error:
            return str(error)
        return None

    def evaluate_run(self, run: Run, spec: EvaluationSpec) -> ResultRecord:
        """Evaluate `run` on `spec`, and return the scores and the training metadata as JSON data."""
        learner = run.learner
        evaluation = evaluate(
            learner,
            run.dataset.split(spec.split),
            spec.episodes,
            ways=spec.ways,
            shots=spec.shots,
            progress=True,
            raw=not spec.calibrated,
        )
        bins = compute_reliability_bins(evaluation.log_probs.flatten(0, 1), evaluation.labels.flatten())
        image_count = sum(run.dataset.train.counts)
        return {
            **evaluation.summary(),
            **self.compute_extra_metrics(run, spec, evaluation),
            "episode_accuracy": evaluation.episode_accuracy.tolist(),
            "episode_nll": evaluation.episode_nll.tolist(),
            "bins": [column.tolist() for column in bins],
            "history": run.history,
            **describe_budget(run),
            "parameters": sum(weight.numel() for weight in learner.parameters()),
            "trained_parameters": sum(
                weight.numel() for weight in learner.parameters() if weight.requires_grad
            ),
            "seconds": run.history[-1]["seconds"],
            "data_copy": f"{run.config.data.fingerprint['train'][:8]} ({image_count:,} training images)",
            "hardware": describe_hardware(learner.updates.device),
        }

    def compute_extra_metrics(self, run: Run, spec: EvaluationSpec, evaluation: Evaluation) -> ResultRecord:
        """Return additional metrics of `run` to store with `evaluation`. Subclasses override this."""
        return {}
