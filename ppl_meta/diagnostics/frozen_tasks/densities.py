"""The methods of `FrozenTasks` that compute densities and importance ratios."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from pyro import poutine
from torch import Tensor

from ppl_meta.diagnostics.flat_sites import ConditionMessenger, flatten_site_values
from ppl_meta.diagnostics.frozen_tasks.core import RngStreamId
from ppl_meta.diagnostics.frozen_tasks.model_properties import ModelPropertiesMixin
from ppl_meta.diagnostics.frozen_tasks.sites import PROTOTYPES_SITE, Latents
from ppl_meta.diagnostics.scales import IdentityCoordinates, NonCenteredCoordinates, ScaleModeMessenger
from ppl_meta.diagnostics.shared_covariance import compute_leave_one_out_log_probs
from ppl_meta.inference.elbo import ElboTerms, compute_elbo_terms, flatten_per_task
from ppl_meta.inference.enumeration import depends_on_enumerated
from ppl_meta.inference.messengers import get_model_trace
from ppl_meta.inference.queries import has_independent_dimensions
from ppl_meta.inference.sampling import CounterRngMessenger
from ppl_meta.inference.traces import estimate_elbo_terms, run_guide, run_model
from ppl_meta.models.closed_form.statistics import ClassStatistics
from ppl_meta.models.distributions.matrix_student_t import MatrixStudentT
from ppl_meta.models.sites import Site, compute_site_log_prob, unwrap_distribution
from ppl_meta.utils.random import derive_keys


class JointDensityTerms(NamedTuple):
    """The log joint density, split into the prior and the likelihood. Discrete latents are summed out."""

    log_prior: Tensor
    """[draw, task]"""
    log_likelihood: Tensor
    """[draw, task]"""
    log_prior_by_latent: Latents
    """Each latent's term [draw, task, n], with an axis of dimensions if they are independent.

    A latent whose prior depends on a discrete one has no term of its own.
    """


class DensitiesMixin(ModelPropertiesMixin):
    """Joint and pointwise densities, and importance ratios."""

    def log_joint(self, latents: Latents) -> Tensor:
        """Return log p(`latents`, data), of shape [draw, task]. It is differentiable in `latents`."""
        # `running` would disable gradients, and its seed would prevent tracing.
        with self.learner.head.enter_program_context(self.weights, False):
            _, terms = self._trace_conditioned_model(latents)
        return terms.log_likelihood - terms.divergence

    def _trace_conditioned_model(self, latents: Latents) -> tuple[poutine.Trace, ElboTerms]:
        """Run the model on `latents` and the fixed shared latents. Return its trace and its densities."""
        draws = max(map(len, latents.values()))
        condition = ConditionMessenger(latents | self._fixed_shared_latents, self.structure, True)
        rng = CounterRngMessenger(self.keys)
        model = get_model_trace(self._unbound_program, self.support, rng, draws, condition)
        return model, compute_elbo_terms(poutine.Trace(), model, self.keys, draws, False)

    def split_log_joint(self, latents: Latents) -> JointDensityTerms:
        """Return the terms of `log_joint(latents)`."""

        def compute_site_term(site: Site) -> Tensor:
            if has_independent_dimensions(site["fn"]):
                log_probs = unwrap_distribution(site["fn"]).log_prob(site["value"])
                return log_probs.reshape(latents[site["name"]].shape)
            return flatten_per_task(compute_site_log_prob(site), site)

        def compute_terms() -> JointDensityTerms:
            model, terms = self._trace_conditioned_model(latents)
            sites = [model.nodes[name] for name in latents if not depends_on_enumerated(model.nodes[name])]
            by_latent = {site["name"]: compute_site_term(site) for site in sites}
            return JointDensityTerms(-terms.divergence, terms.log_likelihood, by_latent)

        return self.running(compute_terms)

    def log_ratios(self, draws: int, purpose: RngStreamId) -> Tensor:
        """Return log p(z, data) - log q(z), of shape [draw, task], at `draws` samples z from the guide."""
        keys = derive_keys(self.keys, purpose)
        terms = self.guided(
            lambda: estimate_elbo_terms(self.program, self.support, keys, draws, False), purpose
        )
        return terms.log_likelihood - terms.divergence

    def _compute_log_ratios(self, keys: Tensor, draws: int, sampler: CounterRngMessenger) -> Tensor:
        guide = run_guide(self.program, self.support, keys, draws, sampler)
        model = run_model(self.program, self.support, keys, draws, guide)
        terms = compute_elbo_terms(guide, model, keys, draws, False)
        return terms.log_likelihood - terms.divergence

    def compute_log_ratios_at_modal_scales(self, draws: int, purpose: RngStreamId) -> Tensor:
        """Return `log_ratios` with the two-covariance model's log-scales fixed at their guide's mode."""
        keys = derive_keys(self.keys, purpose)
        return self.guided(lambda: self._compute_log_ratios(keys, draws, ScaleModeMessenger(keys)), purpose)

    def class_log_ratios(self, draws: int, purpose: RngStreamId) -> Tensor | None:
        """Return `log_ratios` by class [draw, task, class], or None if the posterior does not factorize."""
        only_prototypes = [*self._guide_sites, *self.summed_out] == [*self.latent_sites] == [PROTOTYPES_SITE]
        if not (only_prototypes and self._are_classes_independent):
            return None
        guide = self._score_guide_sites(draws, purpose)[PROTOTYPES_SITE]
        model = self.model_sites(draws, {PROTOTYPES_SITE: guide["value"]}, scored=True)
        log_likelihood = model[self.observed_site["name"]]["log_prob"].unflatten(-1, (self.support.ways, -1))
        return log_likelihood.sum(-1) + model[PROTOTYPES_SITE]["log_prob"] - guide["log_prob"]

    def inner_loss(self) -> Tensor:
        """Return the inner objective after the last step, of shape [task]."""
        objective = self.learner.head.objective
        return self.guided(lambda: objective(self.program, self.support, self.keys, self.kl_weight))

    def _mask_images(self, excluded: Tensor) -> Self:
        return replace(self, support=self.support._replace(mask=self.support.mask & ~excluded))

    def pointwise_log_likelihood(self, given: Latents, by_dimension: bool = False) -> Tensor:
        """Return each image's log-likelihood, conditional on the other images where they are dependent.

        Args:
            given: Draws of the latents.
            by_dimension: Whether to keep an embedding's dimensions as a last axis, if they are independent.

        Returns:
            A tensor of shape [draw, task, class × shot], or [draw, task, class × shot, latent].
        """
        name, support, draws = self.observed_site["name"], self.support, len(given[self.main_latent])
        if self.summed_out:
            shape = support.mask.shape[1:]
            masks = torch.eye(math.prod(shape), dtype=torch.bool).unflatten(1, shape)
            log_joint = self.log_joint(given)
            return torch.stack([log_joint - self._mask_images(mask).log_joint(given) for mask in masks], -1)
        site = self.model_sites(draws, given, scored=True)[name]
        distribution, value = site["fn"], site["raw"]["value"]
        if isinstance(distribution, MatrixStudentT):
            return compute_leave_one_out_log_probs(distribution, value).reshape(site["log_prob"].shape)
        if by_dimension and self.observes_embeddings and has_independent_dimensions(distribution):
            log_probs = self.running(lambda: unwrap_distribution(distribution).log_prob(value))
            return flatten_site_values(log_probs, site, self.structure, support).expand(draws, -1, -1, -1)
        if site["value"].numel():  # a factor has no value
            return site["log_prob"]
        left_out = [
            self._mask_images(mask).model_sites(draws, given, scored=True)[name]["log_prob"]
            for mask in torch.eye(support.shots, dtype=torch.bool)
        ]
        return (site["log_prob"][..., None] - torch.stack(left_out, -1)).flatten(-2)

    @cached_property
    def coordinates(self) -> NonCenteredCoordinates | IdentityCoordinates:
        """The parameterization of the latents that NUTS and annealing use."""
        if (prior := self.two_covariance_prior) is None:
            return IdentityCoordinates()
        return NonCenteredCoordinates(ClassStatistics.from_support(self.support), prior.variance)
