"""Convert the calibrations and support-set summaries of formats 1 and 2, in memory.

Those formats kept a Gaussian or von Mises-Fisher fit to unit-length features. Its class means and pooled
variance are sufficient for the two-covariance model, which is fitted to the features where a file has them.
"""

from typing import Any

import torch
from torch import Tensor

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.outputs import EncoderState
from ppl_meta.calibration.predictor import SupportSummary, summarize_features, summarize_support
from ppl_meta.calibration.temperature import Calibration
from ppl_meta.learners.base.head import get_tempering
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.base.state import AdaptationState
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.models.closed_form.isotropic import FeatureSummary
from ppl_meta.models.closed_form.scaling import FeatureScaling
from ppl_meta.models.closed_form.statistics import ClassStatistics
from ppl_meta.structures.episode import SupportImages
from ppl_meta.training.serialization import schema
from ppl_meta.utils.parameters import Weights, select_by_prefix

_APPENDED_FEATURE_VALUE = 8.0  # format 2 appended this to feature vectors before normalizing them


def get_unfitted_calibration(learner: Learner, format_version: int) -> Calibration:
    """Return the initial calibration for `learner`, whose weights were stored in `format_version`."""
    if format_version > 1 or not isinstance(learner, PrototypeLearner):
        return Calibration()
    structure = learner.head.program.structure
    return Calibration(
        repairs_small_classes=structure.predictive_strategy == "closed form" and not structure.autoguide_sites
    )


def upgrade_calibration(stored: dict[str, Any], learner: Learner, format_version: int) -> Calibration:
    """Convert the calibration fields `stored`, of any format. `learner` must hold the matching weights."""
    if "own_rule_is_fair" not in stored:
        return Calibration.model_validate(stored)
    # A posterior of format 2 may hold weights of format 1, which have no fitted standardisation.
    tempering = get_tempering(select_by_prefix("head", learner.state_dict()))
    initial = get_unfitted_calibration(
        learner, 1 if tempering is not None and tempering == 1 else format_version
    )
    is_unbiased = stored["own_rule_is_fair"]
    changes = {
        "by_shots": [{key: knot[key] for key in ("shots", "log_temperature")} for knot in stored["by_shots"]],
        "log_unequal_temperature": stored["log_unequal_temperature"]
        if is_unbiased and learner.keeps_own_rule
        else 0.0,
        "repairs_small_classes": initial.repairs_small_classes and not is_unbiased,
    }
    return Calibration.model_validate(stored | changes)


def _summarize_class_means(
    means: Tensor, counts: Tensor, scatter: Tensor, length_power: int
) -> FeatureSummary:
    """Summarize `means` [task, class, feature], `counts` [task, class, 1] and `scatter` [task, 1, 1]."""
    size, total = means.shape[-1], counts.sum(1, keepdim=True)
    center = counts.mT @ means / total
    variance = (scatter + counts.mT @ (means - center).square().sum(-1, keepdim=True)) / (total * size)
    unit, ones = variance.sqrt().where(variance > 0, 1), torch.ones_like(total)
    isotropic_rows = torch.eye(size if (counts > 1).any() else 0, size).to(means) * (scatter / size).sqrt()
    statistics = ClassStatistics((means - center) / unit, counts, isotropic_rows / unit)
    return FeatureSummary(FeatureScaling(ones, length_power * ones, center, unit), statistics)


def _read_gaussian_fit(parameters: Weights, has_appended_feature: bool) -> FeatureSummary:
    means, counts = parameters["centre"] + parameters["offsets"], parameters["counts"].mT
    scatter = parameters["within"] * (counts - 1).sum(1, keepdim=True)
    if not has_appended_feature:
        return _summarize_class_means(means, counts, scatter, 1)
    lengths = _APPENDED_FEATURE_VALUE / means[..., -1:]
    return _summarize_class_means(means[..., :-1] * lengths, counts, scatter * lengths.mean(1, True) ** 2, 0)


def _read_von_mises_fisher_fit(parameters: Weights) -> FeatureSummary:
    natural_parameters, concentration = parameters["natural"], parameters["concentration"]
    sums = (natural_parameters[:, :-1] - natural_parameters[:, -1:]) / concentration
    half_ratio = (natural_parameters.shape[-1] - 1) / 2 / concentration
    # Class sizes were not stored, but the squared length of a sum of n directions is n + n(n-1)·cosine.
    cosine = ((half_ratio.square() + 1).sqrt() - half_ratio).square().clamp(min=1e-6)
    squared_norms = sums.square().sum(-1, True)
    counts = (
        2 * squared_norms / (1 - cosine + ((1 - cosine).square() + 4 * cosine * squared_norms).sqrt())
    ).round()
    counts = torch.maximum(counts, (squared_norms.sqrt() - 1e-3).ceil()).clamp(min=1)
    return _summarize_class_means(
        sums / counts, counts, (counts - squared_norms / counts).sum(1, True).relu(), 1
    )


def upgrade_empirical_bayes(tensors: Weights, learner: Learner) -> Weights:
    """Return a file's `tensors` with the state of `EmpiricalBayes` in the current format."""
    state = select_by_prefix("state", tensors)
    if "encoded.features" in state:
        encoded = SupportImages(state["encoded.features"], state["encoded.slots"])
        summary = summarize_features(learner, {}, encoded)
    elif "natural" in state:
        summary = _read_von_mises_fisher_fit(state)
    else:
        summary = _read_gaussian_fit(select_by_prefix("directions", state), has_appended_feature=False)
    return tensors | schema.FEATURE_SUMMARY_SCHEMA.write_tensors(summary, "state.summary")


@torch.no_grad()
def upgrade_summary(
    tensors: Weights, learner: Learner, state: Any, calibration: Calibration
) -> SupportSummary | None:
    """Return the support summary of a format 1 or 2 posterior, or None if `tensors` do not determine it."""
    weights = state.weights
    if (examples := schema.EXAMPLES_SCHEMA.read_tensors(tensors, "examples")) is not None:
        return summarize_support(learner, calibration, weights, examples, Execution(kernels=False))[0]
    if (
        isinstance(state, AdaptationState)
        and (state.final_task_state.support_features.slots >= 0).any(2).all()
    ):
        encoded = SupportImages(*state.final_task_state.support_features[:2]).drop_duplicates()
        encoder_state = EncoderState(
            {
                name: value
                for name, value in state.final_task_state.adapted_weights.items()
                if name.startswith("backbone.")
            },
            state.final_task_state.batch_norm_stats,
        )
        return SupportSummary(
            encoded.get_class_sizes().to(encoded.images),
            encoder_state,
            summarize_features(learner, weights, encoded),
        )
    if "summary.counts" not in tensors:
        return None
    if not (parameters := select_by_prefix("summary.fallback.directions", tensors)):
        return SupportSummary(tensors["summary.counts"])
    has_appended_feature = learner.image_shape is not None and learner.image_shape.is_feature_vector
    encoder_state = schema.ENCODER_STATE_SCHEMA.read_tensors(tensors, "summary.fallback.view")
    return SupportSummary(
        tensors["summary.counts"], encoder_state, _read_gaussian_fit(parameters, has_appended_feature)
    )
