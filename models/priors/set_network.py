"""A prior that is conditioned on the support set by a deep set (Zaheer et al. 2017)."""

import torch
from torch import nn
from torch.distributions import Distribution

from ppl_meta.component.settings import LayerWidth
from ppl_meta.models.priors.base import Prior
from ppl_meta.structures.gaussians import Gaussians, Support

_MAX_LOG_VARIANCE = 6


class SetNetworkPrior(Prior):
    """One Gaussian per task, computed from the mean of a network over its support images, without labels.

    Args:
        hidden: The hidden width of the network.
    """

    def __init__(self, hidden: LayerWidth = 64) -> None:
        super().__init__()
        self.hidden = hidden

    def build(self, latent: int) -> None:
        self.each = nn.Sequential(nn.Linear(2 * latent, self.hidden), nn.Tanh())
        self.together = nn.Sequential(
            nn.Linear(self.hidden, self.hidden), nn.Tanh(), nn.Linear(self.hidden, 2 * latent)
        )

    def forward(self, support: Support) -> Distribution:
        summary = support.task_mean(self.each(torch.cat([support.loc, support.var.log()], -1)))
        shift, log_var = self.together(summary).chunk(2, -1)
        var = (_MAX_LOG_VARIANCE * torch.tanh(log_var / _MAX_LOG_VARIANCE)).exp()
        return Gaussians(support.task_mean(support.loc) + shift, var).distribution()
