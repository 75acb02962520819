"""The settings of `bayes-prototypes` and `joint-prototypes`, which are this library's own methods."""

from ppl_meta.learners.defaults import (
    BAYES_PROTOTYPES_DEFAULTS,
    MODEL_PART_KINDS,
    TWO_COVARIANCE_MODEL,
    select_model_parts,
)
from ppl_meta.learners.presets.abpml import get_prototype_training_settings
from ppl_meta.learners.presets.from_scratch import (
    FROM_SCRATCH_ENCODERS,
    get_character_settings,
    get_natural_image_settings,
)
from ppl_meta.learners.presets.request import PresetRequest
from ppl_meta.learners.presets.settings import ALL_CLASSES, TWO_COVARIANCE, PresetSettings


def get_bayes_prototypes_settings(request: PresetRequest) -> PresetSettings:
    """Return the `bayes-prototypes` preset: a generative model, with its exact posterior if it has one."""
    model = select_model_parts(request) | BAYES_PROTOTYPES_DEFAULTS
    return {"encoder": "conv4", "most_shots": 5} | get_prototype_training_settings(request) | model


def get_joint_prototypes_settings(request: PresetRequest) -> PresetSettings:
    """Return the `joint-prototypes` preset: many ways, unprojected features and an auxiliary classifier."""
    settings = get_bayes_prototypes_settings(request) | {
        "encoder": {"name": "conv4", "filter_scale": 0.5},
        "embedding": "direction",
        "outer": {"support_elbo": 0.01, "particles": 1},
        "most_shots": 3,
        "learning_rate": 3e-3,
        "weight_decay": 0.05,
        "warm_up": 30,
        "queries": 3,
    }
    if not (
        request.get_setting("program", None)
        or any(request.get_part_name(kind, "") for kind in MODEL_PART_KINDS)
    ):
        settings |= TWO_COVARIANCE_MODEL  # it infers each task's scales, so it also suits other domains
    if settings.get("prior") == TWO_COVARIANCE:
        settings["outer"] = {"support_elbo": 0.0, "particles": 1}
    benchmark_settings: PresetSettings = {
        "tasks": 4,
        "validation_ways": 5,
        "validation_queries": 15,
        "validate_every": 1000,
    }
    if request.is_character_dataset:
        return get_character_settings(request, settings | benchmark_settings)
    settings |= {"classes": ALL_CLASSES, "jitter": 0.3, "embedding": {"name": "direction", "length": 6.0}}
    if request.is_natural_image_dataset:
        settings |= benchmark_settings | {"ways": 16, "iterations": 40_000}
        if request.get_part_name("encoder", "conv4") in FROM_SCRATCH_ENCODERS:
            return get_natural_image_settings(request, settings)
    return settings if request.get_setting("shift", None) is not None else settings | {"smallest_crop": 0.4}
