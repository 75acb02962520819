"""The terms of the ELBO, computed from a guide trace and a model trace without host synchronisation."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions import kl_divergence

from ppl_meta.inference.enumeration import (
    LogFactor,
    depends_on_enumerated,
    is_enumerated,
    marginalize_discrete_latents,
)
from ppl_meta.models.sites import (
    Site,
    compute_site_log_prob,
    get_sample_sites,
    get_task_dim,
    is_likelihood_site,
)


class ElboTerms(NamedTuple):
    """A task's ELBO is the mean over draws of `log_likelihood - divergence`. Each is [draw, task]."""

    log_likelihood: Tensor
    divergence: Tensor
    shared_divergence: Tensor | float = 0.0
    """The divergence of any latents that all tasks share. It is counted once, not once per task."""


def flatten_per_task(values: Tensor, site: Site) -> Tensor:
    """Reshape `values`, with the batch shape of `site`, to [draw, task, n], or [task, n] if no draws."""
    dim = get_task_dim(site)
    values = values.reshape(values.shape[dim - 1 :])
    return values.flatten(dim + 1) if dim < -1 else values[..., None]


def _is_shared(site: Site) -> bool:
    return site["infer"].get("shared", False)


def iter_site_terms(
    guide: poutine.Trace, model: poutine.Trace, analytic: bool, shared: bool = False
) -> Iterator[tuple[bool, Tensor]]:
    """Yield whether each site belongs to the likelihood, and its term of the ELBO, [draw, task, n].

    Sites that depend on a discrete latent come last, with that latent marginalised.

    Args:
        guide: The guide's trace.
        model: The model's trace, replayed against `guide`.
        analytic: Whether to use closed-form KL divergences where they exist.
        shared: Whether to yield the sites outside the task plate, instead of those inside it.
    """
    guide_sites, model_sites = get_sample_sites(guide), get_sample_sites(model)
    # A site's KL is only its expected log-ratio if no parent in the model is a descendant in the guide.
    analytic &= [name for name in model_sites if name in guide_sites] == [
        name for name in guide_sites if name in model_sites
    ]
    guide_sites, model_sites = (
        {name: site for name, site in sites.items() if _is_shared(site) == shared}
        for sites in (guide_sites, model_sites)
    )
    discrete_factors = []
    for name, site in model_sites.items():
        if is_enumerated(site):
            continue
        if depends_on_enumerated(site):
            discrete_factors.append(LogFactor.from_site(site, compute_site_log_prob(site)))
        elif site["is_observed"]:
            yield is_likelihood_site(site), flatten_per_task(compute_site_log_prob(site), site)
        elif name in guide_sites:  # otherwise it was sampled from its prior, so its log-ratio is 0
            yield False, -flatten_per_task(_compute_site_divergence(guide_sites[name], site, analytic), site)
    for name, site in guide_sites.items():
        if (
            name not in model_sites
            or model_sites[name]["is_observed"]
            or depends_on_enumerated(model_sites[name])
        ):
            yield False, -flatten_per_task(compute_site_log_prob(site), site)
    for factor in marginalize_discrete_latents(model_sites, discrete_factors)[0]:
        yield factor.is_likelihood, flatten_per_task(factor.log_prob, model_sites[factor.name])


def _compute_site_divergence(guide_site: Site, model_site: Site, analytic: bool) -> Tensor:
    """Return the KL divergence of `guide_site` from `model_site` if `analytic`, or else their log-ratio."""
    if analytic and not isinstance(guide_site["fn"], Delta):  # Pyro's KL from a Delta omits its log_density
        try:
            return scale_and_mask(
                kl_divergence(guide_site["fn"], model_site["fn"]), model_site["scale"], model_site["mask"]
            )
        except NotImplementedError:
            pass
    return compute_site_log_prob(guide_site) - compute_site_log_prob(model_site)


def compute_elbo_terms(
    guide: poutine.Trace, model: poutine.Trace, keys: Tensor, draws: int, analytic: bool
) -> ElboTerms:
    """Return the log-likelihood and divergence [draw, task] of the traces `guide` and `model`.

    `keys` [task] and `draws` give the shape. With `analytic`, closed-form KL divergences are used where they
    exist; the other divergences are log-ratios of the samples.
    """
    log_likelihood = divergence = torch.zeros_like(keys, dtype=torch.float32).expand(draws, -1)
    for is_likelihood, term in iter_site_terms(guide, model, analytic):
        if is_likelihood:
            log_likelihood = log_likelihood + term.sum(-1)
        else:
            divergence = divergence - term.sum(-1)
    shared_divergence = -sum(
        (term.sum(-1) for _, term in iter_site_terms(guide, model, analytic, shared=True)), 0.0
    )
    return ElboTerms(log_likelihood, divergence, shared_divergence)
