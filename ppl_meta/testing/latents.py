"""Detect latent variables that no observation depends on, or that the guide does not infer."""

from collections.abc import Sequence

import torch
from pyro import poutine
from torch import Tensor

from ppl_meta.acceleration.execution import Execution
from ppl_meta.inference.enumeration import is_enumerated
from ppl_meta.inference.traces import run_guide, run_model
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.models.sites import Site, compute_site_log_prob, get_sample_sites, is_likelihood_site
from ppl_meta.structures.episode import SupportImages
from ppl_meta.utils.parameters import get_weights
from ppl_meta.utils.random import fork_seeded_rng

_DRAW_COUNT = 3


class _AdaptedTraces:
    """The traces of a batch of tasks after adaptation, with each site's log-probability."""

    def __init__(self, learner: PrototypeLearner, images: SupportImages, keys: Tensor) -> None:
        self.head, self.keys = learner.head, keys
        state = learner.fit(get_weights(learner), images, keys, Execution())
        self.weights = learner.get_head_weights(state.weights, state.final_task_state)
        self.support = learner.embed_support(state)
        with self.head.enter_program_context(self.weights, training=False):
            self.guide_trace = run_guide(self.head.program, self.support, keys, _DRAW_COUNT)
            self.guide_sites = _compute_site_log_probs(self.guide_trace)
        self.model_sites = self.replay_model(self.guide_trace)

    def replay_model(self, guide_trace: poutine.Trace) -> dict[str, Site]:
        """Run the model with the latents of `guide_trace`, and return its sites with log-probabilities."""
        with self.head.enter_program_context(self.weights, training=False):
            return _compute_site_log_probs(
                run_model(self.head.program, self.support, self.keys, _DRAW_COUNT, guide_trace)
            )

    def find_dependent_sites(self, name: str) -> list[str]:
        """Return the other sites whose log-probability depends on the latent `name`."""
        if is_enumerated(site := self.model_sites[name]):
            dim, sites = site["infer"]["enumerated_dim"], self.model_sites.items()
            log_probs = {other: node["log_prob"] for other, node in sites if node["log_prob"].dim() >= -dim}
            return [
                other for other, value in log_probs.items() if other != name and value.diff(dim=dim).any()
            ]
        permuted_trace = self.guide_trace.copy()
        permuted_trace.nodes[name] = permuted_trace.nodes[name] | {
            "value": self.guide_sites[name]["value"].roll(1, 0).roll(1, 1)
        }
        permuted_sites = self.replay_model(permuted_trace)
        return [
            other
            for other, site in self.model_sites.items()
            if other != name and not torch.equal(site["log_prob"], permuted_sites[other]["log_prob"])
        ]


def _compute_site_log_probs(trace: poutine.Trace) -> dict[str, Site]:
    return {
        name: site | {"log_prob": compute_site_log_prob(site)}
        for name, site in get_sample_sites(trace).items()
    }


@torch.no_grad()
def check_latents(learner: PrototypeLearner, supports: Sequence[SupportImages], keys: Tensor) -> None:
    """Assert that each latent of `learner` is used and inferred, on two different batches `supports`."""
    program = learner.head.program
    with fork_seeded_rng(0, keys.device):
        first, second = (_AdaptedTraces(learner, images, keys) for images in supports)
        used_sites = {name for name, site in first.model_sites.items() if is_likelihood_site(site)}
        if program.likelihood is not None and program.likelihood.reads_guide:
            used_sites.add("prototypes")  # through its guide's moments, as in the paper
        for name in reversed(program.structure.latent_sites):
            assert name in used_sites or used_sites.intersection(first.find_dependent_sites(name)), (
                f"the latent {name!r} is unused: no observation depends on it"
            )
            used_sites.add(name)
    for name in (
        set(program.structure.latent_sites)
        - program.structure.discrete_sites
        - program.structure.shared_sites
    ):
        first_site, second_site = first.guide_sites[name], second.guide_sites[name]
        # A prior that is built from the support set can be its own posterior.
        equals_prior = getattr(getattr(program, "prior", None), "covers_unseen_classes", True) and all(
            torch.allclose(
                traces.guide_sites[name]["log_prob"],
                traces.model_sites[name]["log_prob"].to(first_site["log_prob"]),
            )
            for traces in (first, second)
        )
        assert not (equals_prior or torch.equal(first_site["value"], second_site["value"])), (
            f"the latent {name!r} is not inferred: its guide does not read the images. Leave it out of the "
            "guide, and the automatic guide infers it"
        )
