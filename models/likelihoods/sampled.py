"""A discriminative likelihood that is conditioned on samples of the prototypes."""

from torch import Tensor

from ppl_meta.models.likelihoods.base import Likelihood
from ppl_meta.structures.gaussians import Gaussians, Prototypes, compute_pairwise_log_density


class Sampled(Likelihood):
    """label ~ Categorical(logits = log N(image mean; prototype, image variance))."""

    def logits(self, images: Gaussians, prototypes: Prototypes) -> Tensor:
        return compute_pairwise_log_density(images, prototypes.draws, prototypes.draws)
