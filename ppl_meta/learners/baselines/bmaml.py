"""Bayesian MAML (Yoon et al. 2018), with a particle for each linear classifier on a shared encoder."""

import math
from functools import partial
from typing import Annotated, Any

import pyro
import pyro.distributions as dist
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.distributions import Distribution

from ppl_meta.inference import InnerLoop
from ppl_meta.inference.traces import estimate_elbo_terms
from ppl_meta.learners.base.backbone import NormalizationPolicy
from ppl_meta.learners.base.feature_learner import CLASS_WEIGHTS_KEY, FeatureLearner
from ppl_meta.learners.presets.baselines import BMAML_INNER_LOOP
from ppl_meta.models.weight_space import (
    MaskedLabels,
    WeightProgram,
    compute_linear_logits,
    create_particle_delta,
    create_weight_normal,
)
from ppl_meta.structures.episode import Episode, SupportImages
from ppl_meta.utils.parameters import Weights

PRECISION_SHAPE, PRECISION_RATE = 2.0, 0.2


def compute_stein_gradients(particles: Tensor, gradients: Tensor) -> Tensor:
    """Return the negative SVGD direction for `particles` `[task, particle, n]` and `gradients` of -log p."""
    particle_count = particles.shape[1]
    offsets = particles[:, :, None] - particles[:, None]
    distances = offsets.square().sum(-1)
    pair_distances = (
        distances.detach().flatten(1).sort().values[:, particle_count:]
    )  # drop the zero self-distances
    median = pair_distances[:, pair_distances.shape[1] // 2 - 1 : pair_distances.shape[1] // 2 + 1].mean(1)
    bandwidth = (median / math.log(particle_count)).clamp(min=1e-12)[:, None, None]
    kernel = (-distances / bandwidth).exp()
    return (kernel @ gradients - 2 * (kernel[..., None] * offsets).sum(2) / bandwidth) / particle_count


def _create_weight_prior(log_precision: Tensor, like: Tensor) -> Distribution:
    shape, rate = like.new_full((), PRECISION_SHAPE), like.new_full((), PRECISION_RATE)
    log_precision_prior = dist.TransformedDistribution(
        dist.Gamma(shape, rate), dist.transforms.ExpTransform().inv
    )
    pyro.sample("log_precision", log_precision_prior, obs=log_precision)
    return create_weight_normal(torch.zeros_like(like), (-log_precision / 2).exp())


class Bmaml(FeatureLearner):
    """Adapts particles by Stein variational gradient descent, and meta-learns by the paper's chaser loss.

    Yoon et al. 2018, <https://arxiv.org/abs/1806.03836>. A particle is a linear classifier and the log of its
    prior's precision. It is built for one number of ways.

    Args:
        encoder: The network from images to features. By default, `Conv4`. It does not adapt.
        inner: The particles' inner loop. Its rate is divided by the number of labelled images.
        normalisation: The source of the batch-norm statistics: "support", "batch", "pooled", or "query",
            which is transductive.
        particles: The number of classifiers, whose probabilities are averaged.
    """

    def __init__(
        self,
        encoder: nn.Module | None = None,
        inner: InnerLoop | None = None,
        normalisation: NormalizationPolicy = "support",
        particles: Annotated[int, Field(ge=2, le=100)] = 5,
    ) -> None:
        super().__init__(encoder, normalisation)
        self.inner = self.resolve_subpart("inner", inner, InnerLoop(**BMAML_INNER_LOOP))
        self.particle_count = particles
        self.inner.require_plain("Bmaml")

    def build_head(self, feature_count: int) -> None:
        self.fixed_ways = self.episode_shape.ways
        weights = torch.randn(self.particle_count, self.fixed_ways * (feature_count + 1)) / math.sqrt(
            feature_count
        )
        self.particles = nn.Parameter(torch.cat([weights, torch.zeros(self.particle_count, 1)], 1))

    def _run_svgd(
        self, initial_particles: Tensor, support: SupportImages, keys: Tensor, differentiable: bool
    ) -> Tensor:
        labels = MaskedLabels.from_support(support)

        def compute_step_loss(current: Weights, step: int) -> tuple[Tensor, Tensor]:
            weights, log_precision = current["particles"].transpose(0, 1).tensor_split([-1], -1)
            network = partial(compute_linear_logits, features=support.images)
            program = WeightProgram(
                create_particle_delta(weights), partial(_create_weight_prior, log_precision, weights), network
            )
            terms = estimate_elbo_terms(program, labels, keys, self.particle_count, analytic=False)
            return (terms.divergence - terms.log_likelihood).sum(0), current["particles"]

        def transform_gradients(
            gradients: Weights, state: Any, step: int, particles: Tensor
        ) -> tuple[Weights, None]:
            direction = compute_stein_gradients(particles, gradients["particles"])
            return {"particles": direction / labels.image_counts[:, None, None]}, None

        return self.inner.final(
            compute_step_loss, {"particles": initial_particles}, differentiable, transform_gradients
        )["particles"]

    def _adapt_chaser_particles(self, support: SupportImages, keys: Tensor) -> Tensor:
        self.require_ways(support.slots.shape[1])
        return self._run_svgd(self.particles.expand(len(keys), -1, -1), support, keys, self.training)

    def _extract_class_weights(self, particles: Tensor) -> Weights:
        return {
            CLASS_WEIGHTS_KEY: particles.detach()[..., :-1]
            .transpose(0, 1)
            .unflatten(-1, (self.fixed_ways, -1))
        }

    def condition_on_support(self, support: SupportImages, keys: Tensor) -> Weights:
        return self._extract_class_weights(self._adapt_chaser_particles(support, keys))

    def compute_logits(self, task_parameters: Weights, features: Tensor) -> Tensor:
        return compute_linear_logits(task_parameters[CLASS_WEIGHTS_KEY].flatten(2), features)

    def compute_episode_loss(self, episode: Episode) -> tuple[Tensor, Tensor]:
        chasers = self._adapt_chaser_particles(episode.support, episode.keys)
        with torch.no_grad():
            leaders = self._run_svgd(
                chasers, episode.merge_support_and_queries(), episode.keys, False
            ).detach()
        log_probs = self.predict_from_features(self._extract_class_weights(chasers), episode.query).log_probs
        differences = (chasers - leaders)[
            ..., :-1
        ]  # as in the authors' code, the loss omits the log-precision
        return differences.square().sum((1, 2)).mean(), log_probs
