"""The wrapper that applies a `Calibration` to the raw predictions of an adapted learner."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from torch import Tensor

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.outputs import EncoderState, Prediction
from ppl_meta.calibration.temperature import Calibration, apply_temperature, has_unequal_class_sizes
from ppl_meta.models.closed_form.isotropic import FeatureSummary, IsotropicPredictive
from ppl_meta.structures.episode import SupportImages
from ppl_meta.utils.parameters import Weights, get_weights

if TYPE_CHECKING:
    from ppl_meta.learners.base.core import LearnerCore


class SupportSummary(NamedTuple):
    """The statistics of a batch of support sets that calibration depends on."""

    class_sizes: Tensor
    """The number of images `[task, class]`."""
    encoder_state: EncoderState = EncoderState({}, None)
    feature_summary: FeatureSummary | None = None
    """Sufficient statistics for the two-covariance model, if it computes the novelty or the labels."""


def _find_two_covariance_tasks(
    learner: "LearnerCore", calibration: Calibration, class_sizes: Tensor
) -> Tensor:
    """Return a mask `[task]` of the tasks where the two-covariance model replaces `learner`'s classifier."""
    return has_unequal_class_sizes(class_sizes) & (
        calibration.repairs_small_classes or not learner.keeps_own_rule
    )


def summarize_features(learner: "LearnerCore", weights: Weights, encoded: SupportImages) -> FeatureSummary:
    """Return the sufficient statistics of `encoded`, a support set whose `images` are encoder features."""
    is_embedding = not (learner.image_shape and learner.image_shape.is_feature_vector)
    return FeatureSummary.from_support(
        encoded._replace(images=learner.latent(weights, encoded.images)), is_embedding
    )


def summarize_support(
    learner: "LearnerCore",
    calibration: Calibration | None,
    weights: Weights,
    support: SupportImages,
    execution: Execution,
    novelty: bool = True,
) -> tuple[SupportSummary | None, SupportImages]:
    """Compute the statistics of `support` that `calibration` needs, including those for novelty if `novelty`.

    Returns:
        The summary, or None if `calibration` is None; and the support set, encoded if `fit` can reuse the
        features.
    """
    if calibration is None:
        return None, support
    class_sizes = support.get_class_sizes().to(support.images)
    needs_novelty = novelty and learner.has_novelty and not learner.is_two_covariance
    needs_features = needs_novelty or _find_two_covariance_tasks(learner, calibration, class_sizes).any()
    if needs_features and class_sizes.all() and (encoding := learner.view(weights, support, execution)):
        encoder_state, encoded = encoding
        summary = SupportSummary(class_sizes, encoder_state, summarize_features(learner, weights, encoded))
        return summary, encoded if learner.encodes_images_alone else support
    return SupportSummary(class_sizes.clamp(min=1)), support


@dataclass(frozen=True, eq=False)
class Predictor:
    """A learner's adapted state for a batch of tasks, wrapped in an optional calibration.

    Attributes:
        learner: The learner that produced `state`.
        weights: The parameters and buffers under which `state` was fitted.
        state: The result of `learner.fit`.
        calibration: The calibration, or None for raw predictions.
        summary: The result of `summarize_support` for the same support sets.
    """

    learner: "LearnerCore"
    weights: Weights
    state: Any
    calibration: Calibration | None = None
    summary: SupportSummary | None = None

    @classmethod
    def from_state(
        cls, learner: "LearnerCore", state: Any, support: SupportImages, execution: Execution, novelty: bool
    ) -> Self:
        """Wrap a `state` that `learner` fitted to `support`, using its current weights and calibration."""
        weights = get_weights(learner)
        summary, _ = summarize_support(learner, learner.calibration, weights, support, execution, novelty)
        return cls(learner, weights, state, learner.calibration, summary)

    @cached_property
    def _prepared_state(self) -> Any:
        return self.learner.prepared(self.state)

    @cached_property
    def _feature_model(self) -> IsotropicPredictive:
        assert self.calibration and self.summary and self.summary.feature_summary
        prior = self.calibration.class_share, self.calibration.dimensions
        return self.summary.feature_summary.infer_predictive(*prior)

    @cached_property
    def two_covariance_mask(self) -> Tensor | None:
        """The mask `[task]` of tasks that the two-covariance model classifies, or None if there are none."""
        if self.calibration is None or self.summary is None or self.summary.feature_summary is None:
            return None
        mask = _find_two_covariance_tasks(self.learner, self.calibration, self.summary.class_sizes)
        return mask if mask.any() else None

    def __call__(
        self, images: Tensor, execution: Execution, novelty: bool = False, draws: bool = False
    ) -> Prediction:
        """Classify `images` `[task, image, ...]`.

        `novelty` and `draws` request those fields of the result. Other fields may be set too.
        """
        calibration, summary, learner = self.calibration, self.summary, self.learner
        if calibration is None or summary is None:
            return self._predict_raw(images, execution, novelty, draws)
        novelty, substitution_mask = novelty and learner.has_novelty, self.two_covariance_mask
        result = None
        if summary.feature_summary is not None and (novelty or substitution_mask is not None):
            features = learner.viewed(self.weights, summary.encoder_state, images, execution)
            log_probs, log_odds = self._feature_model.classify_features(
                learner.latent(self.weights, features)
            )
            log_temperature = log_odds.new_full([len(log_odds)], calibration.log_unequal_temperature)
            result = Prediction(apply_temperature(log_probs, log_temperature), novelty=log_odds)
            images = features if learner.encodes_images_alone else images
        if result is None or substitution_mask is None or draws or not substitution_mask.all():
            raw = self._predict_raw(images, execution, novelty and result is None, draws)
            log_probs = self.apply_temperature(raw.log_probs)
            if result is not None and substitution_mask is not None:
                log_probs = result.log_probs.where(substitution_mask[:, None, None], log_probs)
            result = raw._replace(
                log_probs=log_probs,
                draws=None if raw.draws is None else self.apply_temperature(raw.draws),
                novelty=(result or raw).novelty,
            )
        if not novelty or result.novelty is None:
            return result._replace(novelty=None)
        class_sizes = summary.class_sizes
        slope, shift = (
            calibration.interpolate_field(class_sizes, f"novelty_{name}") for name in ("slope", "shift")
        )
        # Rescale only the Bayes factor, so that the prior odds of a new class remain 1 / ways.
        log_ways = math.log(class_sizes.shape[1])
        return result._replace(
            novelty=slope[:, None] * (result.novelty + log_ways) + shift[:, None] - log_ways
        )

    def apply_temperature(self, log_probs: Tensor) -> Tensor:
        """Rescale raw `log_probs` `[..., task, image, class]` by each task's calibrated temperature."""
        if self.calibration is None or self.summary is None:
            return log_probs
        return apply_temperature(
            log_probs, self.calibration.compute_log_temperature(self.summary.class_sizes)
        )

    def _predict_raw(self, images: Tensor, execution: Execution, novelty: bool, draws: bool) -> Prediction:
        if draws:
            return self.learner.explain(self.state, images, execution)
        if novelty:
            return self.learner.explain(self._prepared_state, images, execution)._replace(draws=None)
        return Prediction(self.learner.log_probs(self._prepared_state, images, execution))
