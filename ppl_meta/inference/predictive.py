"""The posterior predictive, computed from the model itself or by an equivalent closed form."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Normal

from ppl_meta.inference.autoguide import bind_fitted_autoguide
from ppl_meta.inference.gaussian_mixture import GaussianMixture, create_gaussian_mixture
from ppl_meta.inference.importance import (
    NOISE_KEY,
    PILOT_DRAW_COUNT,
    SCALE_KEY,
    compute_importance_log_weights,
)
from ppl_meta.inference.queries import LatentSamples, compute_query_scores, create_factorized_reduction
from ppl_meta.inference.sampling import LatinHypercubeMessenger, compute_draw_group_size
from ppl_meta.inference.traces import run_guide, sample_guide_output
from ppl_meta.models.closed_form.predictive import TaskPredictive
from ppl_meta.models.likelihoods.base import Likelihood, logmeanexp_over_draws
from ppl_meta.models.program import Program
from ppl_meta.models.sites import get_sample_sites, unwrap_distribution
from ppl_meta.models.two_covariance import TwoCovariancePrior
from ppl_meta.structures.gaussians import Gaussians, Prototypes, Support

_MAX_WAYS_FOR_ALL_DRAWS = 16  # with more classes, task-level latents vary less and need fewer draws
_MIXTURE_DRAW_DIVISOR, _MIN_MIXTURE_DRAW_COUNT = 4, 4
# On a CPU a chunk should fit the cache, but a run of the model must also amortize Pyro's overhead.
_MIXTURE_CHUNK_NUMEL, _MODEL_CHUNK_NUMEL, _MAX_CHUNK_NUMEL = 2**18, 2**21, 2**26


class AnalyticPredictive(NamedTuple):
    """The likelihood's closed form, given the guide's prototypes."""

    likelihood: Likelihood
    prototypes: Prototypes

    def compute_log_probs(self, images: Gaussians) -> Tensor:
        """Return the log-probabilities [task, image, class] of `images`."""
        return self.likelihood.predictive(images, self.prototypes)

    def compute_logits(self, images: Gaussians) -> Tensor:
        """Return the logits [..., task, image, class] of `images`, for each draw if they differ."""
        return self.likelihood.logits(images, self.prototypes)

    def compute_novelty(self, images: Gaussians, tempering: Tensor | float) -> Tensor | None:
        """Return the log-odds [task, image] that `images` belong to an unseen class, or None if undefined.

        The unseen class has the prior probability of one known class. `tempering` multiplies the log-ratios.
        """
        likelihood, (_, posterior, prior) = self
        if prior is None:
            return None
        known, unseen = (likelihood.log_density(images, prototypes) for prototypes in (posterior, prior))
        return None if known is None or unseen is None else -(tempering * (known - unseen)).logsumexp(-1)


def _score_in_chunks(
    score: Callable[[slice, Gaussians], Tensor],
    images: Gaussians,
    numel_per_image: int,
    cpu_chunk_numel: int,
    min_image_count: int = 1,
    can_split_tasks: bool = True,
) -> Tensor:
    """Concatenate `score(task_slice, chunk)`, [draw, task, image, class], over chunks of `images`.

    A chunk has at least `min_image_count` images, each of which takes `numel_per_image` elements.
    On a CPU without gradients, it has about `cpu_chunk_numel` elements.
    """
    task_count, image_count, _ = images.loc.shape
    fits_cpu_cache = images.loc.is_cpu and not torch.is_grad_enabled()
    max_image_count = (cpu_chunk_numel if fits_cpu_cache else _MAX_CHUNK_NUMEL) // numel_per_image
    task_chunk_size = (
        min(max(1, max_image_count // image_count), task_count) if can_split_tasks else task_count
    )
    image_chunk_size = max(min_image_count, max_image_count // task_chunk_size)
    image_chunk_size = math.ceil(image_count / math.ceil(image_count / image_chunk_size))  # equal chunks

    def score_tasks(task_slice: slice) -> Tensor:
        chunks = zip(*(values[task_slice].split(image_chunk_size, 1) for values in images), strict=True)
        return torch.cat([score(task_slice, Gaussians(*chunk)) for chunk in chunks], 2)

    starts = range(0, task_count, task_chunk_size)
    return torch.cat([score_tasks(slice(start, start + task_chunk_size)) for start in starts], 1)


class MonteCarloPredictive(NamedTuple):
    """p(class | image) is proportional to the model's density, averaged over the guide's draws."""

    program: Program
    latents: LatentSamples

    def _compute_scores(
        self, images: Gaussians, score: Callable[[Program, LatentSamples, Gaussians], Tensor]
    ) -> Tensor:
        program, support = self.program, self.latents.support
        return _score_in_chunks(
            lambda task_slice, chunk: score(program, self.latents.select_tasks(task_slice), chunk),
            images,
            self.latents.draw_count * support.loc[0, :, 0].numel(),
            _MODEL_CHUNK_NUMEL,
            support.shots if program.structure.scores_read_support else 1,
            can_split_tasks=not program.structure.has_local_params,
        )

    def compute_log_densities(self, images: Gaussians) -> Tensor:
        """Return log p(image | class) [task, image, class] of `images`."""
        structure, draws = self.program.structure, self.latents.draw_count
        score: Any = partial(compute_query_scores, reduce=create_factorized_reduction(structure, draws))
        if structure.importance_site and draws >= PILOT_DRAW_COUNT:
            score = compute_importance_log_weights
        return logmeanexp_over_draws(self._compute_scores(images, score))

    def compute_log_probs(self, images: Gaussians) -> Tensor:
        """Return the log-probabilities [task, image, class] of `images`."""
        return self.compute_log_densities(images).log_softmax(-1)

    def compute_logits(self, images: Gaussians) -> Tensor:
        """Return the logits [draw, task, image, class] of `images`."""
        return self._compute_scores(images, compute_query_scores)

    def compute_novelty(self, images: Gaussians, tempering: Tensor | float) -> None:
        return None


class GaussianMixturePredictive(NamedTuple):
    """`MonteCarloPredictive` with the `gaussian_site` of `program` integrated out."""

    mixture: GaussianMixture
    group_size: int
    program: Program
    support: Support
    keys: Tensor
    draw_count: int

    def compute_log_densities(self, images: Gaussians) -> Tensor:
        """Return log p(image | class) [task, image, class] of `images`."""
        loc = self.mixture.loc
        class_chunk_size = (
            max(1, _MIXTURE_CHUNK_NUMEL // loc[:, 0, 0].numel()) if loc.is_cpu else loc.shape[2]
        )

        def score(task_slice: slice, chunk: Gaussians) -> Tensor:
            parts = (values[:, task_slice].split(class_chunk_size, 2) for values in self.mixture)
            mixtures = (GaussianMixture(*part) for part in zip(*parts, strict=True))
            return torch.cat([part.compute_log_densities(chunk, self.group_size) for part in mixtures], -1)

        return logmeanexp_over_draws(_score_in_chunks(score, images, loc[:, 0].numel(), _MIXTURE_CHUNK_NUMEL))

    def compute_log_probs(self, images: Gaussians) -> Tensor:
        """Return the log-probabilities [task, image, class] of `images`."""
        return self.compute_log_densities(images).log_softmax(-1)

    def compute_logits(self, images: Gaussians) -> Tensor:
        """Return the logits [draw, task, image, class] of `images`, under samples of every latent."""
        arguments = self.program, self.support, self.keys, self.draw_count
        return create_predictive(*arguments, sample_gaussian_site=True).compute_logits(images)

    def compute_novelty(self, images: Gaussians, tempering: Tensor | float) -> None:
        return None


class MarginalizedPredictive(NamedTuple):
    """The two-covariance model's predictive, in which the prototypes are marginalised."""

    task_predictive: TaskPredictive

    def compute_log_probs(self, images: Gaussians) -> Tensor:
        return self.task_predictive.classify_features(images.loc)[0]

    def compute_logits(self, images: Gaussians) -> Tensor:
        return self.compute_log_probs(images)


PosteriorPredictive = (
    AnalyticPredictive | MonteCarloPredictive | GaussianMixturePredictive | MarginalizedPredictive
)


def _get_marginalizing_prior(program: Program) -> TwoCovariancePrior | None:
    prior = getattr(program, "prior", None)
    return prior if isinstance(prior, TwoCovariancePrior) else None


def create_predictive(
    program: Program, support: Support, keys: Tensor, draws: int, sample_gaussian_site: bool = False
) -> PosteriorPredictive:
    """Return the posterior predictive of `program` given `support`, from `draws` samples under `keys`.

    The program's `gaussian_site`, if it has one, is integrated out unless `sample_gaussian_site`.
    """
    if prior := _get_marginalizing_prior(program):
        return MarginalizedPredictive(prior.fit_predictive(support))
    program = bind_fitted_autoguide(program, support, keys)
    if program.structure.gaussian_site and program.inference_version > 1 and not sample_gaussian_site:
        return _create_mixture_predictive(program, support, keys, draws)
    guide = run_guide(program, support, keys, draws, _create_sampling(program, keys, draws), "predicting")
    return create_predictive_from_trace(program, support, keys, draws, guide, guide.nodes["_RETURN"]["value"])


def _create_sampling(program: Program, keys: Tensor, draws: int) -> LatinHypercubeMessenger | None:
    is_analytic = program.structure.predictive_strategy == "closed form"
    return None if is_analytic else LatinHypercubeMessenger(keys, program.structure, draws)


def _create_mixture_predictive(
    program: Program, support: Support, keys: Tensor, draws: int
) -> GaussianMixturePredictive:
    """Return the predictive that integrates out the `gaussian_site`, and so needs only some of `draws`."""
    name, reduced = str(program.structure.gaussian_site), copy.copy(program)
    reduced.structure = replace(program.structure, separable_sites=program.structure.separable_sites - {name})
    count = max(draws // _MIXTURE_DRAW_DIVISOR, min(draws, _MIN_MIXTURE_DRAW_COUNT))
    if reduced.structure.is_fully_separable and not reduced.structure.separable_sites:
        count = 1  # no other latent varies
    sampling = _create_sampling(reduced, keys, count)
    sites = get_sample_sites(run_guide(reduced, support, keys, count, sampling, "predicting"))
    normal, shape = unwrap_distribution(sites[name]["fn"]), (count, *support.loc[:, :, 0].shape)
    latents = LatentSamples({name: site["value"] for name, site in sites.items()}, support, keys, count)
    means = Gaussians(normal.loc.reshape(shape), normal.variance.reshape(shape))
    mixture = create_gaussian_mixture(reduced, latents, means)
    assert mixture is not None
    group_size = compute_draw_group_size(reduced.structure, count)
    return GaussianMixturePredictive(mixture, group_size, program, support, keys, draws)


def create_predictive_from_trace(
    program: Program, support: Support, keys: Tensor, draws: int, guide: poutine.Trace, prototypes: Prototypes
) -> PosteriorPredictive:
    """Return `create_predictive` for an existing `guide` trace and the `prototypes` that it returned."""
    if prior := _get_marginalizing_prior(program):
        return MarginalizedPredictive(prior.fit_predictive(support))
    if program.likelihood is not None and program.structure.predictive_strategy == "closed form":
        return AnalyticPredictive(program.likelihood, prototypes)
    values = {name: site["value"] for name, site in get_sample_sites(guide).items()}
    name = program.structure.importance_site
    if name and isinstance(gaussian := unwrap_distribution(guide.nodes[name]["fn"]), Normal):
        values |= {NOISE_KEY: (values[name] - gaussian.loc) / gaussian.scale, SCALE_KEY: gaussian.scale}
    return MonteCarloPredictive(program, LatentSamples(values, support, keys, draws))


def cache_predictive(
    program: Program, support: Support, keys: Tensor, draws: int, examples: Gaussians
) -> PosteriorPredictive:
    """Return `create_predictive` with the query-independent work precomputed, and no unused draws.

    `examples` are embeddings in the form that the queries will have.
    """
    likelihood = program.likelihood
    if (
        likelihood is None
        or program.structure.predictive_strategy != "closed form"
        or _get_marginalizing_prior(program)
    ):
        return create_predictive(program, support, keys, draws)
    program = bind_fitted_autoguide(program, support, keys)
    prototypes = sample_guide_output(program, support, keys, 1)
    if likelihood.reads_draws(prototypes.distribution):
        prototypes = sample_guide_output(program, support, keys, draws)
    elif len(prototypes.distribution.batch_shape) > 2:  # it depends on a draw of other latents
        prototypes = sample_guide_output(
            program, support, keys, math.ceil(draws * min(1, _MAX_WAYS_FOR_ALL_DRAWS / support.ways))
        )
    return AnalyticPredictive(likelihood, likelihood.prepare(prototypes, examples))
