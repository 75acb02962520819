"""Look up a method's preset settings, and create a learner from settings."""

import copy
from collections.abc import Mapping
from typing import Any

from ppl_meta.component.settings import get_signature_parameters
from ppl_meta.component.user_code import UserCode
from ppl_meta.errors import create_unknown_name_error
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.presets.features import adapt_to_fixed_features
from ppl_meta.learners.presets.request import PresetRequest
from ppl_meta.learners.presets.transfer import get_pretraining_settings
from ppl_meta.registry import resolve_builtin
from ppl_meta.training.config import Training
from ppl_meta.training.specs import create_part

PRETRAIN_METHOD = "pretrain"


def get_method_settings(
    method: str, dataset: str, changes: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return a copy of the preset of `method` for the data set named `dataset`.

    Some preset values depend on the user's overrides, `changes`. The overrides themselves are not applied.
    """
    preset = get_pretraining_settings if method == PRETRAIN_METHOD else resolve_builtin("method", method)
    request = PresetRequest(dataset, changes or {})
    return copy.deepcopy(adapt_to_fixed_features(method, request, preset(request)))  # presets share constants


def create_learner_from_settings(
    settings: Mapping[str, Any], code: UserCode | None = None
) -> tuple[Learner, dict[str, Any]]:
    """Return an unbuilt learner, and the entries of `settings` that are fields of `Training`.

    `code` resolves references to user code. By default all references are trusted.
    """
    training_fields = get_signature_parameters(Training)
    constructor = resolve_builtin("learner", settings.get("name", "prototype"))
    valid_keys = [*training_fields, *get_signature_parameters(constructor.__init__)]
    for key in settings.keys() - {"name", *valid_keys}:
        raise create_unknown_name_error("setting", key, valid_keys)
    training_settings = {key: value for key, value in settings.items() if key in training_fields}
    Training.checked(training_settings)
    spec = {key: value for key, value in settings.items() if key not in training_fields}
    return create_part("learner", spec, code or UserCode(trusted=True)), training_settings
