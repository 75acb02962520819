"""Baseline++ (Chen et al. 2019)."""

import math
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ppl_meta.acceleration.execution import Execution
from ppl_meta.learners.pretraining import Pretraining, PretrainingState
from ppl_meta.models.classifiers import MATRIX_KEY
from ppl_meta.models.encoders import Conv4
from ppl_meta.models.weight_space import MaskedLabels
from ppl_meta.structures.episode import ClassCount, SupportImages
from ppl_meta.utils.parameters import Weights
from ppl_meta.utils.random import derive_keys, sample_uniform, split_keys

HEAD_BATCH_SIZE, HEAD_LEARNING_RATE, MOMENTUM, DAMPENING, WEIGHT_DECAY = 4, 0.01, 0.9, 0.9, 1e-3


def _get_logit_scale(class_count: int) -> int:
    return 2 if class_count <= 200 else 10


def _compute_weight_matrix(directions: Tensor, lengths: Tensor) -> Tensor:
    return _get_logit_scale(directions.shape[-2]) * lengths * F.normalize(directions, dim=-1)


class _WeightNormCosineLayer(nn.Module):
    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.directions = nn.Linear(feature_count, class_count).weight
        self.lengths = nn.Parameter(self.directions.detach().norm(dim=1, keepdim=True))

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=-1) @ _compute_weight_matrix(self.directions, self.lengths).T


class BaselinePlusPlus(Pretraining):
    """An ordinary classifier with a cosine head. Each task fits a fresh head on the frozen features.

    Chen et al. 2019, <https://arxiv.org/abs/1904.04232>.

    Args:
        classes: The number of classes in the training split.
        encoder: The network from images to features. By default, `Conv4`.
        passes: The number of epochs over a task's support set, in batches of four images.
    """

    def __init__(
        self,
        classes: ClassCount,
        encoder: nn.Module | None = None,
        passes: Annotated[int, Field(ge=1, le=10_000)] = 100,
    ) -> None:
        super().__init__(classes, Conv4() if encoder is None else encoder)
        self.passes, self.has_explicit_encoder = passes, encoder is not None

    def create_pretraining_head(self, feature_count: int) -> nn.Module:
        return _WeightNormCosineLayer(feature_count, self.classes)

    def fit(
        self, weights: Weights, support: SupportImages, keys: Tensor, execution: Execution
    ) -> PretrainingState:
        points = F.normalize(self.backbone.encode_support(execution, weights, support).images, dim=-1)
        labels, mask = MaskedLabels.from_support(support)
        ways, feature_count = support.slots.shape[1], points.shape[-1]
        targets, scale = F.one_hot(labels, ways).to(points), _get_logit_scale(ways)
        directions = (2 * sample_uniform(keys, (ways, feature_count)).to(points) - 1) / math.sqrt(
            feature_count
        )
        head = torch.cat([directions, directions.norm(dim=-1, keepdim=True)], -1)
        momentum_buffer = None
        for epoch in range(self.passes):
            order = (
                split_keys(derive_keys(keys, epoch), mask.shape[1:])
                .where(mask, -1)
                .argsort(dim=1, descending=True)
            )
            shuffled = (
                values.take_along_dim(order[..., None], 1) for values in (points, targets, mask[..., None])
            )
            for inputs, batch_targets, valid_mask in zip(
                *(values.split(HEAD_BATCH_SIZE, 1) for values in shuffled), strict=True
            ):
                # The gradient is analytic, as autograd would triple the time of these many small steps.
                directions, lengths = head.tensor_split([-1], -1)
                norms, image_count = directions.norm(dim=-1, keepdim=True), valid_mask.sum(1, keepdim=True)
                unit_directions = directions / norms
                errors = (
                    ((scale * lengths.mT * (inputs @ unit_directions.mT)).softmax(-1) - batch_targets)
                    * valid_mask
                    / image_count.clamp(min=1)
                )
                matrix_gradient = scale * errors.mT @ inputs
                length_gradient = (matrix_gradient * unit_directions).sum(-1, keepdim=True)
                gradient = (
                    torch.cat(
                        [
                            (matrix_gradient - length_gradient * unit_directions) * (lengths / norms),
                            length_gradient,
                        ],
                        -1,
                    )
                    + WEIGHT_DECAY * head
                )
                if momentum_buffer is not None:
                    gradient = (MOMENTUM * momentum_buffer + (1 - DAMPENING) * gradient).where(
                        image_count > 0, momentum_buffer
                    )
                momentum_buffer, head = (
                    gradient,
                    head - HEAD_LEARNING_RATE * (image_count > 0).to(head) * gradient,
                )
        return PretrainingState(weights, {MATRIX_KEY: _compute_weight_matrix(*head.tensor_split([-1], -1))})

    def log_probs(self, state: PretrainingState, images: Tensor, execution: Execution) -> Tensor:
        features = self.backbone.encode_with_running_stats(execution, state.weights, images)
        return (F.normalize(features, dim=-1) @ state.linear_weights[MATRIX_KEY].mT).log_softmax(-1)
