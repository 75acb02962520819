"""A Gaussian guide with correlated dimensions."""

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, register_kl

from ppl_meta.component.settings import LayerWidth
from ppl_meta.guides.base import Guide, Refinement, create_near_zero_linear
from ppl_meta.structures.gaussians import Gaussians, Support


class _LowRankGaussian(dist.LowRankMultivariateNormal):
    """A private subclass, so that registering its KL divergence does not affect other users of Pyro."""


@register_kl(_LowRankGaussian, Independent)
def _compute_kl_to_diagonal(guide: _LowRankGaussian, prior: Independent) -> Tensor:
    """Return KL(`guide` ‖ `prior`) for a diagonal Gaussian `prior`."""
    if (moments := Gaussians.of(prior)) is None:
        raise NotImplementedError
    return (guide.variance / moments.var).sum(-1) / 2 - prior.log_prob(guide.mean) - guide.entropy()


class LowRankGuide(Refinement):
    """A Gaussian with the base guide's variances, rescaled, plus a class-dependent low-rank covariance.

    Args:
        start: The base guide, which gives the mean and variance. The default is the moment-matched guide.
        rank: The rank of the covariance factor.
    """

    def __init__(self, start: Guide | None = None, rank: LayerWidth = 4) -> None:
        super().__init__(start)
        self.rank = rank

    def build(self, latent: int) -> None:
        super().build(latent)
        self.network = create_near_zero_linear(latent, latent * (self.rank + 1))
        with torch.no_grad():  # a zero factor is a saddle point
            self.network.bias.normal_(std=0.3 / latent**0.5)

    def forward(self, support: Support, prior: Distribution) -> Distribution:
        loc, var = self.compute_initial_moments(support, prior)
        outputs = self.network(torch.tanh(loc)).unflatten(-1, (-1, self.rank + 1))
        return _LowRankGaussian(loc, var.sqrt()[..., None] * outputs[..., 1:], var * outputs[..., 0].exp())
