"""The default parts of `PrototypeLearner`, for its constructor and for the presets."""

import copy
from typing import Any, cast

from ppl_meta.errors import IncompatibleError
from ppl_meta.guides import AutomaticGuide
from ppl_meta.inference import AbpmlObjective, InnerLoop
from ppl_meta.inference.damping import DEFAULT_DAMPING
from ppl_meta.learners.base.combination import check_two_covariance_parts, is_two_covariance
from ppl_meta.learners.presets.request import PresetRequest
from ppl_meta.learners.presets.settings import TWO_COVARIANCE, PresetSettings
from ppl_meta.models.abpml import HarmonicGuide, PlugIn, SupportPrior
from ppl_meta.models.embedding import GaussianEmbedding
from ppl_meta.models.encoders import Conv4, Features, Pretrained
from ppl_meta.registry import resolve_builtin

MODEL_PART_KINDS = "prior", "guide", "likelihood"
TWO_COVARIANCE_MODEL: PresetSettings = {
    "prior": TWO_COVARIANCE,
    "guide": TWO_COVARIANCE,
    "likelihood": TWO_COVARIANCE,
}
TWO_COVARIANCE_DEFAULTS: PresetSettings = {
    "embedding": {"name": "whitened"},
    "inner": {"steps": 0},
    "outer": {"support_elbo": 1e-3, "particles": 1},
}
BAYES_PROTOTYPES_DEFAULTS: PresetSettings = {
    "embedding": {"spread": 0.25},  # matches the scale of the prior, unlike the published value of 4
    "inner": {"steps": 0},
    "outer": {"support_elbo": 0.01},
}
"""The defaults of `bayes-prototypes`, and of any learner with an automatic guide."""

_ABPML_MODEL_NAMES = {"prior": "support", "guide": "harmonic", "likelihood": "plug-in"}
_OTHER_PART_NAMES = {"encoder": "conv4", "embedding": "gaussian", "inner": "svi", "outer": "query"}
_ABPML_PART_TYPES = {
    "encoder": Conv4,
    "embedding": GaussianEmbedding,
    "prior": SupportPrior,
    "guide": HarmonicGuide,
    "likelihood": PlugIn,
    "objective": AbpmlObjective,
}
_GAUSSIAN_PRIOR_NAMES = (
    "support",
    "standard-normal",
    "gaussian",
    "set-network",
    "hierarchical",
    "horseshoe",
    "side-information",
)


def select_model_parts(request: PresetRequest) -> PresetSettings:
    """Return the prior, guide and likelihood of `bayes-prototypes` that suit the overrides in `request`.

    The guide is conjugate if the model has a conjugate posterior, and otherwise automatic.
    """
    if request.get_setting("program", None):
        return {}
    if TWO_COVARIANCE in (request.get_part_name(kind, "") for kind in MODEL_PART_KINDS):
        return TWO_COVARIANCE_MODEL
    prior = request.get_part_name("prior", "gaussian")
    default_likelihood = "class-covariance" if prior.endswith("wishart") else "generative"
    likelihood = request.get_part_name("likelihood", default_likelihood)
    is_conjugate = likelihood in ("plug-in", "class-covariance") or (
        likelihood in ("generative", "sampled") and prior in _GAUSSIAN_PRIOR_NAMES
    )
    return {"prior": prior, "guide": "conjugate" if is_conjugate else "automatic", "likelihood": likelihood}


def fill_default_parts(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a deep copy of a learner's `settings`, with a default for each required part that is None.

    A default is that of Sun et al. 2021, unless a given part names another in its `partners`, or the model is
    the two-covariance model or has an automatic guide.
    """
    parts = copy.deepcopy(settings)
    given_kinds = [kind for kind in MODEL_PART_KINDS if parts[kind] is not None]
    names, program = dict(_OTHER_PART_NAMES), parts["program"]
    if program is None:
        names |= _ABPML_MODEL_NAMES
        for kind in reversed(given_kinds):
            names |= parts[kind].partners
    elif given_kinds:
        kind = given_kinds[0]
        raise IncompatibleError(f"A program has its own {kind}. Give either a program or a {kind}.")
    missing_kinds = {kind for kind in names if parts[kind] is None}
    parts |= {kind: resolve_builtin(kind, names[kind])() for kind in missing_kinds}
    if is_two_covariance(parts):
        check_two_covariance_parts(parts)
        defaults = TWO_COVARIANCE_DEFAULTS.copy()
        if "encoder" not in missing_kinds and not isinstance(parts["encoder"], Features | Pretrained):
            # A whitening is fitted before training, when this encoder's features are still random.
            defaults["embedding"] = BAYES_PROTOTYPES_DEFAULTS["embedding"]
        parts |= _create_parts(defaults, missing_kinds)
    elif isinstance(parts["guide"], AutomaticGuide) or (program and not program.has_own_guide):
        parts |= _create_parts(BAYES_PROTOTYPES_DEFAULTS, missing_kinds)
        _move_inner_steps_to_guide(parts)
    if parts["objective"] is None:
        objective_name = "abpml" if isinstance(parts["likelihood"], PlugIn) else "elbo"
        parts["objective"] = resolve_builtin("objective", objective_name)()
    # The published learning rates are stable without damping only for the published parts.
    has_published_parts = all(type(parts[kind]) is part_type for kind, part_type in _ABPML_PART_TYPES.items())
    is_published = has_published_parts and parts["inner"].optimiser == "sgd"
    parts["inner"].auto_damping = 0.0 if is_published else DEFAULT_DAMPING
    return parts


def is_abpml(parts: dict[str, Any]) -> bool:
    """Return whether the prior, guide and likelihood in `parts` are those of Sun et al. 2021."""
    return all(type(parts[kind]) is _ABPML_PART_TYPES[kind] for kind in MODEL_PART_KINDS)


def _create_parts(defaults: PresetSettings, kinds: set[str]) -> dict[str, Any]:
    """Construct the parts that `defaults` describes, for those of its keys that are in `kinds`."""
    parts = {}
    for kind in kinds & defaults.keys():
        arguments = dict(cast(dict[str, Any], defaults)[kind])
        parts[kind] = resolve_builtin(kind, arguments.pop("name", _OTHER_PART_NAMES[kind]))(**arguments)
    return parts


def _move_inner_steps_to_guide(parts: dict[str, Any]) -> None:
    """Give the inner steps to the automatic guide, unless `inner.adapt` or a hyperprior is set."""
    inner, program = parts["inner"], parts["program"]
    if inner.steps and inner.adapt == "auto" and not parts["hyperprior"]:
        guide = program.automatic if program else parts["guide"]
        guide = guide.copy_with_settings(
            steps=max(guide.steps, inner.steps), test_steps=max(guide.test_steps, inner.steps_for(False))
        )
        parts["inner"] = InnerLoop(0)
        if program:
            program.automatic = program.settings["automatic"] = guide
        else:
            parts["guide"] = guide
