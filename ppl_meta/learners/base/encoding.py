"""The base class of the learners that have a single backbone."""

import torch
from torch import Tensor, nn

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.outputs import EncoderState
from ppl_meta.learners.base.backbone import Backbone, InnerLoopNormPolicy, SupportEncoder
from ppl_meta.learners.base.learner import Learner
from ppl_meta.models.encoders import Encoder, Mlp, convert_to_encoder
from ppl_meta.structures.episode import SupportImages
from ppl_meta.utils.parameters import Weights, get_weights
from ppl_meta.utils.threads import LEARNER_LOCK


class EncodingLearner[State](Learner[State]):
    """A learner whose `backbone` encodes images, from which it derives `view`, `viewed` and `features`."""

    def set_encoder(self, encoder: nn.Module, policy: InnerLoopNormPolicy) -> None:
        """Wrap `encoder` in a `Backbone` with the batch-normalization `policy`."""
        self.backbone = Backbone(convert_to_encoder(encoder), policy)
        self.framing = self.backbone.encoder.framing

    def create_feature_encoder(self) -> Encoder:
        """Create the default encoder for inputs that are feature vectors."""
        return Mlp()

    def take_features(self) -> None:
        if not self.has_explicit_encoder:
            self.settings["encoder"] = self.create_feature_encoder()
            self.set_encoder(self.settings["encoder"], self.backbone.policy)

    def get_effective_weights(self, weights: Weights) -> Weights:
        """Map the stored `weights` to those of the forward pass. By default they are the same."""
        return weights

    @property
    def transductive(self) -> bool:
        return self.backbone.policy == "query" and not self.backbone.encoder.frozen

    @property
    def frozen_encoder(self) -> nn.Module | None:
        return self.backbone if self.backbone.encoder.frozen else None

    @property
    def encodes_images_alone(self) -> bool:
        return self.backbone.has_running_stats

    def view(
        self, weights: Weights, support: SupportImages, execution: Execution
    ) -> tuple[EncoderState, SupportImages]:
        encoder = SupportEncoder(self.backbone, execution, self.get_effective_weights(weights), support, None)
        return EncoderState({}, encoder.query_stats), encoder.encoded_support

    def viewed(self, weights: Weights, view: EncoderState, images: Tensor, execution: Execution) -> Tensor:
        weights = self.get_effective_weights(weights)
        return self.backbone(
            execution, weights, images, adapted=view.adapted_weights, stats=view.batch_norm_stats
        ).features

    @torch.no_grad()
    def features(self, images: Tensor) -> Tensor:
        with LEARNER_LOCK:
            return self.backbone.encode_with_running_stats(
                Execution(), self.get_effective_weights(get_weights(self)), images[None]
            )[0]
