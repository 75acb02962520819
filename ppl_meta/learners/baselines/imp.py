"""Infinite mixture prototypes (Allen et al. 2019)."""

import math

import torch
from torch import Tensor, nn

from ppl_meta.component.settings import PositiveFloat
from ppl_meta.learners.base.backbone import NormalizationPolicy
from ppl_meta.learners.base.feature_learner import FeatureLearner
from ppl_meta.structures.episode import SupportImages
from ppl_meta.utils.parameters import Weights

_MIN_CLUSTER_MASS = 1e-3


def _compute_squared_distances(points: Tensor, centers: Tensor) -> Tensor:
    return (
        points.square().sum(-1)[..., None] - 2 * points @ centers.mT + centers.square().sum(-1)[..., None, :]
    )


class Imp(FeatureLearner):
    """Represents each class by the clusters that one pass of DP-means creates from its images.

    Allen et al. 2019, <https://arxiv.org/abs/1902.04552>.

    Args:
        encoder: The network from images to features. By default, `Conv4`.
        normalisation: The source of the batch-norm statistics: "support", "batch", "pooled", or "query",
            which is transductive.
        concentration: The Dirichlet process's α. A larger value creates more clusters.
        variance: The initial value of the clusters' shared, learned variance.
    """

    def __init__(
        self,
        encoder: nn.Module | None = None,
        normalisation: NormalizationPolicy = "batch",
        concentration: PositiveFloat = 1e-5,
        variance: PositiveFloat = 15.0,
    ) -> None:
        super().__init__(encoder, normalisation)
        self.concentration, self.log_variance = concentration, nn.Parameter(torch.tensor(math.log(variance)))

    def condition_on_support(self, support: SupportImages, keys: Tensor) -> Weights:
        slots, means, variance = support.slots, support.compute_class_means(), self.log_variance.exp()
        points = support.images.take_along_dim(slots.clamp(min=0).flatten(1)[..., None], 1)
        points, valid_mask = points.unflatten(1, slots.shape[1:]), slots >= 0
        with torch.no_grad():
            between_variance = means.var(1).mean(-1, keepdim=True)
            threshold = variance * (
                means.shape[-1] * (between_variance / variance).log1p() - 2 * math.log(self.concentration)
            )
            # A class's candidate clusters are its mean, and then each of its images.
            distances = _compute_squared_distances(points, torch.cat([means[:, :, None], points], 2))
            is_cluster = torch.ones_like(valid_mask[..., :1])
            for shot in range(slots.shape[2]):
                min_distances = distances[:, :, shot, : shot + 1].where(is_cluster, torch.inf).amin(-1)
                is_cluster = torch.cat(
                    [is_cluster, (valid_mask[..., shot] & (min_distances > threshold))[..., None]], -1
                )
            responsibilities = (
                (-distances / (2 * variance)).where(is_cluster[:, :, None], -torch.inf).softmax(-1)
            )
            responsibilities = responsibilities * valid_mask[..., None]
            mass = responsibilities.sum(2)
        return {
            "centres": responsibilities.mT @ points / mass.clamp(min=_MIN_CLUSTER_MASS)[..., None],
            "kept": mass >= _MIN_CLUSTER_MASS,
        }

    def compute_logits(self, task_parameters: Weights, features: Tensor) -> Tensor:
        distances = _compute_squared_distances(features, task_parameters["centres"].flatten(1, 2))
        scores = (-distances / (2 * self.log_variance.exp())).unflatten(-1, task_parameters["kept"].shape[1:])
        return scores.where(task_parameters["kept"][:, None], -torch.inf).amax(-1)
