"""Select how a program scores queries, by testing each strategy on an example task."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

import torch
from torch import Tensor

from ppl_meta.errors import IncompatibleError
from ppl_meta.guides.conjugate import ConjugateGuide
from ppl_meta.inference.closed_forms import (
    is_conjugate_site,
    is_guide_exact,
    is_product_sufficient,
    is_unseen_prior_exact,
    matches_evidence_ratio,
    matches_model_scores,
)
from ppl_meta.inference.estimators import select_estimator
from ppl_meta.inference.example_task import ExampleTask, are_close, center_scores
from ppl_meta.inference.inspection import infer_model_structure
from ppl_meta.models.abpml import PrototypeProgram
from ppl_meta.models.likelihoods.base import Likelihood
from ppl_meta.models.overrides import is_builtin_class
from ppl_meta.models.program import Program
from ppl_meta.models.sites import get_sample_sites, is_likelihood_site
from ppl_meta.models.structure import PredictiveStrategy
from ppl_meta.structures.gaussians import Gaussians

log = logging.getLogger("ppl_meta")

_is_loading = ContextVar("is_loading", default=False)


@contextmanager
def allow_stored_closed_form() -> Iterator[None]:
    """Keep a closed form that contradicts its model, with a warning, as stored formats 1 and 2 did."""
    token = _is_loading.set(True)
    try:
        yield
    finally:
        _is_loading.reset(token)


def _are_query_scores_valid(task: ExampleTask) -> bool:
    """Return whether a query's scores on `task` depend on it and on the class, but not on other queries."""
    scores, (loc, var) = center_scores(task.compute_scores()), task.queries
    shifted_scores = center_scores(
        task.compute_scores(Gaussians(torch.cat([loc[:, :1], loc[:, 1:] + 1], 1), var))
    )
    return are_close(shifted_scores[:, :, 0], scores[:, :, 0]) and not torch.equal(
        shifted_scores[:, :, 1:], scores[:, :, 1:]
    )


def _are_images_independent(task: ExampleTask) -> bool:
    """Return whether the likelihood's gradient in the prototypes is the sum over single images."""
    support = task.support
    separate = (
        task.compute_scores(support.images).unflatten(2, support.mask.shape[1:]).diagonal(0, 2, 4).sum()
    )
    joint = task.compute_log_likelihood().sum()
    perturbations = [
        perturbation
        for name, perturbation in task.gradient_probe.zero_perturbations.items()
        if name in task.program.structure.location_sites
    ]
    if not perturbations:
        return True
    gradients = (
        torch.autograd.grad(log_density, perturbations, retain_graph=True, materialize_grads=True)
        for log_density in (separate, joint)
    )
    return all(are_close(*pair) for pair in zip(*gradients, strict=True))


def _iter_candidate_strategies(task: ExampleTask) -> Iterator[PredictiveStrategy]:
    structure = task.program.structure
    observed = [name for name, site in get_sample_sites(task.model_trace).items() if is_likelihood_site(site)]
    image_sites = [name for name in observed if structure.has_any_axis(name, "shot", "image")]
    class_sites = [name for name in observed if structure.has_any_axis(name, "class", "image")]
    if image_sites and image_sites == class_sites:
        yield "padding"
    if class_sites:
        yield "alone"


def _select_model_strategy(task: ExampleTask) -> PredictiveStrategy | None:
    program = task.program
    for strategy in _iter_candidate_strategies(task):
        program.structure = replace(program.structure, predictive_strategy=strategy)
        if not _are_query_scores_valid(task):
            continue
        if strategy == "padding" or (
            _are_images_independent(task) and task.create_one_shot_task().scores_match_likelihood()
        ):
            return strategy
    return None


def _has_image_density(task: ExampleTask) -> bool:
    """Return whether the model has a density for the queries. A model of labels gives each a total of 1."""
    evidence = task.compute_scores().logsumexp(-1)
    return not are_close(evidence, evidence[..., :1].expand_as(evidence))


def _is_prior_verified(program: PrototypeProgram) -> bool:
    """Return whether the guide is known to read the model's own p(prototypes), with no numerical check."""
    prior, latents = program.prior, program.structure.latent_sites
    has_discrete_latent = program.structure.discrete_sites & set(latents[: latents.index("prototypes")])
    return is_builtin_class(type(prior)) or not (prior.has_guide or has_discrete_latent)


def _is_guide_prior_exact(program: PrototypeProgram, latent: int, like: Tensor) -> bool:
    return _is_prior_verified(program) or is_unseen_prior_exact(ExampleTask(program, latent, like, shots=2))


@torch.enable_grad()
def replace_inexact_conjugate_guide(program: Program, latent: int, like: Tensor) -> None:
    """Give `program` the automatic guide if its conjugate guide is not the posterior of its model.

    `latent` is the embedding dimension, and `like` has the dtype and device to use.
    """
    if not (isinstance(program, PrototypeProgram) and type(program.family).forward is ConjugateGuide.forward):
        return
    likelihood, structure = program.likelihood, program.structure
    is_verified = likelihood.is_verified and _is_prior_verified(program)
    if is_verified or likelihood.reads_guide or likelihood.integrates_latents:
        return
    task = ExampleTask(program, latent, like, shots=2)
    observed = [
        site["value"] for site in get_sample_sites(task.model_trace).values() if is_likelihood_site(site)
    ]
    # With observed labels the conjugate update is a documented approximation.
    if any(not value.is_floating_point() for value in observed) and not likelihood.models_images:
        return
    if structure.discrete_sites or not is_guide_exact(task):
        log.info("The conjugate update is not this model's posterior, so the automatic guide infers it")
        program.family = program.automatic
        infer_model_structure(program, latent, like)


@torch.enable_grad()
def find_conjugate_structure(program: Program, latent: int, like: Tensor) -> None:
    """Set the fields of `program.structure` that make the fit of its automatic guide cheaper.

    `latent` is the embedding dimension, and `like` has the dtype and device to use.
    """
    structure = program.structure
    if not structure.autoguide_sites or not is_product_sufficient(
        task := ExampleTask(program, latent, like, shots=2)
    ):
        return
    names = structure.location_sites
    if program.automatic.family != "conditional":
        names -= structure.autoguide_sites
    conjugate_site = next((name for name in sorted(names) if is_conjugate_site(task, name)), None)
    program.structure = replace(structure, has_sufficient_product=True, conjugate_site=conjugate_site)


def _is_closed_form_valid(
    task: ExampleTask, likelihood: Likelihood, strategy: PredictiveStrategy | None
) -> bool:
    if likelihood.integrates_latents and not likelihood.is_verified:
        return matches_evidence_ratio(task, likelihood)
    if strategy is not None:
        return matches_model_scores(task, likelihood)
    # With no scores to compare, the closed form defines the prediction, unless it is another model's.
    return not (isinstance(task.program, PrototypeProgram) and likelihood.has_stale_logits)


@torch.enable_grad()
def select_predictive_strategy(program: Program, latent: int, like: Tensor) -> None:
    """Complete `program.structure`. A likelihood's closed form is used only if it agrees with the model.

    `latent` is the embedding dimension, and `like` has the dtype and device to use.
    """
    likelihood, initial_structure = program.likelihood, program.structure
    closed_form = likelihood if likelihood is not None and likelihood.has_logits else None
    analytic_structure = replace(
        initial_structure, models_images=bool(likelihood is not None and likelihood.models_images)
    )
    if closed_form is not None and isinstance(program, PrototypeProgram):
        is_explained = program.is_explained_by_likelihood()
        # Over draws of an automatic prior's latents, the model's own scores average far better.
        has_automatic_prior = is_explained and initial_structure.autoguide_sites - {"prototypes"}
        if closed_form.models_images and (
            has_automatic_prior or not _is_guide_prior_exact(program, latent, like)
        ):
            closed_form = None
        elif closed_form.is_verified and (
            is_explained or (closed_form.integrates_latents and not initial_structure.autoguide_sites)
        ):
            program.structure = analytic_structure
            return

    task = ExampleTask(program, latent, like, shots=2)
    strategy = _select_model_strategy(task)
    if closed_form is not None and _is_closed_form_valid(task, closed_form, strategy):
        program.structure = analytic_structure
        return
    if strategy is None and closed_form is not None:
        message = (
            f"The closed form of {type(closed_form).__name__} does not follow from its observe method, and "
            "the model gives no way to score a query. Observe each image in a plate over the images, or "
            "override logits, log_density and the guide to match observe."
        )
        if not _is_loading.get():
            raise IncompatibleError(message)
        log.warning(
            "%s The stored learner still predicts by that closed form, which ignores observe.", message
        )
        program.structure = analytic_structure
        return
    if strategy is None:
        raise IncompatibleError(
            "The model gives no way to score a query. Observe each image, or its label, in a plate over the "
            "images, and compute any statistic of the support set with support.mask. Or give a likelihood, "
            "which then classifies queries from the site 'prototypes'."
        )
    if closed_form is not None:
        log.info(
            "%s differs from the model, so the model itself predicts",
            type(closed_form).__name__,
        )
    params = [site for site in task.model_trace.nodes.values() if site["type"] == "param"]
    program.structure = replace(
        program.structure,
        has_local_params=any(site["kwargs"].get("event_dim") is not None for site in params),
        models_images=_has_image_density(task),
    )
    program.structure = select_estimator(task)
