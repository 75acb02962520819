"""The baselines' published settings, with inductive normalisation."""

from ppl_meta.learners.presets.maml import UNCROPPED_IMAGE_SETTINGS
from ppl_meta.learners.presets.request import CONSTANT_SCHEDULE_SETTINGS, PresetRequest
from ppl_meta.learners.presets.settings import EncoderSettings, InnerLoopSettings, PresetSettings
from ppl_meta.learners.presets.transfer import get_classifier_batch_settings

VARIATIONAL_INNER_LOOP: InnerLoopSettings = {"steps": 5, "rate": 0.01}
BMAML_INNER_LOOP: InnerLoopSettings = {"steps": 1, "rate": 0.1}


def _apply_published_protocol(
    request: PresetRequest, settings: PresetSettings, published: PresetSettings
) -> PresetSettings:
    """Merge `settings` with the `published` protocol if the data set of `request` is a benchmark."""
    protocol = published | {"validate_every": 1000}
    if request.dataset_name == "omniglot":
        return CONSTANT_SCHEDULE_SETTINGS | settings | protocol | {"queries": 15}
    return request.apply_protocol(settings, protocol)


def _apply_unaugmented_protocol(
    request: PresetRequest, settings: PresetSettings, published: PresetSettings
) -> PresetSettings:
    """Apply the `published` protocol, without augmenting or cropping ImageNet, as in the authors' code."""
    is_imagenet = request.dataset_name in ("mini-imagenet", "tiered-imagenet")
    return _apply_published_protocol(
        request, settings, published | UNCROPPED_IMAGE_SETTINGS if is_imagenet else published
    )


def _get_chen_2019_settings(request: PresetRequest, name: str) -> PresetSettings:
    """Return the preset of Chen et al. 2019: epochs of 100 episodes, 600 at one shot and otherwise 400."""
    iterations = 60_000 if request.is_one_shot else 40_000
    return _apply_published_protocol(
        request, {"name": name, "tasks": 1}, {"iterations": iterations, "queries": 16}
    )


def get_protonet_settings(request: PresetRequest) -> PresetSettings:
    return _get_chen_2019_settings(request, "protonet")


def get_matchingnet_settings(request: PresetRequest) -> PresetSettings:
    return _get_chen_2019_settings(request, "matchingnet")


def get_relationnet_settings(request: PresetRequest) -> PresetSettings:
    return _get_chen_2019_settings(request, "relationnet")


def get_dkt_settings(request: PresetRequest) -> PresetSettings:
    return _get_chen_2019_settings(request, "dkt")


def get_imp_settings(request: PresetRequest) -> PresetSettings:
    settings: PresetSettings = {"name": "imp", "tasks": 1, "schedule": "step", "decay_every": 20_000}
    if request.is_character_dataset:
        settings |= {"concentration": 0.1, "variance": 5.0}
    return _apply_unaugmented_protocol(request, settings, {"iterations": 100_000})


def get_baseline_plus_plus_settings(request: PresetRequest) -> PresetSettings:
    batch_size, epochs = 16, {"omniglot": 5, "cub": 200}.get(request.dataset_name, 400)
    iterations = epochs * request.training_image_count // batch_size if request.training_image_count else 8000
    settings = CONSTANT_SCHEDULE_SETTINGS | get_classifier_batch_settings(request, batch_size)
    return settings | {
        "name": "baseline-plus-plus",
        "iterations": iterations,
        "validate_every": iterations // 8,
    }


def _select_conv_encoder(request: PresetRequest) -> EncoderSettings:
    return {"name": "conv5" if request.is_natural_image_dataset else "conv4"}


def get_bmaml_settings(request: PresetRequest) -> PresetSettings:
    settings: PresetSettings = {"name": "bmaml", "encoder": _select_conv_encoder(request), "tasks": 4}
    return _apply_published_protocol(request, settings, {"iterations": 60_000})


def _get_variational_settings(request: PresetRequest, name: str) -> PresetSettings:
    settings: PresetSettings = {"name": name, "tasks": 2, "inner": VARIATIONAL_INNER_LOOP}
    if request.is_character_dataset:
        # The KL's curvature is kl_weight / σ², which this rate would overshoot at the default weight of 0.1.
        settings |= {"encoder": "conv4", "inner": VARIATIONAL_INNER_LOOP | {"rate": 0.1}, "kl_weight": 1e-3}
    return _apply_unaugmented_protocol(request, settings, {"iterations": 250_000})


def get_vampire_settings(request: PresetRequest) -> PresetSettings:
    """Return the `vampire` preset. Scale decay is only for long runs, as its noise harms short ones."""
    return _get_variational_settings(request, "vampire") | {
        "scale_decay": 1e-3 if request.is_natural_image_dataset else 0.0
    }


def get_abml_settings(request: PresetRequest) -> PresetSettings:
    return _get_variational_settings(request, "abml")


def get_platipus_settings(request: PresetRequest) -> PresetSettings:
    """Return the `platipus` preset, whose KL term is only in the outer loss.

    A smaller `kl_weight` would let the guide leak the query labels.
    """
    return _get_variational_settings(request, "platipus") | {"kl_weight": 0.1}


def get_versa_settings(request: PresetRequest) -> PresetSettings:
    encoder = _select_conv_encoder(request) | {"drop_before_pooling": True}
    encoder["dropout"] = 0.1 if request.is_character_dataset else 0.5
    settings: PresetSettings = {"name": "versa", "encoder": encoder}
    if request.dataset_name == "omniglot":
        return _apply_unaugmented_protocol(
            request, settings, {"learning_rate": 1e-4, "tasks": 16, "iterations": 80_000}
        )
    if request.is_one_shot:
        return _apply_unaugmented_protocol(
            request, settings, {"learning_rate": 2.5e-4, "tasks": 8, "iterations": 50_000}
        )
    return _apply_unaugmented_protocol(
        request, settings, {"learning_rate": 1e-4, "tasks": 4, "iterations": 100_000}
    )


def get_amortized_vi_settings(request: PresetRequest) -> PresetSettings:
    return get_versa_settings(request) | {"name": "amortized-vi"}
