"""The settings of MAML (Finn et al. 2017), and of the methods that reuse them."""

from ppl_meta.component.settings import validate_setting
from ppl_meta.learners.presets.request import CONSTANT_SCHEDULE_SETTINGS, PresetRequest
from ppl_meta.learners.presets.settings import EncoderSettings, InnerLoopSettings, PresetSettings

XAVIER_FILTER_SCALE = 0.5**0.5
"""The `filter_scale` that gives a block of equal widths the variance of Xavier's rule."""
UNCROPPED_IMAGE_SETTINGS: PresetSettings = {"augment": False, "image_size": 84, "image_resize": 84}


def get_inner_loop_settings(ways: int = 5, rate: float = 0.01) -> InnerLoopSettings:
    """Return the published inner loop, with `rate` multiplied by `ways`.

    The published loss is a sum over the ways, whereas the loss here is their mean.
    """
    return {"steps": 5, "rate": round(ways * rate, 10)}


def _add_test_steps(request: PresetRequest, inner: InnerLoopSettings, test_steps: int) -> InnerLoopSettings:
    """Add `test_steps` to `inner`, unless `request` changes the step count or has a rate per step."""
    has_per_step_rates = request.get_setting("hyperprior", None) is not None or validate_setting(
        "inner.learn_rates", bool, request.get_setting("inner.learn_rates", False)
    )
    uses_test_steps = (
        request.get_int_setting("inner.steps", inner["steps"]) == inner["steps"] and not has_per_step_rates
    )
    return inner | {"test_steps": test_steps if uses_test_steps else None}


def get_maml_settings(request: PresetRequest) -> PresetSettings:
    if request.dataset_name == "omniglot":  # Chen et al. 2019
        return CONSTANT_SCHEDULE_SETTINGS | {
            "name": "maml",
            "encoder": "conv4",
            "inner": _add_test_steps(request, {"steps": 1, "rate": 0.1}, 3),
            "tasks": 32,
            "iterations": 60_000,
        }
    if request.dataset_name in ("cub", "stanford-dogs", "stanford-dogs-dn4"):  # Chen et al. 2019
        return CONSTANT_SCHEDULE_SETTINGS | {
            "name": "maml",
            "encoder": "conv4",
            "inner": get_inner_loop_settings(ways=1),  # their loss is a mean
            "tasks": 4,
            "queries": 16,
            "iterations": 60_000 if request.is_one_shot else 40_000,
            "validate_every": 500,
        }
    inner = get_inner_loop_settings(request.get_int_setting("ways", 5))
    encoder: EncoderSettings = {"name": "4conv", "filter_scale": XAVIER_FILTER_SCALE}
    return request.apply_protocol(
        {"name": "maml", "encoder": encoder, "tasks": 4, "inner": _add_test_steps(request, inner, 10)},
        UNCROPPED_IMAGE_SETTINGS | {"iterations": 60_000, "validate_every": 500},
    )


def get_first_order_maml_settings(request: PresetRequest) -> PresetSettings:
    settings = get_maml_settings(request)
    return settings | {"inner": settings["inner"] | {"order": 1}}


def get_maml_ensemble_settings(request: PresetRequest) -> PresetSettings:
    return get_maml_settings(request) | {"name": "maml-ensemble"}


def get_meta_mixture_settings(request: PresetRequest) -> PresetSettings:
    return get_maml_settings(request) | {"name": "meta-mixture"}
