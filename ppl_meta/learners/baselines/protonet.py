"""Prototypical networks (Snell et al. 2017)."""

from torch import Tensor

from ppl_meta.learners.base.feature_learner import FeatureLearner
from ppl_meta.structures.episode import SupportImages
from ppl_meta.utils.parameters import Weights


class ProtoNet(FeatureLearner):
    """Classifies a query by its negative squared distance to each class's mean feature.

    Snell et al. 2017, <https://arxiv.org/abs/1703.05175>.

    Args:
        encoder: The network from images to features. By default, `Conv4`.
        normalisation: The source of the batch-norm statistics: "support", "batch", "pooled", or "query",
            which is transductive.
    """

    def condition_on_support(self, support: SupportImages, keys: Tensor) -> Weights:
        return {"means": support.compute_class_means()}

    def compute_logits(self, task_parameters: Weights, features: Tensor) -> Tensor:
        # The query's squared norm is constant across classes. Centering reduces cancellation error.
        origin = task_parameters["means"].mean(1, keepdim=True)
        offsets = task_parameters["means"] - origin
        return 2 * (features @ offsets.mT) - ((task_parameters["means"] + origin) * offsets).sum(-1)[:, None]
