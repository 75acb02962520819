"""The conjugate update, applied to a Gaussian approximation of any prior."""

from torch.distributions import Distribution

from ppl_meta.guides.base import Guide
from ppl_meta.models.moments import approximate_moments
from ppl_meta.structures.gaussians import Support


class MomentMatchedGuide(Guide):
    """A diagonal Gaussian with the prior's approximate mean and variance, updated by each class's images."""

    def forward(self, support: Support, prior: Distribution) -> Distribution:
        return approximate_moments(prior, support.loc).times(support.product()).distribution()
