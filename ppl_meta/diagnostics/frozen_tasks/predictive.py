"""The methods of `FrozenTasks` that classify images and simulate data."""

from typing import Self

import torch
from torch import Tensor

from ppl_meta.diagnostics.flat_sites import flatten_site_values
from ppl_meta.diagnostics.frozen_tasks.core import RngStreamId, to_cpu_float64
from ppl_meta.diagnostics.frozen_tasks.densities import DensitiesMixin
from ppl_meta.diagnostics.frozen_tasks.sites import PROTOTYPES_SITE, Latents
from ppl_meta.diagnostics.scales import LOG_SCALES_SITE
from ppl_meta.diagnostics.shared_covariance import compute_predictive_log_densities, condition_on_rows
from ppl_meta.diagnostics.wishart import sample_niw_embeddings
from ppl_meta.inference.predictive import (
    AnalyticPredictive,
    GaussianMixturePredictive,
    MonteCarloPredictive,
    create_predictive,
    create_predictive_from_trace,
)
from ppl_meta.inference.sampling import resample_site
from ppl_meta.learners.base.head import get_tempering
from ppl_meta.learners.base.posterior import Posterior
from ppl_meta.models.distributions.matrix_student_t import MatrixStudentT
from ppl_meta.models.distributions.normal_inverse_wishart import NormalInverseWishart
from ppl_meta.models.likelihoods.base import logmeanexp_over_draws
from ppl_meta.models.sites import Site
from ppl_meta.structures.gaussians import Gaussians
from ppl_meta.utils.random import derive_keys

_DENSITY_DRAW_COUNT, _LOG_SCALES_DRAW_COUNT = 256, 32


class PredictiveMixin(DensitiesMixin):
    """Class probabilities, and samples from the prior and posterior predictive distributions."""

    def embed(self, posterior: Posterior, images: Tensor) -> Gaussians:
        """Embed `images` [task, image, ...] with the encoder of `posterior`, in float64 on the CPU."""
        with torch.no_grad():
            features = self.learner.encode_queries(posterior.state, images)
            return self.learner.head.embed_features(self.weights, to_cpu_float64(features))

    def classify(self, images: Gaussians) -> Tensor:
        """Return the untempered log-probabilities [task, image, class] of the embedded `images`."""
        draws = self.learner.draws
        return self.guided(
            lambda: create_predictive(self.program, self.support, self.keys, draws).compute_log_probs(images)
        )

    def compute_log_densities(self, images: Gaussians, labels: Tensor) -> Tensor:
        """Return the guide's predictive log-density [task, image] of `images`, given their `labels`.

        It is normalized and untempered. It needs a model that `has_embedding_density`.
        """
        if prior := self.two_covariance_prior:
            log_scales = self.latents(_LOG_SCALES_DRAW_COUNT)[LOG_SCALES_SITE]
            return compute_predictive_log_densities(self.support, prior, log_scales, images.loc, labels)

        def compute_by_class() -> Tensor:
            predictive = create_predictive(self.program, self.support, self.keys, _DENSITY_DRAW_COUNT)
            if isinstance(predictive, MonteCarloPredictive | GaussianMixturePredictive):
                return predictive.compute_log_densities(images)
            assert isinstance(predictive, AnalyticPredictive)
            exact = predictive.likelihood.log_density(images, predictive.prototypes.distribution)
            return logmeanexp_over_draws(predictive.compute_logits(images)) if exact is None else exact

        return self.guided(compute_by_class).take_along_dim(labels[..., None], -1)[..., 0]

    def classify_by_draw(self, images: Gaussians, latents: Latents, tempered: bool = False) -> Tensor:
        """Return log-probabilities [draw, task, image, class] under each draw of `latents`.

        Args:
            images: The embedded images.
            latents: Draws of the latents.
            tempered: Whether to apply the head's learned tempering.
        """
        draws = len(latents[self.main_latent])
        trace = self.guide_trace(draws, given=latents)
        arguments = self.program, self.support, self.keys, draws, trace, trace.nodes["_RETURN"]["value"]
        logits = self.running(lambda: create_predictive_from_trace(*arguments).compute_logits(images))
        tempering = get_tempering(self.weights) if tempered else None
        return (logits if tempering is None else tempering * logits).log_softmax(-1).expand(draws, -1, -1, -1)

    def simulated(self, templates: Self | None = None) -> tuple[Latents, Self]:
        """Draw latents and then embeddings from the model. Return the latents and the refitted tasks.

        `templates`, which default to these tasks, give the shapes and variances. Their guide is not fitted.
        """
        templates = templates or self
        sites, support = templates.model_sites(1, purpose="truth"), templates.support
        embeddings = templates._resample_observed_site(sites[self.observed_site["name"]]["raw"], "truth")
        refitted = templates.refitted(support._replace(loc=embeddings.reshape(support.loc.shape)))
        return self._select_latents(sites), refitted

    def _resample_observed_site(
        self, site: Site, purpose: RngStreamId, condition_on_data: bool = False
    ) -> Tensor:
        keys = derive_keys(derive_keys(self.keys, purpose), "data")
        if condition_on_data and isinstance(site["fn"], MatrixStudentT):
            # The covariance is integrated out, so its posterior comes from the observed rows.
            site = site | {"fn": condition_on_rows(site["fn"], site["value"])}
        values = self.running(lambda: resample_site(site, keys), f"data {purpose}")
        return flatten_site_values(values, site, self.structure, self.support)

    def replicates(
        self, given: Latents, purpose: RngStreamId = "replicate", from_prior: bool = False
    ) -> Tensor:
        """Sample new values of the observed site, of shape [draw, task, class × shot, ...].

        Args:
            given: Draws of the latents to condition on.
            purpose: The random stream.
            from_prior: Whether `given` was drawn without conditioning on the observed values.
        """
        sites = self.model_sites(len(given[self.main_latent]), given, purpose)
        return self._resample_observed_site(
            sites[self.observed_site["name"]]["raw"], purpose, condition_on_data=not from_prior
        )

    def replicated_embeddings(self, draws: int, purpose: RngStreamId, from_prior: bool) -> Tensor | None:
        """Sample embeddings [draw, task, class, shot, latent], or return None if the model cannot.

        Args:
            draws: The number of replicates.
            purpose: The random stream.
            from_prior: Whether to draw new classes from the prior. Task-level latents keep their posterior.
        """
        shape = torch.Size([draws, *self.support.loc.shape])
        if self.observes_embeddings:
            latents = self.latents(draws, purpose)
            if from_prior:
                latents.pop(self.main_latent)
                task_latents = {name: values for name, values in latents.items() if values.shape[2] == 1}
                latents = self.prior_latents(draws, purpose, task_latents)
            return self.replicates(latents, purpose, from_prior).reshape(shape)
        site = (self.latent_sites if from_prior else self._guide_sites).get(PROTOTYPES_SITE)
        if site is None or not isinstance(site["fn"], NormalInverseWishart):
            return None
        return self.running(lambda: sample_niw_embeddings(site["fn"], shape), purpose)
