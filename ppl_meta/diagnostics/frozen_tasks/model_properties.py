"""The properties of `FrozenTasks` that determine which checks apply to a model and its guide."""

from dataclasses import replace
from functools import cached_property

import torch
from pyro.distributions import Delta

from ppl_meta.diagnostics.frozen_tasks.sites import PROTOTYPES_SITE, SitesMixin
from ppl_meta.models.closed_form.statistics import Hyperparameters
from ppl_meta.models.distributions.matrix_student_t import MatrixStudentT
from ppl_meta.models.sites import unwrap_distribution
from ppl_meta.models.two_covariance import TwoCovariancePrior

_PLUG_IN_REASON = (
    "The plug-in likelihood ignores the prototypes, so there is no posterior to compare the guide with."
)
DATA_DEPENDENT_PRIOR_REASON = "The prior is built from the support set, so it uses the data twice."


class ModelPropertiesMixin(SitesMixin):
    """Properties that are detected by running the program, so that they hold for user-defined models."""

    @cached_property
    def two_covariance_prior(self) -> Hyperparameters | None:
        """The hyperparameters of the two-covariance model, or None for any other model."""
        prior = getattr(self._unbound_program, "prior", None)
        if not isinstance(prior, TwoCovariancePrior):
            return None
        return self.running(lambda: prior.get_hyperparameters(self.support))

    @property
    def observes_embeddings(self) -> bool:
        """Whether the observed values are the support embeddings."""
        values, means = self.observed_site["value"], self.support.images.loc
        return values.shape == means.shape and torch.equal(values, means)

    @property
    def has_embedding_density(self) -> bool:
        """Whether the likelihood is a density of the embeddings, as a site or as a factor of that name."""
        site = self.observed_site
        return self.observes_embeddings or (site["name"] == "embeddings" and not site["value"].numel())

    @property
    def observes_labels(self) -> bool:
        """Whether the observed values are the support labels."""
        values = self.observed_site["value"]
        return values.shape == self.support.labels.shape and not values.is_floating_point()

    @cached_property
    def ignores_prototypes(self) -> bool:
        """Whether the likelihood reads the guide's parameters instead of sampled prototypes."""
        return self._unbound_program.likelihood is not None and self._unbound_program.likelihood.reads_guide

    @cached_property
    def is_point_mass(self) -> bool:
        """Whether the guide of any continuous latent is deterministic."""
        guide = self._guide_sites
        # A Delta site may be a transform of an auxiliary site, and so be random.
        has_auxiliary_sites = guide.keys() - self.structure.site_axes.keys()
        return any(
            torch.equal(*site["value"]) or (isinstance(guide[name]["fn"], Delta) and not has_auxiliary_sites)
            for name, site in self.latent_sites.items()
            if self.bijection(name)
        )

    @cached_property
    def never_inferred(self) -> list[str]:
        """The names of the latents that the guide draws from their prior."""
        return [
            name
            for name, site in self.latent_sites.items()
            if torch.equal(self._guide_sites[name]["log_prob"], site["log_prob"])
        ]

    @cached_property
    def prior_reads_support(self) -> bool:
        """Whether the prior density changes when the support embeddings are perturbed."""
        sites, support = self._scored_model_sites, self.support
        latents = {name: site["value"] for name, site in sites.items() if not site["is_observed"]}
        support = support._replace(loc=1.5 * support.loc + 1, var=2 * support.var, unadapted=None)
        perturbed = replace(self, support=support).model_sites(2, latents, scored=True)
        return not all(torch.equal(sites[name]["log_prob"], perturbed[name]["log_prob"]) for name in latents)

    def get_skip_reason(self, needs_fixed_prior: bool = False, needs_density: bool = False) -> str | None:
        """Return the reason why a check of the posterior does not apply, or None if it does.

        Args:
            needs_fixed_prior: Whether the check requires a prior that is independent of the support set.
            needs_density: Whether the check requires the guide to have a density.
        """
        if self.ignores_prototypes:
            return _PLUG_IN_REASON
        if needs_fixed_prior and self.prior_reads_support:
            return DATA_DEPENDENT_PRIOR_REASON
        return "A point mass has no density." if needs_density and self.is_point_mass else None

    @cached_property
    def _are_classes_independent(self) -> bool:
        """Whether perturbing the first prototype leaves the likelihood of every other class unchanged."""
        sites, observed, ways = self._scored_model_sites, self.observed_site, self.support.ways
        values = self.latent_sites[PROTOTYPES_SITE]["value"]
        if (
            any(isinstance(unwrap_distribution(site["fn"]), MatrixStudentT) for site in sites.values())
            or values.shape[2] != ways
            or observed["log_prob"].shape[-1] % ways
        ):
            return False
        swapped = self.model_sites(2, {PROTOTYPES_SITE: values.flip(0)}, scored=True)
        other_names = sites.keys() - {PROTOTYPES_SITE, observed["name"]}
        if not all(torch.equal(swapped[name]["log_prob"], sites[name]["log_prob"]) for name in other_names):
            return False  # another site, such as a factor, depends on the prototypes
        latents = {PROTOTYPES_SITE: torch.cat([values[:, :, :1].flip(0), values[:, :, 1:]], 2)}
        log_prob = self.model_sites(2, latents, scored=True)[observed["name"]]["log_prob"]
        return not (log_prob != observed["log_prob"]).unflatten(-1, (ways, -1))[:, :, 1:].any()
