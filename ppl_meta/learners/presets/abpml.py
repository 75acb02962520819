"""The settings of Sun et al. 2021. The prototype learner's default parts are that paper's."""

from ppl_meta.inference.damping import DEFAULT_DAMPING
from ppl_meta.learners.presets.request import PresetRequest
from ppl_meta.learners.presets.settings import InnerLoopSettings, PresetSettings

_CHARACTER_INNER_LOOP: InnerLoopSettings = {"steps": 1, "rate": 0.1}
_NATURAL_IMAGE_INNER_LOOP: InnerLoopSettings = {"steps": 5, "rate": 0.01}


def get_prototype_training_settings(request: PresetRequest) -> PresetSettings:
    """Return the paper's training budget for `request`, at 100 tasks per epoch.

    Natural-image benchmarks that the paper does not use get the budget of 5-shot mini-ImageNet.
    """
    if request.is_character_dataset:
        # Smaller initial filters converge faster on characters.
        encoder: PresetSettings = {"encoder": {"name": "conv4", "filter_scale": 1 / 3}}
        if request.dataset_name == "omniglot":
            return encoder | {"tasks": 32, "queries": 15, "iterations": 11_000}
        return encoder | {"tasks": 4, "queries": 5, "iterations": 600}
    if request.is_natural_image_dataset:
        iterations = 300_000 if request.dataset_name == "mini-imagenet" and request.is_one_shot else 87_500
        return {"tasks": 4, "queries": 16, "iterations": iterations, "validate_every": 1000}
    return {"tasks": 4, "queries": 5, "iterations": 2000}


def get_abpml_settings(request: PresetRequest, inner: InnerLoopSettings | None = None) -> PresetSettings:
    """Return the `abpml` preset, with `inner` replacing the published inner loop if given.

    Undamped steps diverge if there are more than in the paper, or several under fixed batch-norm statistics,
    so those cases get damping.
    """
    policy, published_inner = (
        ("pooled", _CHARACTER_INNER_LOOP)
        if request.is_character_dataset
        else ("support", _NATURAL_IMAGE_INNER_LOOP)
    )
    inner = inner or published_inner
    has_stable_stats = request.get_setting("normalisation", policy) in (policy, "support", "query", "episode")
    is_stable = (
        has_stable_stats
        and request.get_int_setting("inner.steps", inner["steps"]) <= published_inner["steps"]
    )
    inner = inner | {"damping": "auto" if is_stable else DEFAULT_DAMPING}
    settings = get_prototype_training_settings(request) | {"inner": inner, "normalisation": policy}
    shots = request.get_int_setting("shots", 1)
    reproduces_paper = shots == 1 or (request.dataset_name, shots) == ("omniglot", 5)
    if request.is_character_dataset and is_stable and not reproduces_paper:
        # With several shots the KL gradient is larger, and one undamped step overshoots the smallest filters.
        settings["encoder"] = {"name": "conv4", "filter_scale": 0.75}
    return settings
