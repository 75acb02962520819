"""Few-shot classification with no training: the two-covariance model on a frozen encoder's features."""

from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.outputs import Prediction
from ppl_meta.calibration.predictor import summarize_features
from ppl_meta.component.settings import PositiveFloat
from ppl_meta.errors import IncompatibleError, InputError
from ppl_meta.inference import Elbo, InnerLoop, OuterObjective
from ppl_meta.learners.base.encoding import EncodingLearner
from ppl_meta.learners.base.head import Head, SupportFeatures
from ppl_meta.learners.base.state import InferenceState
from ppl_meta.models.abpml import PrototypeProgram
from ppl_meta.models.closed_form.isotropic import (
    BETWEEN_CLASS_FRACTION,
    EFFECTIVE_DIMENSIONS,
    FeatureSummary,
    IsotropicPredictive,
    estimate_dimensions,
    get_isotropic_prior,
)
from ppl_meta.models.closed_form.scaling import FeatureScaling
from ppl_meta.models.closed_form.statistics import ClassStatistics, Hyperparameters
from ppl_meta.models.embedding import GaussianEmbedding
from ppl_meta.models.encoders import Encoder
from ppl_meta.models.two_covariance import TwoCovarianceGuide, TwoCovarianceLikelihood, TwoCovariancePrior
from ppl_meta.structures.episode import EpisodeShape, ImageShape, SupportImages
from ppl_meta.structures.gaussians import Gaussians, Support
from ppl_meta.utils.parameters import Weights, get_weights


class _IsotropicPrior(TwoCovariancePrior):
    def __init__(self, class_share: float, dimensions: float) -> None:
        super().__init__(dimensions=dimensions)
        self.class_share = class_share

    def build(self, latent: int) -> None:
        """Create no parameters, as this prior is fixed."""

    def get_hyperparameters(self, support: Support) -> Hyperparameters:
        prior = get_isotropic_prior(support.loc, self.class_share, self.dimensions)
        dimensions = estimate_dimensions(ClassStatistics.from_support(support), self.dimensions)
        return prior._replace(dimensions=dimensions, variance=prior.variance.expand_as(support.loc[:, :1, 0]))


class _TaskScalingEmbedding(GaussianEmbedding):
    """Applies a `FeatureScaling`, whose fields are substituted for the buffers in each batch of tasks."""

    def build(self, features: int) -> None:
        self.input_size = self.latent = features
        for name in ("bias", *FeatureScaling._fields):
            self.register_buffer(name, torch.ones(1), persistent=False)

    def forward(self, features: Tensor) -> Gaussians:
        loc = FeatureScaling(*(getattr(self, name) for name in FeatureScaling._fields))(features)
        return Gaussians(loc, loc.new_full((), self.spread).expand_as(loc))


class EmpiricalBayesState(NamedTuple):
    weights: Weights
    feature_summary: FeatureSummary
    support_features: SupportFeatures | None = None
    """None in a posterior from an earlier release that did not store features."""
    predictive: IsotropicPredictive | None = None
    """The cached predictive distribution, which `prepared` sets."""


class EmpiricalBayes(EncodingLearner[EmpiricalBayesState]):
    """The two-covariance model with an isotropic prior, which needs no training.

    Each support set determines the scaling of the features and updates the prior's covariances. The
    diagnostics check the same Pyro program that predicts.

    Args:
        encoder: A frozen encoder, such as `Pretrained` or `Features`.
        class_share: The prior fraction of the features' variance that lies between classes. The support set
            updates it, unless every class has one image.
        dimensions: The effective number of feature dimensions. A larger value gives more confident
            predictions.
    """

    has_novelty = keeps_own_rule = is_two_covariance = True
    draws = 1

    def __init__(
        self,
        encoder: Encoder,
        class_share: Annotated[float, Field(gt=0, lt=1)] = BETWEEN_CLASS_FRACTION,
        dimensions: PositiveFloat = EFFECTIVE_DIMENSIONS,
    ) -> None:
        super().__init__()
        if not encoder.frozen:
            raise IncompatibleError("EmpiricalBayes trains nothing, so its encoder must be frozen.")
        self.set_encoder(encoder, "pooled")
        self.class_share, self.dimensions = class_share, dimensions
        prior = _IsotropicPrior(class_share, dimensions)
        program = PrototypeProgram(prior, TwoCovarianceGuide(), TwoCovarianceLikelihood())
        self.head = Head(_TaskScalingEmbedding(spread=1 - class_share), program, Elbo(), OuterObjective())
        self.inner = InnerLoop(0)
        self.adapted_weight_names: list[str] = []

    def create_weights(self, shape: ImageShape) -> None:
        self.head.build(self.backbone.build(shape))

    def check_trainable(self, shape: EpisodeShape) -> None:
        raise IncompatibleError("EmpiricalBayes has nothing to train. Call adapt or evaluate on it as it is.")

    def fit(
        self, weights: Weights, support: SupportImages, keys: Tensor, execution: Execution
    ) -> EmpiricalBayesState:
        encoded = self.backbone.encode_support(execution, weights, support)
        summary = summarize_features(self, weights, encoded)
        return EmpiricalBayesState(weights, summary, SupportFeatures(*encoded[:2]))

    def prepared(self, state: EmpiricalBayesState) -> EmpiricalBayesState:
        predictive = state.predictive or state.feature_summary.infer_predictive(
            self.class_share, self.dimensions
        )
        return state._replace(predictive=predictive)

    def get_inference_state(self, state: EmpiricalBayesState) -> InferenceState:
        """Return the inputs with which the diagnostics run the program on the adapted `state`."""
        if state.support_features is None:
            raise InputError("This posterior was stored with no features to check. Adapt again.")
        scaling = {
            f"embedding.{name}": value for name, value in state.feature_summary.scaling._asdict().items()
        }
        return InferenceState(
            get_weights(self.head) | scaling,
            state.support_features,
            state.support_features.features[:, :0, 0],
        )

    def encode_queries(self, state: EmpiricalBayesState, images: Tensor) -> Tensor:
        """Return the features `[task, image, feature]` of `images` under the weights of `state`."""
        return self.backbone.encode_with_running_stats(Execution(), state.weights, images)

    def explain(self, state: EmpiricalBayesState, images: Tensor, execution: Execution) -> Prediction:
        predictive = self.prepared(state).predictive
        assert predictive is not None
        log_probs, novelty = predictive.classify_features(
            self.backbone.encode_with_running_stats(execution, state.weights, images)
        )
        return Prediction(log_probs, novelty=novelty)

    def log_probs(self, state: EmpiricalBayesState, images: Tensor, execution: Execution) -> Tensor:
        return self.explain(state, images, execution).log_probs
