"""The base class of the methods that do not adapt their encoder."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from ppl_meta.acceleration.execution import Execution, Result
from ppl_meta.calibration.outputs import Prediction
from ppl_meta.inference.params import use_local_pyro_settings
from ppl_meta.learners.base.backbone import NormalizationPolicy, SupportEncoder, compute_running_mean
from ppl_meta.learners.base.core import MetaLoss
from ppl_meta.learners.base.encoding import EncodingLearner
from ppl_meta.models.encoders import Conv4
from ppl_meta.models.likelihoods.base import logmeanexp_over_draws
from ppl_meta.models.running_norm import RunningBatchNorm
from ppl_meta.structures.episode import Episode, ImageShape, SupportImages
from ppl_meta.utils.metrics import compute_log_loss
from ppl_meta.utils.parameters import Weights, call_with_parameters
from ppl_meta.utils.random import derive_keys

CLASS_WEIGHTS_KEY = "class_weights"


class FeatureLearnerState(NamedTuple):
    weights: Weights
    batch_norm_stats: Tensor | None
    """The batch-norm statistics for the queries, or None to use the queries' own."""
    task_parameters: Weights


class FeatureLearner(EncodingLearner[FeatureLearnerState]):
    """A classifier of features. Subclasses implement `condition_on_support` and `compute_logits`."""

    def __init__(
        self, encoder: nn.Module | None = None, normalisation: NormalizationPolicy = "batch"
    ) -> None:
        super().__init__()
        self.set_encoder(
            self.resolve_subpart("encoder", encoder, self.create_default_encoder()), normalisation
        )

    def create_default_encoder(self) -> nn.Module:
        """Create the encoder that is used if the constructor receives none."""
        return Conv4()

    def build_head(self, feature_count: int) -> None:
        """Create the method's own weights, if any, for `feature_count` features."""

    def condition_on_support(self, support: SupportImages, keys: Tensor) -> Weights:
        """Return the per-task tensors that classify queries, from `support` with features as its `images`."""
        raise NotImplementedError

    def compute_logits(self, task_parameters: Weights, features: Tensor) -> Tensor:
        """Return logits `[task, image, class]` of `features`, with a leading axis if the method has draws."""
        raise NotImplementedError

    def compute_episode_loss(self, episode: Episode) -> tuple[Tensor, Tensor]:
        """Return the mean loss and the queries' log-probabilities, for an `episode` of features."""
        log_probs = self.predict_from_features(
            self.condition_on_support(episode.support, episode.keys), episode.query
        ).log_probs
        return compute_log_loss(log_probs, episode.labels).mean(), log_probs

    def predict_from_features(self, task_parameters: Weights, features: Tensor) -> Prediction:
        """Classify `features`, averaging the probabilities over any draws."""
        log_probs = self.compute_logits(task_parameters, features).log_softmax(-1)
        return Prediction(logmeanexp_over_draws(log_probs), log_probs if log_probs.dim() == 4 else None)

    def create_weights(self, shape: ImageShape) -> None:
        self.build_head(self.backbone.build(shape))

    def _call_with_head_weights(
        self, weights: Weights, training: bool, function: Callable[[], Result]
    ) -> Result:
        head_weights = {name: value for name, value in weights.items() if not name.startswith("backbone.")}
        with use_local_pyro_settings():
            return call_with_parameters(self, head_weights, training, function)

    def _encode_episode(
        self, weights: Weights, episode: Episode, execution: Execution
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the support features, the query features and the statistics for the running mean."""
        support, keys = episode.support, derive_keys(episode.keys, "encoder")
        if self.backbone.policy == "batch":
            images = episode.merge_support_and_queries().images
            features, batch_stats = self.backbone(execution, weights, images, keys=keys, pool=True)
            return features[:, : support.images.shape[1]], features[:, support.images.shape[1] :], batch_stats
        encoder = SupportEncoder(self.backbone, execution, weights, support, keys)
        queries = self.backbone(
            execution, weights, episode.query, stats=encoder.query_stats, keys=derive_keys(keys, "queries")
        )
        return encoder.unadapted_output.features, queries.features, encoder.pooled_stats

    def meta_loss(self, weights: Weights, episode: Episode, execution: Execution) -> MetaLoss:
        support, query, batch_stats = self._encode_episode(weights, episode, execution)
        encoded = episode._replace(support=episode.support._replace(images=support), query=query)
        loss, log_probs = self._call_with_head_weights(
            weights, True, lambda: self.compute_episode_loss(encoded)
        )
        buffers = self.backbone.compute_next_buffers(weights, batch_stats)
        for name, norm in self.named_modules():
            if isinstance(norm, RunningBatchNorm):
                buffers[f"{name}.moments"] = compute_running_mean(
                    weights, f"{name}.moments", norm.batch_stats.pop()
                )
        return MetaLoss(loss, log_probs.detach(), buffers)

    def fit(
        self, weights: Weights, support: SupportImages, keys: Tensor, execution: Execution
    ) -> FeatureLearnerState:
        encoder = SupportEncoder(self.backbone, execution, weights, support, None)
        encoded = encoder.encoded_support
        task_parameters = self._call_with_head_weights(
            weights, False, lambda: self.condition_on_support(encoded, keys)
        )
        return FeatureLearnerState(weights, encoder.query_stats, task_parameters)

    def explain(self, state: FeatureLearnerState, images: Tensor, execution: Execution) -> Prediction:
        features = self.backbone(execution, state.weights, images, stats=state.batch_norm_stats).features
        return self._call_with_head_weights(
            state.weights, False, lambda: self.predict_from_features(state.task_parameters, features)
        )

    def log_probs(self, state: FeatureLearnerState, images: Tensor, execution: Execution) -> Tensor:
        return self.explain(state, images, execution).log_probs

    def class_weights(self, state: FeatureLearnerState) -> Tensor | None:
        return state.task_parameters.get(CLASS_WEIGHTS_KEY)
