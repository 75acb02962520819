"""A likelihood that also models unlabelled support images (Ren et al. 2018)."""

from typing import ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine

from ppl_meta.component.settings import Probability
from ppl_meta.models.likelihoods.base import chosen
from ppl_meta.models.likelihoods.generative import Generative
from ppl_meta.models.moments import approximate_moments
from ppl_meta.structures.gaussians import Gaussians, Prototypes, Support


class SemiSupervised(Generative):
    """`Generative`, plus unlabelled images that belong to a uniformly random class or are distractors.

    Args:
        strangers: The expected fraction of unlabelled images that belong to none of the task's classes.
    """

    partners: ClassVar = {"prior": "gaussian", "guide": "automatic"}

    def __init__(self, strangers: Probability = 0.1) -> None:
        super().__init__()
        self.strangers = strangers

    def observe(self, support: Support, prototypes: Prototypes) -> None:
        super().observe(support, prototypes)
        assert support.unlabelled is not None
        (loc, var, mask), ways, draws = support.unlabelled, support.ways, prototypes.draws
        prior = approximate_moments(prototypes.distribution, support.loc)
        # Distractors form an additional class, with the moments of the prior predictive.
        distractor_loc, distractor_var = (torch.atleast_2d(values).mean(-2, keepdim=True) for values in prior)
        centers = torch.cat([draws, distractor_loc.expand_as(draws[..., :1, :])], -2).unsqueeze(-3)
        is_distractor = torch.arange(ways + 1, device=loc.device) == ways
        probs = torch.where(is_distractor, self.strangers, loc.new_full((), (1 - self.strangers) / ways))
        with pyro.plate("unlabelled_images", loc.shape[1], dim=-1):
            label = pyro.sample("missing_labels", dist.Categorical(probs))
            images = Gaussians(chosen(centers, label), var + distractor_var * (label == ways)[..., None])
            with poutine.mask(mask=mask):
                pyro.sample("unlabelled_embeddings", images.distribution(), obs=loc)
