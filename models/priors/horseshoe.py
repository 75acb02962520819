"""The horseshoe prior, which favors sparse prototypes (Carvalho et al. 2010)."""

import pyro
import pyro.distributions as dist
import torch
from torch.distributions import Distribution

from ppl_meta.models.priors.gaussian import GaussianPrior
from ppl_meta.structures.gaussians import Support


class HorseshoePrior(GaussianPrior):
    """prototype ~ N(loc, (τ·λ·scale)²), with half-Cauchy τ per task and λ per class and dimension.

    Args:
        scale: The initial value of each dimension's learned scale.
    """

    def forward(self, support: Support) -> Distribution:
        ones = torch.ones_like(self.loc)
        global_scale = pyro.sample("global_scale", dist.HalfCauchy(ones[0]))
        with pyro.plate("classes", support.ways, dim=-1):
            local_scales = pyro.sample("local_scales", dist.HalfCauchy(ones).to_event(1))
        scale = global_scale[..., None] * local_scales * self.log_scale.exp()
        return dist.Normal(self.loc, scale).to_event(1)
