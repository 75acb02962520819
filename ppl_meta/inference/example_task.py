"""A program run on random example data, to test numerically what depends on each latent."""

import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from ppl_meta.inference.autoguide import bind_initial_autoguide
from ppl_meta.inference.elbo import compute_elbo_terms
from ppl_meta.inference.inspection import ExampleSizes, create_example_inputs, create_example_support
from ppl_meta.inference.queries import (
    LatentSamples,
    LogDensityReduction,
    compute_query_scores,
    sum_log_densities,
)
from ppl_meta.inference.sampling import CounterRngMessenger
from ppl_meta.inference.traces import run_guide, run_model
from ppl_meta.models.program import Program
from ppl_meta.models.sites import Site, get_sample_sites
from ppl_meta.structures.gaussians import Gaussians
from ppl_meta.utils.random import derive_keys, sample_normal

EXAMPLE_DRAW_COUNT = 2


class _GradientProbeMessenger(CounterRngMessenger):
    """Adds a zero perturbation to each sample. Its gradient shows what depends on that sample."""

    def __init__(self, keys: Tensor) -> None:
        super().__init__(keys)
        self.zero_perturbations: dict[str, Tensor] = {}

    def sample_site(self, site: Site) -> Tensor:
        value = super().sample_site(site)
        if isinstance(site["fn"], dist.Delta) or not value.is_floating_point():
            return value
        self.zero_perturbations[site["name"]] = torch.zeros_like(value, requires_grad=True)
        return value + self.zero_perturbations[site["name"]]


class ExampleTask:
    """The guide and model traces of `program` on two random 3-way tasks.

    Args:
        program: The program, with its structure inferred.
        latent: The embedding dimension.
        like: A tensor with the dtype and device to use.
        shots: The number of images per class.
    """

    def __init__(self, program: Program, latent: int, like: Tensor, shots: int) -> None:
        self.program = program
        self.support, self.keys = create_example_inputs(program, ExampleSizes(2, 3, shots), latent, like)
        self.queries = create_example_support(2, 2, 2, latent, like, seed=1).images
        self.gradient_probe = _GradientProbeMessenger(self.keys)
        bound_program = bind_initial_autoguide(program, self.support, self.keys)
        self.guide_trace = run_guide(
            bound_program, self.support, self.keys, EXAMPLE_DRAW_COUNT, self.gradient_probe, "predicting"
        )
        self.guide_sites = get_sample_sites(self.guide_trace)
        self.latents = LatentSamples(
            {name: site["value"] for name, site in self.guide_sites.items()},
            self.support,
            self.keys,
            EXAMPLE_DRAW_COUNT,
        )
        self.model_trace: poutine.Trace = run_model(
            program, self.support, self.keys, EXAMPLE_DRAW_COUNT, self.guide_trace
        )

    def compute_dependency_mask(self, values: Tensor, name: str) -> Tensor:
        """Return a mask of the elements of the guide's site `name` on which `values` depend."""
        perturbation = self.gradient_probe.zero_perturbations[name]
        weights = sample_normal(derive_keys(self.keys[0], "weights"), values.shape)
        if not values.requires_grad:
            return torch.zeros_like(perturbation, dtype=torch.bool)
        (gradient,) = torch.autograd.grad(
            values, perturbation, weights.to(values), retain_graph=True, materialize_grads=True
        )
        return gradient != 0

    def compute_scores(
        self, queries: Gaussians | None = None, reduce: LogDensityReduction = sum_log_densities
    ) -> Tensor:
        """Return the scores [draw, task, query, class] of `queries`, by default the example queries."""
        return compute_query_scores(self.program, self.latents, queries or self.queries, reduce)

    def compute_log_likelihood(self) -> Tensor:
        """Return the log-likelihood [draw, task] of the support set."""
        return compute_elbo_terms(
            self.guide_trace, self.model_trace, self.keys, EXAMPLE_DRAW_COUNT, False
        ).log_likelihood

    def create_one_shot_task(self) -> "ExampleTask":
        return ExampleTask(self.program, self.support.loc.shape[-1], self.support.loc, shots=1)

    def scores_match_likelihood(self) -> bool:
        """Return whether one-shot support images, scored as queries of their class, sum to the likelihood."""
        scores = self.compute_scores(self.support.images).diagonal(0, -2, -1).sum(-1)
        return are_close(scores, self.compute_log_likelihood().to(scores))


def center_scores(scores: Tensor) -> Tensor:
    """Subtract the mean over classes, which does not change the class probabilities."""
    return scores - scores.mean(-1, keepdim=True)


def are_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether `actual` has the shape of `expected`, and equals it relative to its largest element."""
    magnitude = float(expected.detach().abs().max())
    return actual.shape == expected.shape and torch.allclose(
        actual, expected, rtol=0, atol=1e-4 * (1 + magnitude)
    )
