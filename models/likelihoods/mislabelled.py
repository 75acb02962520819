"""A mixture likelihood that is robust to label noise in the support set."""

from typing import Annotated

import pyro
import pyro.distributions as dist
import torch
from pydantic import Field
from pyro import poutine

from ppl_meta.models.likelihoods.base import ImageModel, chosen
from ppl_meta.structures.gaussians import Gaussians, Prototypes, Support


class Mislabelled(ImageModel):
    """An image belongs to its labelled class or, with probability `share`, to another class of the task.

    Args:
        share: The expected fraction of incorrect labels.
    """

    def __init__(self, share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1) -> None:
        super().__init__()
        self.share = share

    def observe(self, support: Support, prototypes: Prototypes) -> None:
        loc, var = support.images
        is_label = support.labels[..., None] == torch.arange(support.ways, device=loc.device)
        probs = torch.where(is_label, 1 - self.share, loc.new_full((), self.share / (support.ways - 1)))
        with pyro.plate("images", support.ways * support.shots, dim=-1):
            true_class = pyro.sample("true_classes", dist.Categorical(probs))
            images = Gaussians(chosen(prototypes.draws.unsqueeze(-3), true_class), var)
            with poutine.mask(mask=support.mask.flatten(1)):
                pyro.sample("embeddings", images.distribution(), obs=loc)
