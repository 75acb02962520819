"""Marginalise a model's discrete latents, one plate at a time (Obermeyer et al. 2019)."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple, Self

import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from ppl_meta.errors import IncompatibleError
from ppl_meta.models.sites import Site, get_task_dim, is_likelihood_site, unwrap_masked
from ppl_meta.models.structure import AxisKind


class LogFactor(NamedTuple):
    """A term of the log joint, with the plates inside the task plate that enclose it."""

    name: str
    log_prob: Tensor
    plates: frozenset[tuple[str, int]]
    is_likelihood: bool
    preserved_axes: tuple[AxisKind, ...] = ()
    """For a query's score, the site's axes. Class and image axes are never summed."""

    @classmethod
    def from_site(cls, site: Site, log_prob: Tensor, preserved_axes: tuple[AxisKind, ...] = ()) -> Self:
        return cls(site["name"], log_prob, _get_inner_plates(site), is_likelihood_site(site), preserved_axes)

    def depends_on_dim(self, dim: int) -> bool:
        return self.log_prob.dim() >= -dim and self.log_prob.shape[dim] > 1

    def sum_to_site_plates(self, site: Site) -> Tensor:
        """Sum `log_prob` over the dimensions that are not plates of the discrete latent `site`."""
        if not _get_inner_plates(site) <= self.plates:
            raise IncompatibleError(
                f"The site {self.name!r} reads the discrete latent {site['name']!r} outside that latent's "
                "plates, so it cannot be summed out. Nest the plates: tasks at dim=-3, classes at dim=-2 and "
                "shots at dim=-1."
            )
        kept_dims = {dim for _, dim in _get_inner_plates(site)}
        kept_dims |= {
            dim for dim, axis in enumerate(self.preserved_axes, get_task_dim(site) + 1) if axis != "fixed"
        }
        dims = [dim for dim in range(get_task_dim(site) + 1, 0) if dim not in kept_dims]
        return self.log_prob.sum(dims, keepdim=True) if dims else self.log_prob


def _get_inner_plates(site: Site) -> frozenset[tuple[str, int]]:
    return frozenset(
        (frame.name, frame.dim) for frame in site["cond_indep_stack"] if frame.dim > get_task_dim(site)
    )


def is_enumerated(site: Site) -> bool:
    """Return whether `site` is a discrete latent whose values are enumerated."""
    return "enumerated_dim" in site["infer"]


def depends_on_enumerated(site: Site) -> bool:
    """Return whether `site` has an enumeration dimension, left of the draw dimension."""
    batch_dims = max(len(site["fn"].batch_shape), site["value"].dim() - len(site["fn"].event_shape))
    return batch_dims > 1 - get_task_dim(site)


def marginalize_discrete_latents(
    sites: Mapping[str, Site], factors: Sequence[LogFactor], queries: Sequence[LogFactor] = ()
) -> tuple[list[LogFactor], list[LogFactor]]:
    """Marginalise every enumerated latent in `sites`.

    Args:
        sites: The model's sample sites.
        factors: The terms of the other sites that depend on a discrete latent.
        queries: Query scores, which are averaged over the latents' posterior given `factors`.

    Returns:
        The resulting `factors` and `queries`.
    """
    discrete_sites = [site for site in [*sites.values()][::-1] if is_enumerated(site)]
    # The priors are unmasked, so that a padded image's latent still sums to one.
    priors = [
        LogFactor.from_site(site, site["scale"] * unwrap_masked(site["fn"]).log_prob(site["value"]))
        for site in discrete_sites
    ]
    factors, queries = [*factors, *priors], list(queries)
    for site in sorted(discrete_sites, key=lambda site: -len(_get_inner_plates(site))):
        dim, scale = site["infer"]["enumerated_dim"], site["scale"]
        (involved, factors), (involved_queries, queries) = (
            _partition_factors(group, site["name"], dim) for group in (factors, queries)
        )
        joint = scale_and_mask(
            reduce(torch.add, [factor.sum_to_site_plates(site) for factor in involved]), 1 / scale
        )
        marginal = joint.logsumexp(dim, keepdim=True)
        is_likelihood = any(factor.is_likelihood for factor in involved)
        factors.append(
            LogFactor(site["name"], scale_and_mask(marginal, scale), _get_inner_plates(site), is_likelihood)
        )
        if involved_queries:
            scores = reduce(
                torch.add, [factor.sum_to_site_plates(site) for factor in involved_queries], joint - marginal
            )
            queries.append(involved_queries[0]._replace(log_prob=scores.logsumexp(dim, keepdim=True)))
    return factors, queries


def _partition_factors(
    factors: Sequence[LogFactor], name: str, dim: int
) -> tuple[list[LogFactor], list[LogFactor]]:
    """Split `factors` into those that involve the latent `name`, enumerated at `dim`, and the others."""
    parts: tuple[list[LogFactor], list[LogFactor]] = [], []
    for factor in factors:
        parts[0 if factor.depends_on_dim(dim) or factor.name == name else 1].append(factor)
    return parts
