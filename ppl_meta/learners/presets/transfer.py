"""The settings of MTL (Sun et al. 2019) and SIB (Hu et al. 2020), and of the pretraining that they need."""

from ppl_meta.learners.presets.from_scratch import get_residual_regularization
from ppl_meta.learners.presets.request import PresetRequest
from ppl_meta.learners.presets.settings import ALL_CLASSES, InnerLoopSettings, PresetSettings

MTL_INNER_LOOPS: dict[str, InnerLoopSettings] = {
    "cosine": {"steps": 100, "rate": 0.1, "order": 1},
    "linear": {"steps": 100, "rate": 0.01, "order": 1},
}
"""The published inner loop for each value of `classifier`."""
SIB_INNER_LOOP: InnerLoopSettings = {"steps": 3, "rate": 1e-3}
IMPRINTING_INNER_LOOP: InnerLoopSettings = {"steps": 8, "rate": 0.1}
_SGD_SETTINGS: PresetSettings = {"optimiser": "sgd", "weight_decay": 5e-4}


def _get_framing_settings(request: PresetRequest, encoder: str) -> PresetSettings:
    if encoder == "wrn-28-10":
        size = 32 if request.is_cifar_dataset else 80
        return {"image_size": size, "image_resize": 84 if size == 80 else size}
    return {"image_size": 80 if encoder == "resnet25" else 84, "image_resize": 92, "jitter": 0}


def get_mtl_settings(request: PresetRequest) -> PresetSettings:
    encoder = request.get_part_name("encoder", "resnet12")
    protocol = _get_framing_settings(request, encoder) | {"iterations": 10_000, "validate_every": 100}
    settings: PresetSettings = {
        "name": "mtl",
        "tasks": 1,
        "schedule": "step",
        "decay_every": 1000,
        "decay": 0.5,
    }
    if encoder == "resnet25":
        settings |= {"classifier": "linear", "learning_rate": 1e-4, "inner": MTL_INNER_LOOPS["linear"]}
        return request.apply_protocol(settings, protocol | {"augment": False})
    settings |= _SGD_SETTINGS | {"learning_rate": 5e-4, "inner": MTL_INNER_LOOPS["cosine"]}
    return request.apply_protocol(settings, protocol | {"queries": 16})


def get_sib_settings(request: PresetRequest) -> PresetSettings:
    protocol = _get_framing_settings(request, request.get_part_name("encoder", "wrn-28-10")) | {
        "iterations": 50_000,
        "validate_every": 1000,
    }
    return request.apply_protocol(
        _SGD_SETTINGS | {"name": "sib", "tasks": 1, "inner": SIB_INNER_LOOP}, protocol
    )


def get_classifier_batch_settings(request: PresetRequest, batch_size: int) -> PresetSettings:
    """Return the settings that train an ordinary classifier on batches of `batch_size` images.

    Each task in a batch has two images from each of two classes.
    """
    return {
        "classes": ALL_CLASSES,
        "ways": 2,
        "training_shots": 1,
        "queries": 1,
        "tasks": batch_size // 4,
        "validation_ways": 5,
        "validation_queries": 15 if request.is_natural_image_dataset else 5,
    }


def get_pretraining_settings(request: PresetRequest) -> PresetSettings:
    """Return the pretraining preset: SIB's for WRN-28-10, and otherwise one that follows RFS and SKD."""
    encoder = request.get_part_name("encoder", "resnet12")
    batch_size = 64 if encoder == "wrn-28-10" else 128
    epoch_length = (
        (request.training_image_count or 0) // batch_size if request.is_natural_image_dataset else 20
    )
    settings = get_classifier_batch_settings(request, batch_size) | _SGD_SETTINGS
    settings |= {
        "name": "pretraining",
        "learning_rate": 0.1,
        "validate_every": max(epoch_length, 100),
    }
    if encoder == "wrn-28-10":
        warm_up = min(6000, 10 * epoch_length)
        settings |= {"classifier": "cosine", "warm_up": warm_up, "iterations": warm_up + 60 * epoch_length}
        settings |= {"schedule": "step", "decay_every": 50 * epoch_length, "decay": 0.1}
        if request.is_natural_image_dataset:
            settings["crop_padding"] = 4 if request.is_cifar_dataset else 8
    else:
        settings["iterations"] = 100 * epoch_length
    if request.is_natural_image_dataset:
        settings |= _get_framing_settings(request, encoder)
        if encoder in ("resnet12", "resnet25"):
            settings |= get_residual_regularization(encoder)
    return settings
