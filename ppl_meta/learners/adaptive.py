"""The base class of the learners with an inner loop, which is E³BM's ensemble if there is a hyperprior."""

from torch import Tensor, nn

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.outputs import Prediction
from ppl_meta.errors import IncompatibleError
from ppl_meta.inference import InnerLoop
from ppl_meta.inference.params import init_local_param_stores
from ppl_meta.learners import e3bm
from ppl_meta.learners.base.adaptation import (
    compute_outer_loss,
    create_query_encoder,
    finalize_inner_state,
    run_inner_loop,
)
from ppl_meta.learners.base.backbone import InnerLoopNormPolicy
from ppl_meta.learners.base.core import MetaLoss
from ppl_meta.learners.base.inner_loop_learner import BaseLearner
from ppl_meta.learners.base.state import POOLED_KEY_INDEX, AdaptationState, TaskState
from ppl_meta.models.hyperpriors.base import Hyperprior
from ppl_meta.structures.episode import Episode, InputKind, SupportImages
from ppl_meta.utils.parameters import Weights


class AdaptiveLearner(BaseLearner):
    """Implements `meta_loss`, `fit` and `log_probs` from the hooks of `BaseLearner`."""

    def init_components(
        self, encoder: nn.Module, policy: InnerLoopNormPolicy, inner: InnerLoop, hyperprior: Hyperprior | None
    ) -> None:
        """Store the parts, and validate that `inner` is compatible with `hyperprior`."""
        self.set_encoder(encoder, policy)
        self.inner, self.hyperprior = inner, hyperprior
        self.adapted_weight_names = []
        if hyperprior and (
            not inner.steps or inner.test_steps or inner.learn_rates or inner.optimiser != "sgd"
        ):
            raise IncompatibleError(
                "A hyperprior sets the rate of each inner step, so it needs inner.steps of 1 or more, the "
                "sgd optimiser, and neither inner.learn_rates nor inner.test_steps."
            )

    @property
    def transductive(self) -> bool:
        return self.is_query_dependent or super().transductive

    @property
    def encodes_images_alone(self) -> bool:
        return super().encodes_images_alone and not self.is_encoder_adapted

    @property
    def repeats_regions(self) -> bool:
        return self.inner.steps > 1

    def build_hyperprior(self, feature_count: int) -> None:
        """Create the weights of any hyperprior, for a mean feature and a gradient of `feature_count` each."""
        if self.hyperprior:
            self.hyperprior.build(2 * feature_count, self.inner.steps, self.inner.rate)
            init_local_param_stores(self.hyperprior)

    def project(self) -> None:
        if self.hyperprior:
            self.hyperprior.project()

    def augment_episode(self, episode: Episode, execution: Execution) -> Episode:
        """Return the training `episode` after any augmentation that depends on the learner."""
        return episode

    def meta_loss(self, weights: Weights, episode: Episode, execution: Execution) -> MetaLoss:
        episode = self.augment_episode(episode, execution)
        query = episode.query if self.is_query_dependent else None
        if self.hyperprior:
            return e3bm.compute_meta_loss(self, weights, episode, query, execution)
        loop_result = run_inner_loop(
            self, weights, episode.support, query, episode.keys, execution, training=True
        )
        return execution(compute_outer_loss)(self, weights, loop_result, episode)

    def fit(
        self, weights: Weights, support: SupportImages, keys: Tensor, execution: Execution
    ) -> AdaptationState:
        if not self.is_query_dependent:
            return self._fit_inner_loop(weights, support, None, keys, execution)
        if not self.is_encoder_adapted:
            support = self.backbone.encode_support(execution, self.get_effective_weights(weights), support)
        # The steps are rerun for each query set. Here the support set serves as placeholder queries.
        state = self._fit_inner_loop(weights, support, support.images, keys, execution)
        return state._replace(support=support)

    def _fit_inner_loop(
        self,
        weights: Weights,
        support: SupportImages,
        query: Tensor | None,
        keys: Tensor,
        execution: Execution,
    ) -> AdaptationState:
        if self.hyperprior:
            return e3bm.fit_ensembles(self, weights, support, query, keys, execution)
        return finalize_inner_state(
            self, weights, run_inner_loop(self, weights, support, query, keys, execution, training=False)
        )

    def log_probs(self, state: AdaptationState, images: Tensor, execution: Execution) -> Tensor:
        return self._predict_queries(state, images, execution, detailed=False).log_probs

    def explain(self, state: AdaptationState, images: Tensor, execution: Execution) -> Prediction:
        return self._predict_queries(state, images, execution, detailed=True)

    def _predict_queries(
        self, state: AdaptationState, images: Tensor, execution: Execution, detailed: bool
    ) -> Prediction:
        weights = self.get_effective_weights(state.weights)
        if state.support is not None:
            if state.support.kind is InputKind.ENCODED:
                images = create_query_encoder(self, weights, images, None, execution)(
                    state.final_task_state
                ).features
            state = self._fit_inner_loop(
                state.weights, state.support, images, state.keys[POOLED_KEY_INDEX], execution
            )
        encode_queries = create_query_encoder(self, weights, images, None, execution)

        def classify_queries(task: TaskState, detailed: bool) -> Prediction:
            return self.classify_queries(state, task, encode_queries(task).features, execution, detailed)

        return (
            e3bm.predict_with_ensembles(self, state, classify_queries, detailed)
            if self.hyperprior
            else classify_queries(state.final_task_state, detailed)
        )
