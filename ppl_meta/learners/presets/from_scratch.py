"""The settings with which `joint-prototypes` trains an encoder from scratch on a benchmark."""

from ppl_meta.component.settings import validate_setting
from ppl_meta.learners.presets.request import PresetRequest
from ppl_meta.learners.presets.settings import (
    ALL_CLASSES,
    TWO_COVARIANCE,
    EmbeddingSettings,
    EncoderSettings,
    PresetSettings,
)

_CONV_BLOCK_ENCODERS = ("conv4", "4conv", "conv5")
FROM_SCRATCH_ENCODERS = (*_CONV_BLOCK_ENCODERS, "resnet12", "resnet25", "wrn-28-10")
"""The encoders that `get_natural_image_settings` suits. Its learning rate is too high for pretrained ones."""

_EPOCH_COUNT, _BATCH_SIZE, _MIN_UPDATE_COUNT, _MAX_UPDATE_COUNT = 200, 256, 6000, 60_000
# The model depends only on length² / spread. At half this length, the variance oscillates under SGD.
_EMBEDDING_SETTINGS: EmbeddingSettings = {
    "name": "direction",
    "length": 12.0,
    "spread": 4.0,
    "running_centre": True,
}
_NO_FINAL_RELU_ENCODER: EncoderSettings = {"name": "conv4", "filter_scale": 0.5, "last_relu": False}
_SGD_SETTINGS: PresetSettings = {
    "optimiser": "sgd",
    "learning_rate": 0.1,
    "weight_decay": 5e-4,
    "warm_up": 200,
}


def _add_neighborhood_loss(request: PresetRequest, base_settings: PresetSettings) -> PresetSettings:
    settings = base_settings | {"embedding": _EMBEDDING_SETTINGS, "neighbourhood": 1.0, "training_shots": 1}
    guide, likelihood = (
        request.get_part_name(kind, str(base_settings.get(kind))) for kind in ("guide", "likelihood")
    )
    if (guide, likelihood) in (("conjugate", "generative"), (TWO_COVARIANCE, TWO_COVARIANCE)):
        del settings["most_shots"]  # an exact posterior needs no training on mixed shots
    return settings


def _can_average_views(request: PresetRequest) -> bool:
    has_running_stats = request.get_setting("normalisation", "pooled") in ("pooled", "batch")
    return has_running_stats and not request.get_int_setting("inner.steps", 0)


def get_character_settings(request: PresetRequest, base_settings: PresetSettings) -> PresetSettings:
    """Extend `base_settings` for characters, with pairs of images from many classes.

    There is no auxiliary classifier, which only slows training when there are thousands of small classes.
    """
    settings, encoder = (
        _add_neighborhood_loss(request, base_settings),
        request.get_part_name("encoder", "conv4"),
    )
    if encoder in _CONV_BLOCK_ENCODERS:
        settings |= {
            "encoder": _NO_FINAL_RELU_ENCODER | {"name": encoder},
            "shift_average": int(_can_average_views(request)),
        }
    settings |= {"image_size": 32, "image_resize": 32, "distort": True, "ways": 32, "queries": 1}
    return settings | {"iterations": 20_000 if request.dataset_name == "omniglot" else 600}


def get_residual_regularization(encoder: str) -> PresetSettings:
    """Return the dropout and jitter of RFS (Tian et al. 2020), and the rotation prediction of SKD."""
    return {
        "encoder": {"name": encoder, "dropout": 0.1} if encoder == "resnet12" else {"name": encoder},
        "jitter": 0.4,
        "regulariser": {"rotation": 0.75, "rotation_classes": False, "rotation_prediction": 1.0},
    }


def _has_explicit_cropping(request: PresetRequest) -> bool:
    has_crop_setting = any(
        request.get_setting(name, None) is not None for name in ("smallest_crop", "crop_padding")
    )
    return has_crop_setting or validate_setting("distort", bool, request.get_setting("distort", False))


def get_natural_image_settings(request: PresetRequest, base_settings: PresetSettings) -> PresetSettings:
    """Extend `base_settings`, which give the model and batches of 64 support images and 192 queries."""
    encoder = request.get_part_name("encoder", "conv4")
    settings = _add_neighborhood_loss(request, base_settings) | _SGD_SETTINGS
    if encoder in _CONV_BLOCK_ENCODERS:
        shift = 6
        settings |= {
            "encoder": _NO_FINAL_RELU_ENCODER | {"name": encoder},
            "embedding": _EMBEDDING_SETTINGS | {"blur": 1.0},
            "pooled_classification": 1.0,
            "jitter": 0.2,
            "regulariser": {"rotation": 0.25},
        }
    else:  # a residual network overfits sooner
        shift = 8
        settings |= get_residual_regularization(encoder) | {"normalisation": "batch"}
    if request.get_setting("classes", ALL_CLASSES) is None:
        del settings["regulariser"]  # it needs the classifier
    update_count = _EPOCH_COUNT * (request.training_image_count or 0) // _BATCH_SIZE
    settings["iterations"] = min(max(update_count, _MIN_UPDATE_COUNT), _MAX_UPDATE_COUNT)
    is_mirrored = validate_setting("mirror", bool | None, request.get_setting("mirror", None)) is not False
    settings["mirror_average"] = is_mirrored and _can_average_views(request)
    if not _has_explicit_cropping(request):
        settings["shift"] = shift // 2 if request.is_cifar_dataset else shift
    return settings
