"""A mixture likelihood for multimodal classes."""

import math
from typing import Annotated

import pyro
import pyro.distributions as dist
import torch
from pydantic import Field
from pyro import poutine
from torch import nn

from ppl_meta.component.settings import PositiveFloat
from ppl_meta.models.likelihoods.base import ImageModel, chosen, for_each_shot
from ppl_meta.structures.gaussians import Gaussians, Prototypes, Support


class SeveralPrototypes(ImageModel):
    """Each class is a mixture with Dirichlet weights, whose component means are N(prototype, spread²).

    Args:
        modes: The number of mixture components per class.
        spread: The initial value of the learned standard deviation of the components around the prototype.
        evenness: The Dirichlet concentration. A larger value favors more uniform weights.
    """

    def __init__(
        self,
        modes: Annotated[int, Field(ge=2, le=64)] = 2,
        spread: PositiveFloat = 0.7,
        evenness: PositiveFloat = 4.0,
    ) -> None:
        super().__init__()
        self.modes, self.evenness = modes, evenness
        self.log_spread = nn.Parameter(torch.tensor(math.log(spread)))

    def observe(self, support: Support, prototypes: Prototypes) -> None:
        centers = prototypes.draws.unsqueeze(-2).expand(*prototypes.draws.shape[:-1], self.modes, -1)
        with pyro.plate("class_modes", support.ways, dim=-1):
            modes = pyro.sample("modes", dist.Normal(centers, self.log_spread.exp()).to_event(2))
            weights = pyro.sample("shares", dist.Dirichlet(centers.new_full((self.modes,), self.evenness)))
        with pyro.plate("images", support.ways * support.shots, dim=-1):
            mode = pyro.sample("mode", dist.Categorical(logits=for_each_shot(weights.log(), support)))
            loc = chosen(for_each_shot(modes.flatten(-2), support).unflatten(-1, (self.modes, -1)), mode)
            with poutine.mask(mask=support.mask.flatten(1)):
                images = Gaussians(loc, support.images.var).distribution()
                pyro.sample("embeddings", images, obs=support.images.loc)
