"""Priors over the class prototypes."""

from ppl_meta.models.priors.base import Prior
from ppl_meta.models.priors.gaussian import GaussianPrior
from ppl_meta.models.priors.hierarchical import HierarchicalPrior
from ppl_meta.models.priors.horseshoe import HorseshoePrior
from ppl_meta.models.priors.mixture import MixturePrior
from ppl_meta.models.priors.set_network import SetNetworkPrior
from ppl_meta.models.priors.side_information import SideInformationPrior
from ppl_meta.models.priors.standard_normal import StandardNormalPrior
from ppl_meta.models.priors.student_t import StudentTPrior
from ppl_meta.models.priors.wishart import DiagonalWishartPrior, WishartPrior

__all__ = [
    "DiagonalWishartPrior",
    "GaussianPrior",
    "HierarchicalPrior",
    "HorseshoePrior",
    "MixturePrior",
    "Prior",
    "SetNetworkPrior",
    "SideInformationPrior",
    "StandardNormalPrior",
    "StudentTPrior",
    "WishartPrior",
]
