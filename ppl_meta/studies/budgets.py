"""Create the job for an experiment row under a training budget."""

from dataclasses import replace
from pathlib import Path

from ppl_meta.component.user_code import UserCode
from ppl_meta.data import Dataset
from ppl_meta.models.encoders import Conv4, Pretrained, RelationEncoder, ResNet12, ResNet25, WideResNet
from ppl_meta.studies.jobs import DatasetHandle, Job, Settings, resolve_method_settings
from ppl_meta.studies.rows import Row
from ppl_meta.training.config import Training
from ppl_meta.training.methods import PRETRAIN_METHOD, create_learner_from_settings, get_method_settings
from ppl_meta.training.specs import merge_settings, serialize_setting

SHORT_BUDGET_FRACTION, MIN_UPDATE_COUNT, MIN_VALIDATION_COUNT = 1 / 20, 500, 5
_PRETRAINING_SHARED_KEYS = "iterations", "image_size", "image_resize"


def _get_smoke_overrides(settings: Settings) -> Settings:
    """Return the overrides that reduce `settings` to two updates of a narrow network."""
    learner, _ = create_learner_from_settings(settings)
    encoder, inner_loop = learner.settings["encoder"], learner.settings.get("inner")
    overrides: Settings = {
        "iterations": 2,
        "validation_episodes": 2,
        "validation_queries": 1,
        "queries": 1,
        "tasks": 1,
    }
    if isinstance(encoder, Conv4 | RelationEncoder | ResNet12 | ResNet25 | WideResNet):
        overrides["encoder"] = {"width": 4 if isinstance(encoder, Conv4 | RelationEncoder) else 40}
    if inner_loop and inner_loop.steps > 2:
        overrides["inner"] = {"steps": 2, "test_steps": None}
    return overrides | {key: 2 for key in ("draws", "passes", "size") if key in learner.settings}


def merge_and_rescale_schedule(
    settings: Settings, overrides: Settings, code: UserCode | None = None
) -> Settings:
    """Merge `overrides` into `settings`, and rescale the schedule if they reduce `iterations`.

    `decay_every` and `warm_up` shrink in proportion, and `validate_every` is capped to give at least
    `MIN_VALIDATION_COUNT` validations. Values in `overrides` take precedence over the rescaled ones.
    """
    merged = merge_settings(settings, overrides)
    training = Training.checked(create_learner_from_settings(merged, code)[1])
    ratio = training.iterations / settings["iterations"]
    schedule = {
        "decay_every": max(1, round(ratio * training.decay_every)),
        "warm_up": round(ratio * training.warm_up),
        "validate_every": max(1, min(training.validate_every, training.iterations // MIN_VALIDATION_COUNT)),
    }
    return merge_settings(merged | schedule, overrides) if ratio < 1 else merged


def resolve_budget_settings(
    method: str, dataset: Dataset, row_settings: Settings, budget: str, overrides: Settings
) -> Settings:
    """Merge the preset of `method`, `row_settings`, the limits of `budget` and `overrides`, in that order."""
    iterations = resolve_method_settings(method, dataset, row_settings)["iterations"]
    settings = resolve_method_settings(method, dataset, merge_settings(row_settings, overrides))
    settings["iterations"] = iterations  # the full length, from which the schedule is rescaled
    limits = _get_smoke_overrides(settings) if budget == "smoke" else {}
    if budget == "short":
        limits["iterations"] = min(iterations, max(MIN_UPDATE_COUNT, int(SHORT_BUDGET_FRACTION * iterations)))
    return merge_and_rescale_schedule(settings, merge_settings(limits, overrides))


def add_pretraining_job(job: Job, budget: str, row_settings: Settings, overrides: Settings) -> Job:
    """Return `job` with a `pretraining_job` if its learner requires a pretrained encoder and has none.

    Args:
        job: The meta-training job.
        budget: The name of the pretraining budget.
        row_settings: Overrides of the pretraining preset.
        overrides: The user's overrides. Only `_PRETRAINING_SHARED_KEYS` apply to pretraining.
    """
    learner, _ = job.create_learner()
    encoder, dataset = learner.settings["encoder"], job.data.dataset
    if not learner.needs_pretraining or isinstance(encoder, Pretrained) or dataset.train.framing.features:
        return job
    settings = resolve_budget_settings(
        PRETRAIN_METHOD,
        dataset,
        row_settings | {"encoder": serialize_setting(encoder, UserCode()), "seed": job.settings["seed"]},
        budget,
        {key: value for key, value in overrides.items() if key in _PRETRAINING_SHARED_KEYS},
    )
    return replace(job, pretraining_job=Job(PRETRAIN_METHOD, job.data, settings, job.runs_directory))


def create_row_job(
    row: Row, data: DatasetHandle, budget: str, overrides: Settings, seed: int, runs_directory: Path
) -> Job:
    """Create the job that trains `row` on `data` with `seed`, in a subdirectory of `runs_directory`."""
    row_settings = {"ways": row.ways, "shots": row.shots} | row.settings | {"seed": seed}
    if get_method_settings(row.method, data.dataset.name).get("validation_ways"):
        del row_settings["ways"]  # the preset trains with its own number of ways
    settings = resolve_budget_settings(row.method, data.dataset, row_settings, budget, overrides)
    job = Job(row.method, data, settings, runs_directory, label=row.label)
    return add_pretraining_job(job, budget, row.pretraining, overrides)
