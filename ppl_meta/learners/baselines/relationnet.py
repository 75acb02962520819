"""Relation networks (Sung et al. 2018), as in Chen et al. 2019."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from ppl_meta.errors import IncompatibleError
from ppl_meta.learners.base.backbone import NormalizationPolicy
from ppl_meta.learners.base.feature_learner import FeatureLearner
from ppl_meta.models.encoders import RelationEncoder
from ppl_meta.models.running_norm import RunningBatchNorm
from ppl_meta.structures.episode import SupportImages
from ppl_meta.utils.parameters import Weights

_HIDDEN_SIZE, _MIN_UNPADDED_MAP_SIZE = 8, 10


class RelationNet(FeatureLearner):
    """Scores each pair of a query's feature map and a class's mean map with a small relation network.

    Sung et al. 2018, <https://arxiv.org/abs/1711.06025>.

    Args:
        encoder: The network from images to feature maps. By default, `RelationEncoder`.
        normalisation: The source of the batch-norm statistics: "support", "batch", "pooled", or "query",
            which is transductive.
        transductive: Whether the relation network also uses the batch statistics of a task's query-class
            pairs at test time, as the published code does.
    """

    def __init__(
        self,
        encoder: RelationEncoder | None = None,
        normalisation: NormalizationPolicy = "batch",
        transductive: bool = False,
    ) -> None:
        super().__init__(encoder, normalisation)
        self.uses_pair_batch_stats = transductive

    def create_default_encoder(self) -> nn.Module:
        return RelationEncoder()

    def take_features(self) -> None:
        raise IncompatibleError(
            "RelationNet compares feature maps, so it needs images and not feature vectors."
        )

    @property
    def transductive(self) -> bool:
        return self.uses_pair_batch_stats or super().transductive

    def build_head(self, feature_count: int) -> None:
        width = self.settings["encoder"].width
        self.feature_map_size = map_size = math.isqrt(feature_count // width)
        padding = int(map_size < _MIN_UNPADDED_MAP_SIZE)
        if map_size < 4 or width * map_size**2 != feature_count:
            raise IncompatibleError("RelationNet needs square images of at least 22×22 pixels.")
        self.first, self.second = (nn.Conv2d(count * width, width, 3, padding=padding) for count in (2, 1))
        self.norms = nn.ModuleList(RunningBatchNorm(width, self.uses_pair_batch_stats) for _ in range(2))
        for _ in range(2):
            map_size = (map_size + 2 * padding - 2) // 2
        self.score = nn.Sequential(
            nn.Linear(width * map_size**2, _HIDDEN_SIZE), nn.ReLU(), nn.Linear(_HIDDEN_SIZE, 1)
        )

    def condition_on_support(self, support: SupportImages, keys: Tensor) -> Weights:
        return {"means": support.compute_class_means()}

    def compute_logits(self, task_parameters: Weights, features: Tensor) -> Tensor:
        first, second = self.first, self.second

        def convolve_maps(flat_maps: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
            maps = flat_maps.reshape(-1, filters.shape[1], self.feature_map_size, self.feature_map_size)
            return F.conv2d(maps, filters, bias, padding=first.padding).unflatten(0, flat_maps.shape[:2])

        # The first convolution is linear in a pair's two halves, so each is convolved once.
        class_filters, query_filters = first.weight.chunk(2, 1)
        pairs = convolve_maps(task_parameters["means"], class_filters, first.bias)[:, None]
        pairs = pairs + convolve_maps(features, query_filters, None)[:, :, None]
        maps = F.max_pool2d(self.norms[0](pairs.flatten(1, 2)).flatten(0, 1), 2).relu()
        maps = F.max_pool2d(
            self.norms[1](second(maps).unflatten(0, (len(pairs), -1))).flatten(0, 1), 2
        ).relu()
        return self.score(maps.flatten(1)).view(pairs.shape[:3])
