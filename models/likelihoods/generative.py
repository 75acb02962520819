"""A Gaussian likelihood of the embeddings."""

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from ppl_meta.models.likelihoods.base import for_each_shot, logmeanexp_over_draws, observe_images
from ppl_meta.models.likelihoods.sampled import Sampled
from ppl_meta.structures.gaussians import GaussianQuadraticForm, Gaussians, Prototypes, Support


def _compute_predictive_form(prototypes: Gaussians, images: Gaussians) -> GaussianQuadraticForm:
    """Return the predictive of `prototypes` as a quadratic form, for `images` that share one variance."""
    return GaussianQuadraticForm.from_gaussians(
        Gaussians(prototypes.loc, prototypes.var + images.var[..., :1, :]), prototypes.loc
    )


class _GaussianWithCachedPredictive(dist.Independent):
    """A diagonal Gaussian that caches its predictive for images that share one variance."""

    def __init__(self, prototypes: Gaussians, images: Gaussians) -> None:
        super().__init__(dist.Normal(prototypes.loc, prototypes.var.sqrt()), 1)
        self.predictive = _compute_predictive_form(prototypes, images)


class Generative(Sampled):
    """image mean ~ N(its class's prototype, image variance). Queries are classified by Bayes' rule."""

    models_images = True

    def observe(self, support: Support, prototypes: Prototypes) -> None:
        images = Gaussians(for_each_shot(prototypes.draws, support), support.images.var).distribution()
        observe_images("embeddings", images, support.images.loc, support)

    def log_density(self, images: Gaussians, prototypes: Distribution) -> Tensor | None:
        loc, var = images.unsqueeze(-2)
        if isinstance(prototypes, _GaussianWithCachedPredictive):
            log_densities = prototypes.predictive.compute_log_density(images.loc).mT
        elif (diagonal := Gaussians.of(prototypes)) and images.share_variance:
            log_densities = _compute_predictive_form(diagonal, images).compute_log_density(images.loc).mT
        elif diagonal:
            classes = diagonal.unsqueeze(-3)
            log_densities = Gaussians(classes.loc, classes.var + var).distribution().log_prob(loc)
        elif isinstance(prototypes, dist.LowRankMultivariateNormal):
            cov_factor, cov_diag = prototypes.cov_factor.unsqueeze(-4), prototypes.cov_diag.unsqueeze(-3)
            marginal = dist.LowRankMultivariateNormal(
                prototypes.loc.unsqueeze(-3), cov_factor, cov_diag + var
            )
            log_densities = marginal.log_prob(loc)
        else:
            return None
        return logmeanexp_over_draws(log_densities)

    def reads_draws(self, prototypes: Distribution) -> bool:
        has_closed_form = Gaussians.of(prototypes) or isinstance(prototypes, dist.LowRankMultivariateNormal)
        return not (has_closed_form and self.inherits_prediction(Generative))

    def prepare(self, prototypes: Prototypes, images: Gaussians) -> Prototypes:
        diagonal = Gaussians.of(prototypes.distribution)
        if diagonal and images.share_variance and self.inherits_prediction(Generative):
            return prototypes._replace(distribution=_GaussianWithCachedPredictive(diagonal, images))
        return prototypes

    def predictive(self, images: Gaussians, prototypes: Prototypes) -> Tensor:
        """Return the class log-probabilities [task, image, class] of `images` given `prototypes`.

        They normalize E_q N(image mean; prototype, image variance), which is exact for a Gaussian guide.
        """
        log_densities = self.log_density(images, prototypes.distribution)
        if log_densities is None:
            log_densities = logmeanexp_over_draws(self.logits(images, prototypes))
        return log_densities.log_softmax(-1)
