"""The input of a preset: the data set's name and the user's overrides."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ppl_meta.component.settings import validate_setting
from ppl_meta.learners.presets.settings import PresetSettings

_CHARACTER_DATASETS = ("omniglot", "glyphs")
_TRAINING_IMAGE_COUNTS = {
    "omniglot": 82_240,
    "mini-imagenet": 38_400,
    "tiered-imagenet": 448_695,
    "fc100": 36_000,
    "cifar-fs": 38_400,
    "cub": 5_885,
    "stanford-dogs": 10_252,
    "stanford-dogs-dn4": 11_962,
}
_SHORT_RUN_SETTINGS: PresetSettings = {"queries": 5, "iterations": 2000, "validate_every": 250}
CONSTANT_SCHEDULE_SETTINGS: PresetSettings = {"schedule": "constant"}


class PresetRequest(NamedTuple):
    dataset_name: str
    overrides: Mapping[str, Any]
    """The user's settings, which override the preset's. Read them through `get_setting`."""

    def get_setting(self, key: str, default: Any) -> Any:
        """Return the override for a dotted `key` such as "inner.steps", or `default` if there is none.

        A preset may depend on values but not on which keys are present, so restating a default changes
        nothing.
        """
        value: Any = self.overrides
        for name in key.split("."):
            if not isinstance(value, Mapping) or name not in value:
                return default
            value = value[name]
        return value

    def get_int_setting(self, key: str, default: int) -> int:
        """Return `get_setting(key, default)`, validated and converted to an integer."""
        return validate_setting(key, int, self.get_setting(key, default))

    def get_part_name(self, kind: str, default: str) -> str:
        """Return the name of the overriding part of this `kind`, such as "encoder", or else `default`."""
        part = self.get_setting(kind, None) or default
        return str(part.get("name", default) if isinstance(part, Mapping) else part)

    @property
    def is_one_shot(self) -> bool:
        return self.get_int_setting("shots", 1) == 1

    @property
    def is_natural_image_dataset(self) -> bool:
        return self.dataset_name in _TRAINING_IMAGE_COUNTS and not self.is_character_dataset

    @property
    def is_cifar_dataset(self) -> bool:
        return self.dataset_name in ("fc100", "cifar-fs")

    @property
    def is_character_dataset(self) -> bool:
        return self.dataset_name in _CHARACTER_DATASETS

    @property
    def training_image_count(self) -> int | None:
        """The number of images in a benchmark's training split, or None for other data."""
        return _TRAINING_IMAGE_COUNTS.get(self.dataset_name)

    def apply_protocol(self, settings: PresetSettings, protocol: PresetSettings) -> PresetSettings:
        """Merge `settings` with `protocol` for a natural-image benchmark, and otherwise with a short run."""
        return (
            CONSTANT_SCHEDULE_SETTINGS
            | settings
            | (protocol if self.is_natural_image_dataset else _SHORT_RUN_SETTINGS)
        )
