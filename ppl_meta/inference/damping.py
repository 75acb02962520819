"""Step damping, which prevents an inner step from overshooting at any scale of the loss.

An ELBO that sums over the latent dimensions is far steeper than a cross-entropy, so no learning rate suits
every model. The step is therefore limited in the units of the loss.
"""

import torch
from torch import Tensor

DEFAULT_DAMPING = 1.0
"""Limits a step's predicted decrease to one nat per image, about the entropy of a support label."""


def apply_step_damping(params: Tensor, updated_params: Tensor, gradient: Tensor, damping: float) -> Tensor:
    """Return `params + delta / (1 + damping * abs(gradient · delta))`, with `delta = updated_params -
    params`.

    Every tensor is [task, weight]. Unlike clipping, this is smooth along a descent direction, and so is the
    meta-gradient.
    """
    predicted_decrease = (gradient * (params - updated_params)).sum(1, keepdim=True)
    return torch.lerp(params, updated_params, (1 + damping * predicted_decrease.abs()).reciprocal())
