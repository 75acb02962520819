"""The methods of `FrozenTasks` that trace the model and the guide, and sample their latents."""

from functools import cached_property
from typing import Any

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Transform, biject_to

from ppl_meta.diagnostics.flat_sites import ConditionMessenger, flatten_site
from ppl_meta.diagnostics.frozen_tasks.core import FrozenTasksBase, RngStreamId
from ppl_meta.inference.messengers import get_model_trace
from ppl_meta.inference.sampling import CounterRngMessenger
from ppl_meta.inference.traces import run_guide
from ppl_meta.models.sites import Site, get_sample_sites, is_likelihood_site
from ppl_meta.utils.random import derive_keys

PROTOTYPES_SITE = "prototypes"
_SHARED_LATENT_DRAW_COUNT = 32

Latents = dict[str, Tensor]
"""The values of each latent site, [draw, task, n, *event]. n is 1, or the size of the site's plate."""


class SitesMixin(FrozenTasksBase):
    """Access to sample sites by name, in one layout."""

    def guide_trace(
        self, draws: int, purpose: RngStreamId = "guide", given: Latents | None = None
    ) -> poutine.Trace:
        """Trace the guide with `draws` particles from the stream `purpose`, or with the `given` latents."""
        keys = derive_keys(self.keys, purpose)
        run = ConditionMessenger(given, self.structure, False)(run_guide) if given else run_guide
        return self.guided(lambda: run(self.program, self.support, keys, draws), purpose)

    def model_sites(
        self, draws: int, given: Latents | None = None, purpose: RngStreamId = "prior", scored: bool = False
    ) -> dict[str, Site]:
        """Trace the model, and return its sample sites by name.

        Args:
            draws: The number of particles.
            given: Latents to condition on. All others, enumerated ones too, are drawn from the prior.
            purpose: The random stream.
            scored: Whether each site gets a "log_prob" of shape [draw, task, n].
        """
        rng = CounterRngMessenger(derive_keys(derive_keys(self.keys, purpose), "model"))
        condition = ConditionMessenger((given or {}) | self._fixed_shared_latents, self.structure, False)
        return self.running(
            lambda: self._flatten_trace(
                get_model_trace(self._unbound_program, self.support, rng, draws, condition), scored
            ),
            f"model {purpose}",
        )

    def _flatten_trace(self, trace: poutine.Trace, scored: bool = False) -> dict[str, Site]:
        return {
            name: flatten_site(site, self.structure, self.support, scored) | {"raw": site}
            for name, site in get_sample_sites(trace).items()
            if name in self.structure.site_axes or not site["is_observed"]
        }

    def shared_latents(self, draws: int) -> Latents:
        """Return `draws` samples from the guide of the latents that all tasks share."""
        sites = self._flatten_trace(self.guide_trace(draws)) if self.structure.shared_sites else {}
        return {name: site["value"] for name, site in sites.items() if name in self.structure.shared_sites}

    @cached_property
    def _fixed_shared_latents(self) -> Latents:
        """The draw nearest the mean of each shared latent. Meta-training infers these, so they are fixed."""
        return {
            name: draws[(draws - draws.mean(0)).flatten(2).norm(dim=-1)[:, 0].argmin(), 0].expand_as(
                draws[:1]
            )
            for name, draws in self.shared_latents(_SHARED_LATENT_DRAW_COUNT).items()
        }

    def _score_guide_sites(self, draws: int, purpose: RngStreamId = "guide") -> dict[str, Site]:
        trace = self.guide_trace(draws, purpose)
        return self.running(lambda: self._flatten_trace(trace, scored=True))

    @cached_property
    def _guide_sites(self) -> dict[str, Site]:
        return self._score_guide_sites(2)

    @cached_property
    def _scored_model_sites(self) -> dict[str, Site]:
        """The model's sites, conditioned on the two draws in `_guide_sites`."""
        return self.model_sites(
            2, {name: site["value"] for name, site in self._guide_sites.items()}, scored=True
        )

    @property
    def summed_out(self) -> list[str]:
        """The names of the discrete sites that the model enumerates. They have no guide to check."""
        return sorted(self.structure.discrete_sites)

    @cached_property
    def latent_sites(self) -> dict[str, Site]:
        """The model's latent sites, except enumerated and shared ones."""
        excluded = self.structure.discrete_sites | self.structure.shared_sites
        return {
            name: self._scored_model_sites[name]
            for name in self.structure.latent_sites
            if name not in excluded
        }

    @cached_property
    def observed_site(self) -> Site:
        """The support set's likelihood site: the one with the most values, or else the largest factor."""
        sites = [
            site
            for name, site in self._scored_model_sites.items()
            if is_likelihood_site(site) and not self.structure.has_any_axis(name, "unlabelled")
        ]
        return max(reversed(sites), key=lambda site: (site["value"].numel(), site["log_prob"].shape[-1]))

    @property
    def main_latent(self) -> str:
        """The name "prototypes" if there is such a site, or else that of the latent with the most values."""
        sites = self.latent_sites
        return max(sites, key=lambda name: (name == PROTOTYPES_SITE, sites[name]["value"].numel()))

    def _select_latents(self, sites: dict[str, Site]) -> Latents:
        return {name: sites[name]["value"] for name in self.latent_sites}

    def latents(self, draws: int, purpose: RngStreamId = "guide") -> Latents:
        """Return `draws` samples of each latent from the guide, using the random stream `purpose`."""
        return self._select_latents(self._flatten_trace(self.guide_trace(draws, purpose)))

    def prior_latents(
        self, draws: int, purpose: RngStreamId = "prior", given: Latents | None = None
    ) -> Latents:
        """Return `draws` samples of each latent from the prior, conditioned on any `given` latents."""
        return self._select_latents(self.model_sites(draws, given, purpose))

    def prototypes(self, draws: int) -> Tensor | None:
        """Return guide samples [draw, task, class, latent], or None if no site has one vector per class."""
        names = {PROTOTYPES_SITE} & self.latent_sites.keys() or self.structure.location_sites
        if not names:
            return None
        values = self.latents(draws)[min(names)]
        return values if values.shape[1:] == self.support.loc[:, :, 0].shape else None

    def present(self, name: str) -> Tensor:
        """Return the mask [task, n] of the latent `name`, which is False for padding."""
        site = self.latent_sites[name]
        mask = torch.as_tensor(True if site["mask"] is None else site["mask"])
        return mask.expand(2, self.support.tasks, site["value"].shape[2])[0]

    def columns(self, name: str, values: Tensor) -> Tensor:
        """Flatten `values` [draw, task, n, *event] of `name` to [draw, task, value], dropping padding."""
        values = values.expand(-1, self.support.tasks, *values.shape[2:])
        return values[:, :, self.present(name).all(0)].flatten(2).double()

    def bijection(self, name: str) -> Transform | None:
        """Return the transform from unconstrained space to the support of `name`, or None if none exists."""
        distribution: Any = self.latent_sites[name]["fn"]
        try:  # torch registers no bijection for a mixture's own constraint
            return biject_to(getattr(distribution, "component_distribution", distribution).support)
        except NotImplementedError:
            return None
