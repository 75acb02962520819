"""The arithmetic-mean guide, from a footnote of Sun et al. 2021."""

from torch.distributions import Distribution

from ppl_meta.guides.base import Guide
from ppl_meta.structures.gaussians import Gaussians, Support


class AverageGuide(Guide):
    """A Gaussian whose mean and variance are the arithmetic means of those of a class's images."""

    def forward(self, support: Support, prior: Distribution) -> Distribution:
        return Gaussians(support.class_mean(support.loc), support.class_mean(support.var)).distribution()
