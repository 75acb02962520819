"""The base class of sweep plans, and the plan that trains each variant end to end."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppl_meta.learners.base.combination import is_two_covariance
from ppl_meta.learners.presets.settings import TWO_COVARIANCE
from ppl_meta.studies.budgets import add_pretraining_job, merge_and_rescale_schedule
from ppl_meta.studies.code import InMemoryUserCode
from ppl_meta.studies.jobs import (
    DatasetHandle,
    EvaluationSpec,
    Job,
    Settings,
    resolve_class_count,
    resolve_method_settings,
)
from ppl_meta.studies.sweeps.scoring import VariantJob
from ppl_meta.training.checkpoint import get_stored_training_settings
from ppl_meta.training.run import Run
from ppl_meta.training.specs import create_part, merge_settings, serialize_setting

DEFAULT_SWEEP_METHOD = "bayes-prototypes"
DEFAULT_PARTS = {"prior": "gaussian", "guide": "conjugate", "likelihood": "generative"}
TWO_COVARIANCE_PARTS = dict.fromkeys(DEFAULT_PARTS, TWO_COVARIANCE)


def get_spec_name(spec: Any) -> Any:
    """Return the name in `spec`, which is either a name or a dictionary of settings."""
    return spec["name"] if isinstance(spec, dict) else spec


@dataclass
class SweepPlan(ABC):
    """Creates the jobs of a sweep from the overrides of its variants."""

    run: Run | None
    data: DatasetHandle
    evaluation_spec: EvaluationSpec
    runs_directory: Path
    code: InMemoryUserCode

    @abstractmethod
    def iter_fallback_settings(self, overrides: Settings) -> Iterator[Settings]:
        """Yield settings that may make `overrides` trainable when added to them, in order of preference."""

    @abstractmethod
    def create_job(self, overrides: Settings, seed: int) -> Job:
        """Create the job that trains the variant with `overrides` and `seed`."""

    def validate_variant(self, overrides: Settings) -> None:
        """Raise any error that the variant with `overrides` would raise before its first update."""
        learner, training, _ = self.create_job(overrides, 0).build_learner()
        learner.check_trainable(training.episode_shape)
        learner.require_ways(self.evaluation_spec.ways)

    def _get_replacement_parts(self, base_settings: Settings, overrides: Settings) -> Settings:
        """Return the other parts of `base_settings` to replace if `overrides` switch the model.

        The two-covariance prior, guide and likelihood only work together, so a variant that selects or
        replaces one of them must do the same for all three.
        """
        if overrides.get("program") or not (overridden := overrides.keys() & DEFAULT_PARTS):
            return {}
        settings = merge_settings(base_settings, overrides)
        parts = {
            kind: settings.get(kind) and create_part(kind, settings[kind], self.code)
            for kind in DEFAULT_PARTS
        }
        if not is_two_covariance(parts):
            return {}
        is_selected = is_two_covariance({kind: parts[kind] if kind in overridden else None for kind in parts})
        return {
            kind: name
            for kind, name in (TWO_COVARIANCE_PARTS if is_selected else DEFAULT_PARTS).items()
            if kind not in overridden and get_spec_name(base_settings.get(kind)) != name
        }


class EndToEndPlan(SweepPlan):
    """Trains a whole network per variant, from the settings of `run` or from the preset of a method."""

    def iter_fallback_settings(self, overrides: Settings) -> Iterator[Settings]:
        # A preset selects compatible parts itself, but the settings of a run name all three.
        if self.run and not overrides.get("method"):
            yield self._get_replacement_parts(serialize_setting(self.run.learner, self.code), overrides)
        else:
            yield {}

    def create_job(self, overrides: Settings, seed: int) -> Job:
        overrides, run, dataset = dict(overrides), self.run, self.data.dataset
        method = overrides.pop("method", None)
        if run and not method:
            settings = resolve_class_count(
                serialize_setting(run.learner, self.code) | get_stored_training_settings(run.config), dataset
            )
            method = run.config.method or settings["name"]
        else:
            method, run = method or DEFAULT_SWEEP_METHOD, None
            episode_shape = {"shots": self.evaluation_spec.shots}
            if not resolve_method_settings(method, dataset, {}).get("validation_ways"):
                episode_shape["ways"] = self.evaluation_spec.ways
            # Keep the preset's `iterations`, from which the schedule is rescaled.
            other_overrides = {key: value for key, value in overrides.items() if key != "iterations"}
            settings = resolve_method_settings(
                method, dataset, merge_settings(episode_shape, other_overrides)
            )
        settings = merge_and_rescale_schedule(settings, overrides, self.code) | {"seed": seed}
        job = VariantJob(method, self.data, settings, self.runs_directory, code=self.code)
        if run and run.config.init and "encoder" not in overrides:
            job.pretrained_run_directory = Path(run.config.init)
            return job
        return add_pretraining_job(job, "paper", {}, overrides)
