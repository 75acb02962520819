"""A Gaussian likelihood with a latent precision."""

import math

import pyro
import pyro.distributions as dist
import torch
from torch import nn

from ppl_meta.component.settings import PositiveFloat
from ppl_meta.models.likelihoods.base import ImageModel, for_each_shot, observe_images
from ppl_meta.structures.gaussians import Gaussians, Prototypes, Support


class NormalGamma(ImageModel):
    """image mean ~ N(prototype, image variance / precision), with a Gamma precision for each dimension.

    Args:
        shape: The initial value of the Gamma's learned shape. The Gamma has mean 1, and a pseudo-count of
            twice this many images.
        per_class: Whether each class has its own precisions. Otherwise the classes of a task share them.
    """

    def __init__(self, shape: PositiveFloat = 4.0, per_class: bool = False) -> None:
        super().__init__()
        self.log_shape, self.per_class = nn.Parameter(torch.tensor(math.log(shape))), per_class

    def observe(self, support: Support, prototypes: Prototypes) -> None:
        shape = self.log_shape.exp().expand(support.loc.shape[-1])
        prior = dist.Gamma(shape, shape).to_event(1)
        if self.per_class:
            with pyro.plate("class_precisions", support.ways, dim=-1):
                precision = for_each_shot(pyro.sample("precision", prior), support)
        else:
            precision = pyro.sample("precision", prior)
        images = Gaussians(for_each_shot(prototypes.draws, support), support.images.var / precision)
        observe_images("embeddings", images.distribution(), support.images.loc, support)
