"""A point estimate of each prototype."""

from typing import ClassVar

import pyro.distributions as dist
from torch.distributions import Distribution

from ppl_meta.guides.base import Refinement
from ppl_meta.structures.gaussians import Support


class PointMassGuide(Refinement):
    """A delta distribution at the base guide's mean. The ELBO is the log joint, and SVI is MAP estimation.

    Args:
        start: The base guide, which gives the mean. The default is the moment-matched guide.
    """

    partners: ClassVar = {"likelihood": "sampled"}

    def forward(self, support: Support, prior: Distribution) -> Distribution:
        return dist.Delta(self.compute_initial_moments(support, prior).loc, event_dim=1)
