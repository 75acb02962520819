"""A hyperprior whose inputs are scale-invariant task statistics, which generalize to new classes."""

import torch
import torch.nn.functional as F
from pyro.nn import PyroModule
from torch import Tensor, nn

from ppl_meta.models.hyperpriors.base import Hyperprior, select_step_row
from ppl_meta.structures.episode import SupportImages

_STATISTIC_COUNT, _HIDDEN_SIZE = 7, 32
_EPSILON = 1e-6
_COSINE_MASK_VALUE = -2.0


def _compute_leave_one_out_cosines(directions: Tensor, membership: Tensor) -> Tensor:
    """Return the cosine [task, class, image] of each image to the sum of each class's other images.

    `directions` [task, image, feature] are unit vectors, and `membership` [task, class, image] is one-hot.
    """
    dots = (membership @ directions) @ directions.mT
    squared_norms = (dots * membership).sum(2, keepdim=True) - membership * (2 * dots - 1)
    return (dots - membership) * squared_norms.clamp(min=1e-4).rsqrt()


class _SummaryNetwork(PyroModule):
    """A hidden layer that all steps share, and a zero-initialized output layer for each step."""

    def __init__(self, output_size: int, steps: int) -> None:
        super().__init__()
        self.hidden_weight = nn.Parameter(
            torch.randn(_HIDDEN_SIZE, _STATISTIC_COUNT + 1) / (_STATISTIC_COUNT + 1) ** 0.5
        )
        self.hidden_bias = nn.Parameter(torch.zeros(_HIDDEN_SIZE))
        self.weight = nn.Parameter(torch.zeros(steps, output_size, _HIDDEN_SIZE))
        self.bias = nn.Parameter(torch.zeros(steps, output_size))

    def forward(self, inputs: Tensor, step: Tensor, initial_norm: Tensor | None) -> tuple[Tensor, Tensor]:
        gradient_norm = inputs[:, _STATISTIC_COUNT:].norm(dim=1, keepdim=True)
        initial_norm = gradient_norm if initial_norm is None else initial_norm
        growth = (gradient_norm - initial_norm) / (gradient_norm + initial_norm)
        network_inputs = torch.cat([inputs[:, :_STATISTIC_COUNT], growth], 1)
        hidden = F.linear(network_inputs, self.hidden_weight, self.hidden_bias).tanh()
        outputs = F.linear(hidden, select_step_row(self.weight, step), select_step_row(self.bias, step))
        return outputs, initial_norm


class SummaryHyperprior(Hyperprior):
    """A hyperprior that is conditioned on class sizes and label consistency instead of the mean feature.

    Of the gradient it uses only the relative change in norm since the first step. Its inputs are invariant to
    the scale, origin and rotation of the features. It takes the arguments of `Hyperprior`.
    """

    def network(self, inputs: int, outputs: int, steps: int) -> nn.Module:
        return _SummaryNetwork(outputs, steps)

    def describe(self, mean: Tensor, features: Tensor, slots: Tensor) -> Tensor:
        membership = SupportImages.compute_class_membership(slots, features)
        counts = membership.sum(2)
        cosines = _compute_leave_one_out_cosines(
            F.normalize(features - mean[:, None], dim=-1, eps=_EPSILON), membership
        )
        has_same_class_image = (membership * (counts > 1)[..., None]).sum(1)
        image_weights = has_same_class_image / has_same_class_image.sum(1, keepdim=True).clamp(min=1)

        def compute_mean(values: Tensor) -> Tensor:
            return (image_weights * values).sum(1)

        rms_cosine = (compute_mean(cosines.square().mean(1)) + _EPSILON).sqrt()
        true_score = (cosines * membership).sum(1) / rms_cosine[:, None]
        best_other_score = (
            cosines.masked_fill(membership > 0, _COSINE_MASK_VALUE).amax(1) / rms_cosine[:, None]
        )
        margin, standard_errors = true_score - best_other_score, counts.clamp(min=1).rsqrt()
        statistics = (  # each is shifted and scaled to a range of about ±1
            4 * standard_errors.mean(1) - 2,
            8 * standard_errors.std(1, correction=0),
            8 * rms_cosine - 1,
            compute_mean(true_score) - 1,
            2 * compute_mean(best_other_score) - 1,
            2 * (compute_mean((margin - compute_mean(margin)[:, None]).square()) + _EPSILON).sqrt() - 2,
            4 * compute_mean((-2 * margin).sigmoid()) - 1.5,  # a smooth leave-one-out error rate
        )
        return torch.stack(statistics, 1)
