"""The settings of E³BM (Liu et al. 2020): those of each base learner, plus a hyperprior."""

from ppl_meta.learners.presets.abpml import get_abpml_settings
from ppl_meta.learners.presets.maml import get_inner_loop_settings, get_maml_settings
from ppl_meta.learners.presets.request import PresetRequest
from ppl_meta.learners.presets.settings import PresetSettings
from ppl_meta.learners.presets.transfer import IMPRINTING_INNER_LOOP, get_mtl_settings, get_sib_settings

_HYPERPRIOR_SETTINGS: PresetSettings = {"hyperprior": "lstm", "hyperprior_rate": 1e-6}
_RELEASED_CODE_SETTINGS: PresetSettings = _HYPERPRIOR_SETTINGS | {"hyperprior": "fc"}
"""The defaults of the authors' code, which covers MTL and SIB. Their MAML results use the LSTM."""


def get_e3bm_maml_settings(request: PresetRequest) -> PresetSettings:
    return (
        get_maml_settings(request)
        | _HYPERPRIOR_SETTINGS
        | {"inner": get_inner_loop_settings(request.get_int_setting("ways", 5), 1e-3)}
    )


def get_e3bm_mtl_settings(request: PresetRequest) -> PresetSettings:
    return get_mtl_settings(request) | _RELEASED_CODE_SETTINGS


def get_e3bm_sib_settings(request: PresetRequest) -> PresetSettings:
    return get_sib_settings(request) | _RELEASED_CODE_SETTINGS


def get_e3bm_abpml_settings(request: PresetRequest) -> PresetSettings:
    """Return the `e3bm-abpml` preset. On characters it takes three steps, as one would give no ensemble."""
    return (
        get_abpml_settings(request, {"steps": 3, "rate": 0.03} if request.is_character_dataset else None)
        | _HYPERPRIOR_SETTINGS
    )


def get_e3bm_imprinting_settings(request: PresetRequest) -> PresetSettings:
    """Return the unpublished `e3bm-imprinting` preset.

    Its tasks vary in shots and label noise, so they need different schedules, which the hyperprior predicts.
    """
    noise_at_chance = 1 - 1 / max(request.get_int_setting("ways", 5), 2)
    return {
        "name": "imprinting",
        "inner": IMPRINTING_INNER_LOOP,
        "hyperprior": {"name": "summary", "rate_scale": 0.2, "vote_scale": 0.2},
        "most_shots": 30,
        "most_label_noise": round(0.75 * noise_at_chance, 2),
        "queries": 10,
        "tasks": 16,
        "iterations": 300,
        "learning_rate": 0.1,
        "validate_every": 150,
        "validation_episodes": 500,
    }
