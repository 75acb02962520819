"""The `sweep` function."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ppl_meta.component.settings import EpisodeCount, validate_setting
from ppl_meta.data import Dataset, Split, load_dataset
from ppl_meta.errors import IncompatibleError, InputError
from ppl_meta.structures.episode import EpisodeShape, PerClassCount, WayCount
from ppl_meta.studies.code import InMemoryUserCode
from ppl_meta.studies.jobs import DatasetHandle, EvaluationSpec, Job, ResultRecord, Settings
from ppl_meta.studies.runner import deduplicate_jobs, run_pending_jobs
from ppl_meta.studies.sweeps.frozen_encoder import EMBEDDING_SETTING_KEYS, FrozenEncoderPlan
from ppl_meta.studies.sweeps.plans import EndToEndPlan, SweepPlan
from ppl_meta.studies.sweeps.ranking import SCORE_COLUMNS, compare_variants, rank_variants
from ppl_meta.studies.sweeps.result import Sweep
from ppl_meta.studies.sweeps.variants import SettingValues, Variant, expand_variant_grid, serialize_settings
from ppl_meta.studies.workers import resolve_devices
from ppl_meta.training.run import Run, load_recorded_dataset, load_run
from ppl_meta.training.specs import merge_settings

log = logging.getLogger("ppl_meta")

SeedCount = Annotated[int, Field(ge=1, le=100)]


def sweep(
    run: Run | str | PathLike[str] | None,
    vary: Mapping[str, SettingValues],
    out: str | PathLike[str] | None = None,
    *,
    dataset: Dataset | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: int = 1,
    end_to_end: bool = False,
    split: str = "val",
    ways: int | None = None,
    shots: int | None = None,
    episodes: int = 600,
    device: str | Sequence[str] = "auto",
    trust_code: bool = False,
) -> Sweep:
    """Train every combination of the values in `vary` on the same embeddings, and rank them by evidence.

    Args:
        run: The run whose encoder to freeze, or its directory. If None, `dataset` must contain features, or
            `settings` must name a pretrained "encoder".
        vary: Each setting's values, such as `{"prior": ["gaussian", MyPrior()], "inner.rate": [0.1, 1]}`.
            To name the values, pass a mapping from names to values instead of a list.
        out: The output directory for the runs, the report and the tables. Finished runs in it are reused,
            and unfinished runs resume. If None, nothing is saved.
        dataset: The data set. The default is that of `run`.
        settings: Overrides for every variant, such as `{"iterations": 500}`.
        seeds: The number of training seeds per variant. The intervals include the variance between seeds.
        end_to_end: Whether to train a whole network for each variant. "method" may then be set or varied.
        split: The split to evaluate on. Selecting on "val" keeps "test" unseen for the final evaluation.
        ways: The number of classes in an evaluation episode. The default is that of `run`, or 5.
        shots: The number of support images per class. The default is that of `run`, or 1.
        episodes: The number of evaluation episodes.
        device: One or more devices, each of which runs one job at a time. "auto" selects all GPUs, or the
            CPU if there is no GPU.
        trust_code: Whether to import user code that the run directory references.

    Returns:
        The scores of the variants, best first, with their paired differences and the report.
    """
    code, seeds = InMemoryUserCode(), validate_setting("seeds", SeedCount, seeds)
    devices = resolve_devices(
        [name for name in ([device] if isinstance(device, str) else device) if name != "auto"]
    )
    shared_settings = serialize_settings(settings or {}, code)
    variants = expand_variant_grid(vary, shared_settings, code)
    if run is not None and not isinstance(run, Run):
        run = load_run(run, device=devices[0], trust_code=trust_code)
    data = _create_dataset_handle(run, dataset)
    spec = _create_evaluation_spec(run, data.dataset.split(split), ways, shots, episodes)

    with ExitStack() as stack:
        directory = Path(out or stack.enter_context(tempfile.TemporaryDirectory())).expanduser().resolve()
        plan = (EndToEndPlan if end_to_end else FrozenEncoderPlan)(run, data, spec, directory / "runs", code)
        if isinstance(plan, FrozenEncoderPlan):
            for key in (key for key in vary if key.partition(".")[0] in EMBEDDING_SETTING_KEYS):
                raise InputError(f"Varying {key} changes the embeddings, so it requires --end-to-end.")
            plan.init_base_settings(shared_settings)
        fallbacks, errors = _validate_variants(plan, variants)
        directory.mkdir(parents=True, exist_ok=True)
        if isinstance(plan, FrozenEncoderPlan):
            plan.train_shared_embedding(devices[0])
        jobs = {
            variant.label: [
                _create_variant_job(plan, variant, fallbacks[variant.label], seed, bool(out))
                for seed in range(seeds)
            ]
            for variant in variants
            if variant.label in fallbacks
        }
        failures = run_pending_jobs(
            deduplicate_jobs(job for seed_jobs in jobs.values() for job in seed_jobs), devices
        )
        results = {}
        for label, seed_jobs in jobs.items():
            if failed_jobs := [job for job in seed_jobs if job.output_directory in failures]:
                errors[label] = failures[failed_jobs[0].output_directory]
            else:
                results[label] = [job.read_result(spec) for job in seed_jobs]
    _require_trainable_variant(len(results), errors)

    display_values = {variant.label: variant.display_values for variant in variants}
    rows: list[ResultRecord] = [
        {
            "label": label,
            "settings": display_values[label] | _flatten_settings(fallbacks[label]),
            **row,
            "refused": None,
            "runs": [str(job.output_directory) for job in jobs[label]] if out else [],
        }
        for row in rank_variants(results)
        for label in [row["label"]]
    ]
    rows += [
        {
            "label": label,
            "settings": display_values[label],
            **dict.fromkeys(SCORE_COLUMNS),
            "refused": error,
            "runs": [],
        }
        for label, error in errors.items()
    ]
    comparisons = compare_variants(results)
    for entry in comparisons.get("embeddings", ()):
        (row,) = (row for row in rows if row["label"] == entry["label"])
        row |= {"elpd": entry["elpd"], "elpd_weight": entry["weight"]}
    best_result = results[rows[0]["label"]][0]
    metadata = {
        **{
            key: best_result.get(key)
            for key in (
                "updates",
                "batch",
                "data_copy",
                "hardware",
                "evidence_ways",
                "evidence_shots",
                "evidence_classes",
            )
        },
        "dataset": data.dataset.name,
        "seeds": seeds,
        "end_to_end": end_to_end,
        **spec._asdict(),
        "varied": list(vary),
        "evidence_tasks": len(best_result.get("episode_log_evidence", ())),
    }
    result = Sweep(rows, comparisons, metadata, directory if out else None)
    if out:
        result.save(directory)
    return result


def _create_dataset_handle(run: Run | None, dataset: Dataset | None) -> DatasetHandle:
    """Return a handle to `dataset`, with the class splits and framing of `run`, or to the data of `run`."""
    if dataset is None:
        if run is None:
            raise InputError("A sweep requires a run, or a data set from --dataset or --data.")
        return DatasetHandle(partial(load_recorded_dataset, run.config.data), run.dataset)
    if run:
        dataset = dataset.keeping(run.config.data.classes).reframed(run.learner.framing)
    return DatasetHandle(partial(load_dataset, dataset.name, dataset.path), dataset)


def _create_evaluation_spec(
    run: Run | None, split: Split, ways: int | None, shots: int | None, episodes: int
) -> EvaluationSpec:
    """Validate `ways`, `shots` and `episodes` against `split`, taking their defaults from `run`."""
    default = run.learner.episode_shape if run else EpisodeShape(max(2, min(5, len(split.classes))), 1, 1)
    ways = validate_setting("ways", WayCount, default.ways if ways is None else ways)
    shots = validate_setting("shots", PerClassCount, default.shots if shots is None else shots)
    Split.check(*split.fitted(EpisodeShape(ways, shots, 1)))
    if run:
        run.note_seen_classes(split)
    return EvaluationSpec(split.name, ways, shots, validate_setting("episodes", EpisodeCount, episodes))


def _find_compatible_settings(plan: SweepPlan, overrides: Settings) -> Settings:
    """Return the first fallback of `plan` that makes `overrides` trainable, or raise the first error."""
    errors = []
    for fallback in plan.iter_fallback_settings(overrides):
        try:
            plan.validate_variant(merge_settings(fallback, overrides))
            return fallback
        except IncompatibleError as error:
            errors.append(error)
    raise errors[0]


def _validate_variants(
    plan: SweepPlan, variants: Sequence[Variant]
) -> tuple[dict[str, Settings], dict[str, str]]:
    """Return the fallback settings of the trainable `variants` and the errors of the others, by label.

    Raises:
        InputError: If a value is invalid in every combination, such as a misspelled name.
    """
    fallbacks, errors = {}, {}
    for variant in variants:
        try:
            fallbacks[variant.label] = _find_compatible_settings(plan, variant.overrides)
        except InputError as error:
            errors[variant.label] = error
    invalid_labels = {label for label, error in errors.items() if not isinstance(error, IncompatibleError)}
    for variant in (variant for variant in variants if variant.label in invalid_labels):
        for key, value in variant.display_values.items():
            if all(other.label in invalid_labels for other in variants if other.display_values[key] == value):
                raise errors[variant.label]
    messages = {label: str(error) for label, error in errors.items()}
    _require_trainable_variant(len(fallbacks), messages)
    for label, message in messages.items():
        log.info("Refused %s: %s", label, message)
    return fallbacks, messages


def _require_trainable_variant(trainable_count: int, errors: Mapping[str, str]) -> None:
    """Raise an error that lists `errors` if `trainable_count` is 0."""
    if not trainable_count:
        details = "".join(f"\n  {label}: {error}" for label, error in errors.items())
        raise IncompatibleError(f"No combination can be trained.{details}")


def _create_variant_job(
    plan: SweepPlan, variant: Variant, fallback: Settings, seed: int, is_stored: bool
) -> Job:
    job = plan.create_job(merge_settings(fallback, variant.overrides), seed)
    return replace(
        job,
        label=variant.label,
        name=f"{variant.label} seed {seed}",
        evaluation_specs={plan.evaluation_spec},
        should_calibrate=is_stored,
    )


def _flatten_settings(settings: Settings, prefix: str = "") -> Settings:
    """Convert nested `settings` to dotted keys that start with `prefix`."""
    flat: Settings = {}
    for key, value in settings.items():
        flat |= (
            _flatten_settings(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
