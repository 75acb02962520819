"""Semi-amortized variational inference (Kim et al. 2018)."""

import pyro
import pyro.distributions as dist
from torch.distributions import Distribution, constraints

from ppl_meta.guides.base import Refinement
from ppl_meta.structures.gaussians import Support


class SemiAmortizedGuide(Refinement):
    """A Gaussian whose mean and scale the inner loop optimizes. By default the encoder is not adapted.

    Args:
        start: The base guide, which gives the initial mean and scale. The default is the moment-matched
            guide.
    """

    def forward(self, support: Support, prior: Distribution) -> Distribution:
        initial = self.compute_initial_moments(support, prior)
        loc = pyro.param("prototypes_loc", initial.loc, event_dim=1)
        scale = pyro.param("prototypes_scale", initial.var.sqrt(), constraints.positive, event_dim=1)
        return dist.Normal(loc, scale).to_event(1)
