"""A Gaussian likelihood with a separate covariance for each class."""

from typing import ClassVar

import pyro
from torch import Tensor
from torch.distributions import Distribution

from ppl_meta.errors import IncompatibleError
from ppl_meta.models.distributions.normal_inverse_wishart import NormalInverseWishart
from ppl_meta.models.likelihoods.base import Likelihood
from ppl_meta.structures.gaussians import Gaussians, Prototypes, Support


class ClassCovariance(Likelihood):
    """image mean ~ N(prototype, Σ of its class), with Σ integrated out. Embedding variances are not used."""

    partners: ClassVar = {"prior": "wishart", "guide": "conjugate"}
    models_images = integrates_latents = True

    def reads_draws(self, prototypes: Distribution) -> bool:
        return type(self) is not ClassCovariance

    def observe(self, support: Support, prototypes: Prototypes) -> None:
        prior, draws = _require_normal_inverse_wishart(prototypes.distribution), prototypes.draws
        posterior = prior.condition_on_support(support)
        # With Σ integrated out the images are dependent: p(images | z) = p(images) p(z | images) / p(z).
        evidence = prior.compute_log_evidence(posterior, support.counts)
        with pyro.plate("image_sets", support.ways, dim=-1):
            pyro.factor("embeddings", evidence + posterior.log_prob(draws) - prior.log_prob(draws))

    def logits(self, images: Gaussians, prototypes: Prototypes) -> Tensor:
        return self.log_density(images, prototypes.distribution)

    def log_density(self, images: Gaussians, prototypes: Distribution) -> Tensor:
        """Return the Student-t log-density [task, image, class] of `images` under each class's posterior."""
        by_image = images.loc.transpose(0, 1).unsqueeze(-2)  # [image, task, 1, latent] broadcasts
        return _require_normal_inverse_wishart(prototypes).compute_log_predictive(by_image).transpose(0, 1)


def _require_normal_inverse_wishart(distribution: Distribution) -> NormalInverseWishart:
    if not isinstance(distribution, NormalInverseWishart):
        raise IncompatibleError(
            "The class-covariance likelihood predicts from the exact posterior, so it needs the wishart or "
            "diagonal-wishart prior and the conjugate guide."
        )
    return distribution
