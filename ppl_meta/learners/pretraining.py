"""An encoder that is trained as an ordinary classifier and validated by its few-shot accuracy."""

from typing import Literal, NamedTuple

from torch import Tensor, nn

from ppl_meta.acceleration.execution import Execution
from ppl_meta.learners.base.core import MetaLoss
from ppl_meta.learners.base.encoding import EncodingLearner
from ppl_meta.learners.regularizer import Regularizer
from ppl_meta.models.classifiers import CosineClassifier, CosineLayer
from ppl_meta.models.encoders import ResNet12
from ppl_meta.structures.episode import ClassCount, Episode, ImageShape, SupportImages
from ppl_meta.utils.metrics import compute_log_loss
from ppl_meta.utils.parameters import Weights, call_with_parameters, select_by_prefix

_HIDDEN_SIZE = 1000


class PretrainingState(NamedTuple):
    weights: Weights
    linear_weights: Weights


class Pretraining(EncodingLearner[PretrainingState]):
    """Classifies every image of a batch among all the training classes, through a temporary head.

    On a few-shot task it predicts the class mean with the largest cosine similarity. It is the first stage of
    `Mtl` and `Sib`, and follows their papers.

    Args:
        classes: The number of classes in the training split.
        encoder: The network from images to features. By default, `ResNet12`.
        classifier: The temporary head: "linear", SIB's "cosine" layer, or MTL's with a "hidden-layer".
        regulariser: Adds rotations, manifold mixup or self-distillation.
    """

    def __init__(
        self,
        classes: ClassCount,
        encoder: nn.Module | None = None,
        classifier: Literal["linear", "cosine", "hidden-layer"] = "linear",
        regulariser: Regularizer | None = None,
    ) -> None:
        super().__init__()
        self.set_encoder(self.resolve_subpart("encoder", encoder, ResNet12()), "pooled")
        self.classes, self.classifier = classes, classifier
        self.nearest = CosineClassifier()
        self.regulariser = self.resolve_subpart("regulariser", regulariser, None)
        self.label_count = classes * (regulariser.labels_per_class if regulariser else 1)

    def create_weights(self, shape: ImageShape) -> None:
        feature_count = self.backbone.build(shape)
        self.head = self.create_pretraining_head(feature_count)
        if self.regulariser:
            self.regulariser.build(self, shape, feature_count, self.classes)

    def create_pretraining_head(self, feature_count: int) -> nn.Module:
        """Create the module that maps `feature_count` features to logits over the training classes."""
        if self.classifier == "cosine":
            return CosineLayer(feature_count, self.label_count)
        if self.classifier == "linear":
            return nn.Linear(feature_count, self.label_count)
        return nn.Sequential(
            nn.Linear(feature_count, _HIDDEN_SIZE), nn.ReLU(), nn.Linear(_HIDDEN_SIZE, self.label_count)
        )

    def _compute_class_logits(self, weights: Weights, features: Tensor) -> Tensor:
        head_weights = select_by_prefix("head", weights)
        return call_with_parameters(self.head, head_weights, True, lambda: self.head(features))

    def meta_loss(self, weights: Weights, episode: Episode, execution: Execution) -> MetaLoss:
        regularizer = self.regulariser
        episode = regularizer.rotate_classes(episode) if regularizer else episode
        labels = regularizer.get_class_labels(episode) if regularizer else episode.get_global_labels()
        images = episode.merge_support_and_queries().images
        features, batch_stats = self.backbone(execution, weights, images, keys=episode.keys, pool=True)
        log_probs = self._compute_class_logits(weights, features).log_softmax(-1)
        loss = compute_log_loss(log_probs, labels).mean()
        buffers = self.backbone.compute_next_buffers(weights, batch_stats)
        if regularizer:
            loss = loss + regularizer.compute_loss(
                self.backbone.encoder,
                self._compute_class_logits,
                weights,
                episode,
                features.flatten(0, 1),
                execution,
            )
            buffers |= regularizer.compute_next_buffers(weights)
        return MetaLoss(loss, log_probs.detach(), buffers, labels)

    def fit(
        self, weights: Weights, support: SupportImages, keys: Tensor, execution: Execution
    ) -> PretrainingState:
        features = self.backbone.encode_support(execution, weights, support).images
        return PretrainingState(
            weights,
            self.nearest.compute_linear_weights(self.nearest.init_class_weights(features, support.slots)),
        )

    def log_probs(self, state: PretrainingState, images: Tensor, execution: Execution) -> Tensor:
        features = self.backbone.encode_with_running_stats(execution, state.weights, images)
        return self.nearest.compute_logits(state.linear_weights, features).log_softmax(-1)
