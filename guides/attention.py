"""A learned guide with self-attention over the support set."""

import torch
from torch import nn
from torch.distributions import Distribution

from ppl_meta.component.settings import LayerWidth
from ppl_meta.guides.base import Guide, create_near_zero_linear
from ppl_meta.models.moments import approximate_moments
from ppl_meta.structures.gaussians import Gaussians, Support

_MAX_LOG_GAIN = 3


class AttentionGuide(Guide):
    """Self-attention over a task's support images shifts and rescales each image's Gaussian.

    A class's posterior is the product of its images' Gaussians and a Gaussian with the prior's moments, to
    which a learned correction is applied. Its variance therefore decreases with the number of shots, and it
    can equal the conjugate posterior.

    Args:
        hidden: The width of the attention layer.
    """

    def __init__(self, hidden: LayerWidth = 64) -> None:
        super().__init__()
        self.hidden = hidden

    def build(self, latent: int) -> None:
        self.read = nn.Sequential(nn.Linear(2 * latent, self.hidden), nn.LayerNorm(self.hidden))
        self.project = nn.Linear(self.hidden, 3 * self.hidden, bias=False)
        self.same_class = nn.Parameter(torch.ones(()))
        self.write = create_near_zero_linear(self.hidden, 2 * latent)
        self.anchor_loc = nn.Parameter(torch.zeros(latent))
        self.anchor_log_var = nn.Parameter(torch.zeros(latent))

    def forward(self, support: Support, prior: Distribution) -> Distribution:
        images, labels = support.images, support.labels
        tokens = self.read(torch.cat([images.loc, images.var.log()], -1))
        queries, keys, values = self.project(tokens).chunk(3, -1)

        # Attention is computed explicitly, because the fused kernels have no second derivative.
        is_same_class = labels[..., None] == labels[:, None]
        scores = queries @ keys.mT * self.hidden**-0.5 + self.same_class * is_same_class
        weights = scores.masked_fill(~support.mask.flatten(1)[:, None], -torch.inf).softmax(-1)
        corrections = self.write(torch.tanh(tokens + weights @ values)).unflatten(1, support.mask.shape[1:])
        shift, log_gain = corrections.chunk(2, -1)
        var = support.var * (_MAX_LOG_GAIN * torch.tanh(log_gain / _MAX_LOG_GAIN)).exp()
        evidence = support._replace(loc=support.loc + shift, var=var).product()

        prior_loc, prior_var = approximate_moments(prior, support.loc)
        corrected_prior = Gaussians(
            prior_loc + prior_var.sqrt() * self.anchor_loc, prior_var * self.anchor_log_var.exp()
        )
        return corrected_prior.times(evidence).distribution()
