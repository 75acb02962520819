"""Auxiliary losses over all images of a batch, which train the encoder in addition to the query loss."""

import math

from torch import Tensor, nn

from ppl_meta.models.classifiers import CosineLayer
from ppl_meta.models.neighborhood import NeighborhoodLoss
from ppl_meta.utils.metrics import compute_log_loss


class BatchLosses(nn.Module):
    """The weighted sum of the neighborhood loss and the loss of a classifier of average-pooled features.

    Args:
        neighborhood_weight: The weight of `NeighborhoodLoss`. 0 disables it.
        pooled_weight: The weight of the pooled classifier's cross-entropy. 0 disables it.
    """

    def __init__(self, neighborhood_weight: float, pooled_weight: float) -> None:
        super().__init__()
        self.neighbourhood_weight, self.pooled_weight = neighborhood_weight, pooled_weight
        self.neighbourhood: NeighborhoodLoss | None = NeighborhoodLoss() if neighborhood_weight else None
        self.pooled: CosineLayer | None = None

    def build(self, feature_count: int, grid: tuple[int, int], class_count: int | None) -> None:
        """Create the pooled classifier, unless it would duplicate the ordinary one on a 1×1 feature map.

        Args:
            feature_count: The size of the encoder's flattened output.
            grid: The height and width of the encoder's feature map.
            class_count: The number of training classes, or None if there is no classifier.
        """
        if self.pooled_weight and class_count and math.prod(grid) > 1:
            self.pooled = CosineLayer(feature_count // math.prod(grid), class_count)

    def forward(self, centered_features: Tensor, labels: Tensor) -> Tensor | float:
        """Return the scalar loss.

        Args:
            centered_features: The features minus their mean, [image, feature].
            labels: The index of each image's class in the training split, [image].
        """
        loss: Tensor | float = 0.0
        if self.neighbourhood:
            loss = self.neighbourhood_weight * self.neighbourhood(centered_features, labels).mean()
        if self.pooled:
            logits = self.pooled(centered_features.unflatten(1, (self.pooled.in_features, -1)).mean(-1))
            loss = loss + self.pooled_weight * compute_log_loss(logits.log_softmax(-1), labels).mean()
        return loss
