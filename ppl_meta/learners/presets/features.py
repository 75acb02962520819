"""Changes to a method's settings when its features are precomputed or come from a frozen encoder."""

from collections.abc import Mapping
from typing import Any

from ppl_meta.learners.defaults import TWO_COVARIANCE_DEFAULTS
from ppl_meta.learners.presets.request import PresetRequest
from ppl_meta.learners.presets.settings import TWO_COVARIANCE
from ppl_meta.models.encoders.pretrained import is_pretrained_name

FEATURE_DATASET_NAME = "features"
"""The data set name under which presets are requested for feature vectors."""

_IMAGE_ONLY_KEYS = ("encoder", "smallest_crop", "jitter", "image_size", "image_resize")
_TRAINABLE_ENCODER_KEYS = ("classes", "neighbourhood", "pooled_classification", "training_shots")
_WHITENING_SETTINGS = {
    "embedding": TWO_COVARIANCE_DEFAULTS["embedding"],
    "optimiser": "adam",
    "learning_rate": 3e-3,
    "weight_decay": 0.0,
    "most_shots": 5,
    "iterations": 600,
    "validate_every": 100,
}
# The whitening was fitted to the training classes, so further training on them would undo its shrinkage.
_TWO_COVARIANCE_SETTINGS = {
    "outer": TWO_COVARIANCE_DEFAULTS["outer"],
    "learning_rate": 1e-3,
    "warm_up": 0,
    "iterations": 30,
    "validate_every": 10,
    "validation_episodes": 150,
}


def _has_frozen_encoder(request: PresetRequest) -> bool:
    name = request.get_part_name("encoder", "")
    return (name == "pretrained" or is_pretrained_name(name)) and not request.get_setting("encoder.train", ())


def adapt_to_fixed_features(
    method: str, request: PresetRequest, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `settings` of `method`, adjusted if `request` has feature vectors or a frozen encoder.

    For feature vectors the encoder setting is dropped, so that the learner uses its default.
    """
    is_features = request.dataset_name == FEATURE_DATASET_NAME
    settings = {
        key: value for key, value in settings.items() if not (is_features and key in _IMAGE_ONLY_KEYS)
    }
    if method not in ("bayes-prototypes", "joint-prototypes") or not (
        is_features or _has_frozen_encoder(request)
    ):
        return settings
    settings = {
        key: value for key, value in settings.items() if key not in _TRAINABLE_ENCODER_KEYS
    } | _WHITENING_SETTINGS
    return settings | (_TWO_COVARIANCE_SETTINGS if settings.get("prior") == TWO_COVARIANCE else {})
