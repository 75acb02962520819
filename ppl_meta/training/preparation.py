"""Prepare the data set and initialize the encoder before the first update."""

import logging
import math
import shlex
from dataclasses import replace
from os import PathLike
from typing import Any

from ppl_meta.data import Dataset, EpisodeSampler, Split
from ppl_meta.data.augmentation import (
    AFFINE_DISTORTION,
    CROP_OVERSAMPLING,
    IDENTITY_AUGMENTATION,
    Augmentation,
    CropFlipJitter,
    PadCropFlipJitter,
    RandomAffine,
    ShiftFlipJitter,
)
from ppl_meta.data.dataset import SPLITS, ClassNamesBySplit
from ppl_meta.data.side_information_files import read_side_information
from ppl_meta.errors import InputError
from ppl_meta.learners.base.backbone import Backbone
from ppl_meta.learners.base.learner import Learner
from ppl_meta.models.encoders import Features, Pretrained
from ppl_meta.registry import REGISTRY
from ppl_meta.training.config import Training
from ppl_meta.training.run_directory import RunConfig, RunDirectory
from ppl_meta.training.serialization.loading import load_weights
from ppl_meta.utils.parameters import Weights, select_by_prefix

log = logging.getLogger("ppl_meta")

_IMAGE_ONLY_SETTINGS = (
    "image_size",
    "image_resize",
    "distort",
    "mirror",
    "jitter",
    "smallest_crop",
    "crop_padding",
    "shift",
)
_SHIFT_FRACTION = 0.1  # of the image's side
# On CUB, Conv-4 underfits crops that keep as little as the usual 8% of the area.
_DEFAULT_SMALLEST_CROPS = {"cub": 0.35}


def get_inherited_class_split(
    resumed: RunDirectory | None, init: str | PathLike[str] | None
) -> ClassNamesBySplit | None:
    """Return the class split of the `resumed` run, or else the union over `init` and its ancestors."""
    if resumed or init is None:
        return resumed.read_config().data.classes if resumed else None
    configs = [RunDirectory(init).read_config()]
    while configs[-1].init and (parent := RunDirectory(configs[-1].init)).has_run:
        if (config := parent.read_config()) in configs:  # a cycle: a run was moved to its parent's path
            break
        configs.append(config)
    splits = [config.data.classes for config in configs if config.data.classes]
    return {name: [label for split in splits for label in split[name]] for name in SPLITS} if splits else None


def _resolve_shift(split: Split, training: Training, size: int, resumed: RunConfig | None) -> int | None:
    """Return the maximum translation in pixels, or None if the augmentation is not a shift.

    The benchmarks' random resized crops assume full-size images, so downscaled copies default to a shift.
    """
    crop_settings = [
        name for name in ("smallest_crop", "crop_padding") if getattr(training, name) is not None
    ]
    crop_settings += ["distort"] * training.distort
    if training.shift is not None and crop_settings:
        raise InputError(f"shift and {crop_settings[0]} are mutually exclusive cropping modes. Set only one.")
    if (
        training.shift is not None
        or crop_settings
        or not training.augment
        or split.augmentation != CropFlipJitter()
    ):
        return training.shift
    if resumed:  # keep the recorded augmentation
        return (resumed.data.augmentation or {}).get("shift")
    return (
        round(_SHIFT_FRACTION * size)
        if (split.source_side() or math.inf) < CROP_OVERSAMPLING * size
        else None
    )


def _resolve_augmentation(
    default: Augmentation | None, training: Training, side: int, shift: int | None
) -> Augmentation | None:
    """Return the data set's `default` augmentation with the overrides in `training` applied."""
    augmentation = (
        AFFINE_DISTORTION
        if training.distort
        else default or (IDENTITY_AUGMENTATION if training.mirror else None)
    )
    jitter, mirror = getattr(augmentation, "jitter", 0.0), getattr(augmentation, "mirror", False)
    if training.crop_padding is not None:
        augmentation = PadCropFlipJitter(
            jitter=jitter, mirror=mirror, side=side, padding=training.crop_padding
        )
    elif shift is not None:
        augmentation = ShiftFlipJitter(jitter=jitter, mirror=mirror, side=side, shift=shift)
    if not isinstance(augmentation, CropFlipJitter | RandomAffine):
        return augmentation
    overrides = {
        "jitter": training.jitter,
        "smallest_area": training.smallest_crop,
        "mirror": training.mirror,
    }
    changes: dict[str, Any] = {
        name: value for name, value in overrides.items() if value is not None and hasattr(augmentation, name)
    }
    return replace(augmentation, **changes)


def add_shot_and_label_variation(sampler: EpisodeSampler, training: Training) -> EpisodeSampler:
    """Return `sampler` with the `most_shots` and `most_label_noise` of `training` applied."""
    sampler = sampler.with_mixed_shots(training.most_shots)
    return sampler.with_label_noise(training.most_label_noise, mixed=True)


def prepare_dataset(
    learner: Learner, dataset: Dataset, training: Training, resumed: RunConfig | None = None
) -> Dataset:
    """Return `dataset` with the side information, framing and augmentation that training uses.

    The learner's framing takes precedence over `training`, which overrides the data set's default.
    `resumed` is the stored configuration, if the run is being resumed.
    """
    if training.side_information:
        dataset = dataset.with_side_information(read_side_information(training.side_information))
    if dataset.train.framing.features:
        for name in _IMAGE_ONLY_SETTINGS:
            if getattr(training, name):
                raise InputError(f"{name} is a setting for images, and these data are feature vectors.")
        return dataset.reframed(learner.framing)
    framing = dataset.train.framing.resized(training.image_size or dataset.train.framing.size)
    shift = _resolve_shift(dataset.train, training, (learner.framing or framing).size, resumed)
    # Evaluation zooms in only to match the random resized crops of training.
    default_resize = framing.resize if shift is None else framing.size
    framing = replace(framing, resize=max(framing.size, training.image_resize or default_resize))
    dataset = dataset.reframed(learner.framing or framing)
    if training.smallest_crop is None and dataset.train.augmentation == CropFlipJitter():
        smallest_crop = (
            (resumed.data.augmentation or {}).get("smallest_area")
            if resumed
            else _DEFAULT_SMALLEST_CROPS.get(dataset.name)
        )
        training = replace(training, smallest_crop=smallest_crop)
    augmentation = _resolve_augmentation(
        dataset.train.augmentation, training, dataset.train.framing.resize, shift
    )
    if augmentation == dataset.train.augmentation:
        return dataset
    return replace(dataset, train=replace(dataset.train, augmentation=augmentation))


def _get_backbones(learner: Learner) -> list[Backbone]:
    return [module for module in learner.modules() if isinstance(module, Backbone)]


def inherit_preprocessing(learner: Learner, dataset: Dataset, parent: RunConfig) -> None:
    """Use the column order, origin and pretrained architecture that `parent`'s encoder weights assume."""
    if parent.data.framing.features and dataset.train.framing.features:
        learner.framing = parent.data.framing
    for encoder in (backbone.encoder for backbone in _get_backbones(learner)):
        if isinstance(encoder, Pretrained) and encoder.model in parent.pretrained:
            encoder.restore_definition(parent.pretrained[encoder.model])
            learner.framing = encoder.framing


def initialize_encoder(learner: Learner, config: RunConfig, dataset: Dataset) -> None:
    """Fit the feature scaling to `dataset`, and load the encoder of `config.init` if it is set.

    Raises:
        InputError: If `learner` requires a pretrained encoder and has none.
    """
    backbones = _get_backbones(learner)
    for encoder in (backbone.encoder for backbone in backbones):
        if isinstance(encoder, Features) and not learner.updates:
            encoder.fit_center_and_scale(dataset.train.pixels.images.flatten(1))
    if config.init is not None:
        _warn_about_class_overlap(dataset, config.init)
        weights = select_by_prefix("backbone", RunDirectory(config.init).read_best_checkpoint().weights)
        for backbone in backbones:
            _load_backbone(backbone, weights, config.init)
    elif learner.needs_pretraining and not (
        learner.updates or isinstance(backbones[0].encoder, Pretrained | Features)
    ):
        options = ["--dataset", dataset.name] if dataset.name in REGISTRY["dataset"] else []
        options += ["--data", str(dataset.path)] if dataset.path else []
        options += ["--encoder", config.learner["encoder"]["name"], "--out", "runs/pretrained"]
        raise InputError(
            f"This method needs a pretrained encoder. Run `ppl-meta pretrain {shlex.join(options)}`, "
            "then add --init runs/pretrained."
        )


def _warn_about_class_overlap(dataset: Dataset, init: str) -> None:
    """Warn if `init` was trained on held-out classes of `dataset`. Names may also match by chance."""
    train_classes = (get_inherited_class_split(None, init) or {}).get("train", ())
    if overlap := sorted({*dataset.val.classes, *dataset.test.classes}.intersection(train_classes)):
        log.warning(
            "%s was trained on classes that your split validates or tests on: %s", init, ", ".join(overlap)
        )


def _load_backbone(backbone: Backbone, weights: Weights, source: str) -> None:
    load_weights(backbone.encoder, select_by_prefix("encoder", weights), source)
    if "running_moments" in weights:  # not strict: some normalization policies have no such buffer
        backbone.load_state_dict({"running_moments": weights["running_moments"]}, strict=False)
    elif backbone.encoder.frozen:
        raise InputError(
            f"{source} has no batch norm statistics for a frozen encoder. Use ppl-meta pretrain."
        )
