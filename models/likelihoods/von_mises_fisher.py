"""A likelihood for the embeddings' directions."""

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import nn

from ppl_meta.models.distributions.von_mises_fisher import VonMisesFisherDistribution
from ppl_meta.models.likelihoods.base import ImageModel, for_each_shot, observe_images
from ppl_meta.structures.gaussians import Prototypes, Support


class VonMisesFisher(ImageModel):
    """image direction ~ vMF(prototype direction, κ), with a log-normal κ for each task."""

    def build(self, latent: int) -> None:
        self.log_concentration = nn.Parameter(torch.zeros(()))

    def observe(self, support: Support, prototypes: Prototypes) -> None:
        # For prototypes of unit variance, noise of variance v corresponds to κ = latent / v.
        base_concentration = support.loc.shape[-1] / support.task_mean(support.var).mean(-1)
        log_std = torch.ones_like(self.log_concentration)
        concentration = pyro.sample(
            "concentration", dist.LogNormal(base_concentration.log() + self.log_concentration, log_std)
        )
        directions = for_each_shot(F.normalize(prototypes.draws, dim=-1), support)
        images = VonMisesFisherDistribution(directions, concentration)
        observe_images("directions", images, F.normalize(support.images.loc, dim=-1), support)
