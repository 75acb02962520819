"""Numerical checks that a closed form equals what the model itself gives, on an example task."""

import torch
from pyro.distributions import MaskedDistribution, Normal
from torch import Tensor

from ppl_meta.inference.autoguide import bind_initial_autoguide, reduce_to_product
from ppl_meta.inference.enumeration import depends_on_enumerated
from ppl_meta.inference.example_task import EXAMPLE_DRAW_COUNT, ExampleTask, are_close, center_scores
from ppl_meta.inference.queries import compute_query_scores
from ppl_meta.inference.traces import estimate_elbo_terms
from ppl_meta.models.likelihoods.base import Likelihood, logmeanexp_over_draws
from ppl_meta.models.sites import (
    compute_site_log_prob,
    get_sample_sites,
    is_likelihood_site,
    unwrap_distribution,
)
from ppl_meta.structures.gaussians import Gaussians, Prototypes, Support
from ppl_meta.utils.random import derive_keys, sample_normal

_QUADRATURE_NODE_COUNT, _SUFFICIENCY_DRAW_COUNT = 128, 4
_QUADRATURE_TOLERANCE = 5e-3  # nats


def matches_model_scores(task: ExampleTask, likelihood: Likelihood) -> bool:
    """Return whether `logits`, `predictive` and `log_density` of `likelihood` match the model on `task`."""
    prototypes = task.guide_trace.nodes["_RETURN"]["value"]
    if prototypes is None or task.program.structure.task_dim != -2:
        return False
    scores = task.compute_scores()
    expected = center_scores(scores)
    if not are_close(
        center_scores(likelihood.logits(task.queries, prototypes)).expand_as(expected), expected
    ):
        return False
    predictive = likelihood.predictive(task.queries, likelihood.prepare(prototypes, task.queries))
    averages_draws = are_close(predictive, logmeanexp_over_draws(scores).log_softmax(-1))
    if likelihood.reads_guide:  # the model reads no draw, so there is nothing to integrate
        return averages_draws

    queries, gaussian, expected = _integrate_by_quadrature(task)
    results = [likelihood.log_density(queries, gaussian.distribution)]
    if not averages_draws:
        results.append(likelihood.predictive(queries, likelihood.prepare(gaussian, queries)))
    return all(
        result is None or center_scores(result - expected).abs().max() < _QUADRATURE_TOLERANCE
        for result in results
    )


@torch.no_grad()
def _integrate_by_quadrature(task: ExampleTask) -> tuple[Gaussians, Prototypes, Tensor]:
    """Return queries, Gaussian prototypes, and the model's log predictive density [task, query, class].

    Only the first coordinate of the first prototype has variance, so the integral is one-dimensional.
    """
    latents, variance = task.latents, task.queries.var
    origin = torch.zeros_like(latents.values["prototypes"][0])
    direction = torch.zeros_like(origin)
    direction[:, 0, 0] = 1

    def compute_scores(draws: Tensor, queries: Gaussians) -> Tensor:
        values = {
            name: value[:1].expand(len(draws), *value.shape[1:]) for name, value in latents.values.items()
        }
        replaced = latents._replace(values=values | {"prototypes": draws}, draw_count=len(draws))
        return compute_query_scores(task.program, replaced, queries)

    # The nodes must resolve the likelihood, so the task is scaled to its curvature.
    steps = torch.stack([-direction, origin, direction])
    below, center, above = compute_scores(steps, Gaussians(torch.zeros_like(variance), variance))[..., 0]
    scale = (below + above - 2 * center).abs().max().nan_to_num(1).clamp(1e-4, 1e6).rsqrt()

    def sample_points(name: str, like: Tensor) -> Tensor:
        noise = sample_normal(derive_keys(task.keys[0], name), like.shape).to(like)
        return scale * noise / like.shape[-1] ** 0.5

    queries = Gaussians(sample_points("queries", variance), variance)
    loc = sample_points("prototypes", origin)
    nodes = torch.special.ndtri(
        (torch.arange(_QUADRATURE_NODE_COUNT).to(origin) + 0.5) / _QUADRATURE_NODE_COUNT
    )
    std = scale * direction / 2
    draws = loc + std * (nodes / nodes.std(correction=0)).view(-1, 1, 1, 1)
    distribution = Gaussians(loc, std.square() + 1e-12 * scale.square()).distribution()
    return queries, Prototypes(draws, distribution), logmeanexp_over_draws(compute_scores(draws, queries))


@torch.no_grad()
def matches_evidence_ratio(task: ExampleTask, likelihood: Likelihood) -> bool:
    """Return whether the closed form of `likelihood` equals p(support, query) / p(support) on `task`.

    Both evidences are log p(latents, data) - log q(latents), which holds only for an exact guide.
    """
    support, prototypes = task.support, task.guide_trace.nodes["_RETURN"]["value"]
    if prototypes is None or task.program.structure.autoguide_sites:
        return False
    query = Gaussians(*(values[:, :1] for values in task.queries))
    log_evidences = []
    for label in range(support.ways):
        terms = estimate_elbo_terms(
            task.program, _append_image(support, query, label), task.keys, EXAMPLE_DRAW_COUNT, False
        )
        log_evidences.append(terms.log_likelihood - terms.divergence)
    expected = center_scores(torch.stack(log_evidences, -1)[:, :, None])
    results = (
        likelihood.logits(query, prototypes),
        likelihood.predictive(query, likelihood.prepare(prototypes, query)),
        likelihood.log_density(query, prototypes.distribution),
    )
    return all(
        result is None or are_close(center_scores(result).to(expected).expand_as(expected), expected)
        for result in results
    )


def _append_image(support: Support, image: Gaussians, label: int) -> Support:
    """Return `support` with one more shot, which is padding in every class but `label`."""
    loc, var = (
        torch.cat([values, extra[:, None].expand(-1, support.ways, -1, -1)], 2)
        for values, extra in zip(support[:2], image, strict=True)
    )
    new_mask = torch.zeros_like(support.mask[..., :1])
    new_mask[:, label] = True
    return support._replace(loc=loc, var=var, mask=torch.cat([support.mask, new_mask], 2))


def is_unseen_prior_exact(task: ExampleTask) -> bool:
    """Return whether the prior that the closed-form novelty uses is the model's p(prototypes) on `task`."""
    prototypes, site = task.guide_trace.nodes["_RETURN"]["value"], task.model_trace.nodes["prototypes"]
    return prototypes.unseen is None or are_close(
        prototypes.unseen.log_prob(site["value"]), compute_site_log_prob(site)
    )


def is_guide_exact(task: ExampleTask, name: str = "prototypes") -> bool:
    """Return whether the guide of `task` is the posterior of the latent `name`, given the other latents."""
    if name not in task.gradient_probe.zero_perturbations:
        return False
    proposal, site = task.guide_sites[name], task.model_trace.nodes[name]
    log_joint = task.compute_log_likelihood().sum() + compute_site_log_prob(site).sum()
    actual, expected = (
        torch.autograd.grad(log_density, task.gradient_probe.zero_perturbations[name], retain_graph=True)[0]
        for log_density in (compute_site_log_prob(proposal).sum(), log_joint)
    )
    return are_close(actual, expected)


def is_conjugate_site(task: ExampleTask, name: str) -> bool:
    """Return whether the latent `name` of `task` has a Gaussian prior, an exact guide and no descendant.

    Its likelihood must be proportional to `Support.product`.
    """
    sites, evidence = get_sample_sites(task.model_trace), task.support.product()
    perturbation, prior = task.gradient_probe.zero_perturbations.get(name), sites[name]["fn"]
    if perturbation is None or perturbation[0].numel() != evidence.loc.numel():
        return False
    if type(unwrap_distribution(prior)) is not Normal or isinstance(prior, MaskedDistribution):
        return False
    log_likelihood = task.compute_log_likelihood().sum()
    if depends_on_enumerated(sites[name]) or not task.compute_dependency_mask(log_likelihood, name).any():
        return False
    (gradient,) = torch.autograd.grad(log_likelihood, perturbation, retain_graph=True)
    expected = (evidence.loc - sites[name]["value"].reshape(-1, *evidence.loc.shape)) / evidence.var
    if not are_close(gradient.reshape(expected.shape), expected):
        return False
    other_sites = [site for site in sites.values() if not is_likelihood_site(site)]
    other_sites = [site for site in [*other_sites, *task.guide_sites.values()] if site["name"] != name]
    return is_guide_exact(task, name) and not any(
        task.compute_dependency_mask(compute_site_log_prob(site), name).any() for site in other_sites
    )


@torch.no_grad()
def is_product_sufficient(task: ExampleTask) -> bool:
    """Return whether `reduce_to_product` changes the log-ratios of the draws of `task` by only a constant."""
    program, structure = task.program, task.program.structure
    nodes = [*task.model_trace.nodes.values(), *task.guide_trace.nodes.values()]
    if any(node["type"] == "param" and node["kwargs"].get("event_dim") is not None for node in nodes):
        return False  # a local parameter may have a shot dimension
    if any(structure.has_any_axis(name, "shot", "image") for name in structure.latent_sites):
        return False

    def compute_variation(support: Support) -> Tensor:
        bound_program = bind_initial_autoguide(program, support, task.keys)
        terms = estimate_elbo_terms(bound_program, support, task.keys, _SUFFICIENCY_DRAW_COUNT, False)
        return torch.stack(terms[:2]).diff(dim=1)

    return are_close(compute_variation(reduce_to_product(task.support)), compute_variation(task.support))
