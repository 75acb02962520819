"""Matching networks with full context embeddings (Vinyals et al. 2016), as in Chen et al. 2019."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppl_meta.learners.base.feature_learner import FeatureLearner
from ppl_meta.structures.episode import SupportImages
from ppl_meta.utils.parameters import Weights

_COSINE_SCALE, _PROBABILITY_EPSILON = 100, 1e-6


def _run_masked_lstm(cell: nn.LSTMCell, features: Tensor, mask: Tensor) -> Tensor:
    """Return `cell`'s hidden state after each image of `features`, skipping those where `mask` is False."""
    hidden = cell_state = torch.zeros_like(features[:, 0])
    outputs = []
    for feature, is_valid in zip(features.unbind(1), mask[..., None].unbind(1), strict=True):
        new_hidden, new_cell_state = cell(feature, (hidden, cell_state))
        hidden, cell_state = new_hidden.where(is_valid, hidden), new_cell_state.where(is_valid, cell_state)
        outputs.append(hidden)
    return torch.stack(outputs, 1)


class MatchingNet(FeatureLearner):
    """A query attends to the support images, after LSTMs have embedded both in the support set's context.

    Vinyals et al. 2016, <https://arxiv.org/abs/1606.04080>.

    Args:
        encoder: The network from images to features. By default, `Conv4`.
        normalisation: The source of the batch-norm statistics: "support", "batch", "pooled", or "query",
            which is transductive.
    """

    def build_head(self, feature_count: int) -> None:
        self.ahead, self.back = (
            nn.LSTMCell(feature_count, feature_count),
            nn.LSTMCell(feature_count, feature_count),
        )
        self.reader = nn.LSTMCell(2 * feature_count, feature_count)

    def condition_on_support(self, support: SupportImages, keys: Tensor) -> Weights:
        membership = SupportImages.compute_class_membership(support.slots, support.images)
        is_labeled, classes = membership.max(1)
        order = classes.argsort(dim=1, stable=True)
        features, mask = support.images.take_along_dim(order[..., None], 1), is_labeled.gather(1, order) > 0
        forward_states = _run_masked_lstm(self.ahead, features, mask)
        context = forward_states + _run_masked_lstm(self.back, features.flip(1), mask.flip(1)).flip(1)
        return {"keys": features + context, "member": membership.take_along_dim(order[:, None], 2)}

    def compute_logits(self, task_parameters: Weights, features: Tensor) -> Tensor:
        keys, valid_mask = task_parameters["keys"], task_parameters["member"].sum(1, keepdim=True)
        hidden, cell_state, log_mask = features, torch.zeros_like(features).flatten(0, 1), valid_mask.log()
        for step in range(keys.shape[1]):
            attention_output = (hidden @ keys.mT + log_mask).softmax(-1) @ keys
            inputs = torch.cat([features, attention_output], -1).flatten(0, 1)
            output, cell_state = self.reader(inputs, (hidden.flatten(0, 1), cell_state))
            hidden = (output.view_as(features) + features).where(
                step < valid_mask.sum(2, keepdim=True), hidden
            )
        cosines = F.normalize(hidden, dim=-1) @ F.normalize(keys, dim=-1).mT
        return (
            (_COSINE_SCALE * cosines.relu() + log_mask).softmax(-1) @ task_parameters["member"].mT
            + _PROBABILITY_EPSILON
        ).log()
