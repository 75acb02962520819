"""The base classes of the methods with a point-estimate classifier: MAML, MTL, SIB and imprinting."""

from collections.abc import Callable

from torch import Tensor, nn

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.outputs import Prediction
from ppl_meta.errors import InputError
from ppl_meta.inference import InnerLoop
from ppl_meta.learners.adaptive import AdaptiveLearner
from ppl_meta.learners.base.state import AdaptationState, InnerLoopBatch, TaskState
from ppl_meta.models.classifiers import MATRIX_KEY, Classifier
from ppl_meta.models.encoders import Encoder, Features
from ppl_meta.models.hyperpriors import Hyperprior
from ppl_meta.structures.episode import ImageShape, SupportImages
from ppl_meta.utils.metrics import compute_log_loss
from ppl_meta.utils.parameters import Weights, call_with_parameters, select_by_prefix, swap_parameters

TASK_PREFIX = "task"


class ClassifierLearner(AdaptiveLearner):
    """Adapts a classifier's class weights, stored under `TASK_PREFIX`, by the support cross-entropy."""

    head: Classifier
    signal_weight_name = f"{TASK_PREFIX}.{MATRIX_KEY}"

    def create_weights(self, shape: ImageShape) -> None:
        feature_count = self.backbone.build(shape)
        self.head.build(feature_count, self.episode_shape.ways)
        self.fixed_ways = self.episode_shape.ways if self.head.has_fixed_ways else None
        self.adapted_weight_names = self.select_adapted_weight_names()
        self.inner.build(len(self.adapted_weight_names) + self.head.adapted_tensor_count)
        self.build_hyperprior(feature_count)

    def select_adapted_weight_names(self) -> list[str]:
        """Return the names of the encoder weights to adapt. The class weights are always adapted."""
        if self.inner.adapt not in ("auto", "head"):
            raise InputError(
                f"{type(self).__name__} adapts only its classifier, so inner.adapt cannot be set."
            )
        return []

    def class_weights(self, state: AdaptationState) -> Tensor | None:
        return (
            None
            if self.transductive
            else state.final_task_state.adapted_weights[self.signal_weight_name][None]
        )

    def init_task_weights(
        self, batch: InnerLoopBatch, get_features: Callable[[], Tensor]
    ) -> tuple[Weights, InnerLoopBatch]:
        self.require_ways(batch.support.slots.shape[1])
        support_inputs = batch.support.images if self.adapted_weight_names else get_features()
        initial_weights = batch.execution(self._init_class_weights)(
            select_by_prefix("head", batch.weights), support_inputs, batch.support.slots
        )
        return {f"{TASK_PREFIX}.{name}": value for name, value in initial_weights.items()}, batch

    def _init_class_weights(self, weights: Weights, features: Tensor, slots: Tensor) -> Weights:
        return call_with_parameters(
            self.head, weights, False, lambda: self.head.init_class_weights(features, slots)
        )

    def _compute_head_linear_weights(self, batch: InnerLoopBatch, adapted: Weights) -> Weights:
        with swap_parameters(self.head, select_by_prefix("head", batch.weights), training=False):
            return self.head.compute_linear_weights(select_by_prefix(TASK_PREFIX, adapted))

    def compute_support_loss(self, batch: InnerLoopBatch, task: TaskState, keys: Tensor) -> Tensor:
        features, slots = task.support_features[:2]
        linear_weights = self._compute_head_linear_weights(batch, task.adapted_weights)
        membership = SupportImages.compute_class_membership(slots, features)
        log_probs = self._compute_log_probs(linear_weights, features)
        return -(membership.mT * log_probs).sum((1, 2)) / membership.sum((1, 2))

    def compute_hyperprior_features(self, head_weights: Weights, features: Tensor) -> Tensor:
        return self.head.preprocess_features(features)

    @property
    def is_linear(self) -> bool:
        return not self.adapted_weight_names

    def compute_linear_weights(self, batch: InnerLoopBatch, adapted: Weights) -> Weights:
        return {
            f"{TASK_PREFIX}.{name}": value
            for name, value in self._compute_head_linear_weights(batch, adapted).items()
        }

    def _compute_log_probs(self, linear_weights: Weights, features: Tensor) -> Tensor:
        return self.head.compute_logits(linear_weights, features).log_softmax(-1)

    def classify_queries(
        self, state: AdaptationState, task: TaskState, features: Tensor, execution: Execution, detailed: bool
    ) -> Prediction:
        return Prediction(
            execution(self._compute_log_probs)(select_by_prefix(TASK_PREFIX, task.adapted_weights), features)
        )

    def compute_query_loss(
        self, state: AdaptationState, task: TaskState, features: Tensor, labels: Tensor, execution: Execution
    ) -> tuple[Tensor, Tensor]:
        log_probs = self.classify_queries(state, task, features, execution, False).log_probs
        return compute_log_loss(log_probs, labels).mean(), log_probs


class FrozenClassifierLearner(ClassifierLearner):
    """A classifier learner with a frozen, pretrained encoder, so that each image is encoded once."""

    needs_pretraining = True

    def init_frozen_components(
        self, encoder: nn.Module, inner: InnerLoop, hyperprior: Hyperprior | None
    ) -> None:
        """Store the parts as `init_components` does, and freeze `encoder`."""
        self.init_components(encoder, "pooled", inner, hyperprior)
        self.backbone.encoder.frozen = True

    def create_feature_encoder(self) -> Encoder:
        return Features()

    def create_weights(self, shape: ImageShape) -> None:
        super().create_weights(shape)
        self.backbone.requires_grad_(False)
