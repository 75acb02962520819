"""Predicates, accessors and effect handlers for Pyro's sample sites."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.distributions.util import scale_and_mask, sum_rightmost
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution

from ppl_meta.errors import IncompatibleError

Site = dict[str, Any]


def as_prior() -> Messenger:
    """Return a context in which each `pyro.factor` is a term of the prior, so that the KL weight scales it.

    Outside this context a factor is a term of the likelihood. `Prior.forward` already runs inside it.
    """
    return poutine.infer_config(config_fn=lambda site: {"is_prior": True})


def require_full_plate(site: Site) -> None:
    """Raise `IncompatibleError` if `site` belongs to a subsampled plate. Call it before hiding a plate."""
    if not site_is_subsample(site):
        return
    plate = site["fn"]
    has_indices = site["value"] is not None and not site["done"]  # a replayed site is done
    if has_indices or plate.subsample_size not in (None, plate.size):
        argument = "subsample indices" if has_indices else f"subsample_size={plate.subsample_size}"
        raise IncompatibleError(
            f"pyro.plate({site['name']!r}) has {argument}, but inference and prediction need every element "
            "of a plate. Remove subsample_size and subsample; to use less memory, lower tasks or shots."
        )


class FullPlateMessenger(Messenger):
    """Rejects subsampling, which would rescale a query's score and misalign the padding mask."""

    def _pyro_sample(self, msg: Site) -> None:
        require_full_plate(msg)


def hide_plates() -> Messenger:
    """Return a context that hides plates from the trace, so that they can reuse the caller's plate names."""

    def is_hidden(site: Site) -> bool:
        require_full_plate(site)
        return site_is_subsample(site)

    return poutine.block(hide_fn=is_hidden)


def is_likelihood_site(site: Site) -> bool:
    """Return whether `site` is observed and is not marked by `as_prior`."""
    return site["is_observed"] and not site["infer"].get("is_prior")


def has_density(site: Site) -> bool:
    """Return whether `site` contributes to the log joint.

    The sites of plates, of `pyro.deterministic` and of reparameterized values do not.
    """
    is_masked_out = isinstance(site["fn"], dist.MaskedDistribution) and site["fn"]._mask is False
    return not (site_is_subsample(site) or is_masked_out)


def get_sample_sites(trace: poutine.Trace) -> dict[str, Site]:
    """Return the sample sites of `trace` that have a density, by name."""
    nodes = trace.nodes.items()
    return {name: site for name, site in nodes if site["type"] == "sample" and has_density(site)}


def undo_broadcast(values: Tensor) -> Tensor:
    """Return a view of `values` in which each dimension of stride 0 has size 1."""
    return values[tuple(slice(None if stride else 1) for stride in values.stride())]


def compute_log_prob(distribution: Any, value: Tensor) -> Tensor:
    """Return `distribution.log_prob(value)`, in fewer operations for a Normal."""
    if type(distribution) is dist.Independent:
        elementwise = compute_log_prob(distribution.base_dist, value)
        return sum_rightmost(elementwise, distribution.reinterpreted_batch_ndims)
    if type(distribution) is not dist.Normal:
        return distribution.log_prob(value)
    # The gradient of a slice would have the broadcast size again.
    scale = distribution.scale if distribution.scale.requires_grad else undo_broadcast(distribution.scale)
    residual = (value - distribution.loc) / scale
    return torch.addcmul(-math.log(2 * math.pi) / 2 - scale.log(), residual, residual, value=-0.5)


def compute_site_log_prob(site: Site) -> Tensor:
    """Return the scaled and masked log-probability of the value of `site`, with the site's batch shape."""
    return scale_and_mask(compute_log_prob(site["fn"], site["value"]), site["scale"], site["mask"])


def get_task_dim(site: Site) -> int:
    """Return the negative batch dimension of the task plate at `site`."""
    return site["infer"].get("task_dim", -2)


def unwrap_masked(distribution: Distribution) -> Distribution:
    """Return `distribution` without its `MaskedDistribution` wrappers."""
    while isinstance(distribution, dist.MaskedDistribution):
        distribution = distribution.base_dist
    return distribution


def unwrap_distribution(distribution: Distribution) -> Any:
    """Return `distribution` without the wrappers that only mask or reshape it."""
    wrappers = torch.distributions.Independent, dist.MaskedDistribution, ExpandedDistribution
    while isinstance(distribution, wrappers):
        distribution = distribution.base_dist
    return distribution


def is_discrete_latent(site: Site) -> bool:
    """Return whether `site` is unobserved and has an enumerable support."""
    return not site["is_observed"] and getattr(site["fn"], "has_enumerate_support", False)


class EnumerationMessenger(Messenger):
    """Enumerates each discrete latent in parallel, along a new batch dimension.

    Args:
        dim: The negative dimension of the first enumerated latent. Later latents are placed to its left.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def _pyro_sample(self, msg: Site) -> None:
        if msg["value"] is None and is_discrete_latent(msg) and not msg["infer"].get("drawn"):
            values = msg["fn"].enumerate_support(expand=False)
            msg["value"] = values.reshape(len(values), *[1] * (-self.dim - 1), *msg["fn"].event_shape)
            msg["infer"]["enumerated_dim"], msg["done"] = self.dim, True
            self.dim -= 1
