"""VAMPIRE (Nguyen et al. 2020) and ABML (Ravi and Beatson 2019): variational inference over all weights."""

from dataclasses import replace
from typing import Annotated

import pyro.distributions as dist
from pydantic import Field
from torch import Tensor, nn

from ppl_meta.component.settings import NonNegativeFloat
from ppl_meta.inference import InnerLoop
from ppl_meta.inference.traces import estimate_elbo_terms, sample_guide_output
from ppl_meta.learners.base.weight_learner import (
    DrawCount,
    PerTaskNormPolicy,
    TaskNetwork,
    WeightSpaceLearner,
    create_initial_log_scales,
)
from ppl_meta.learners.presets.baselines import VARIATIONAL_INNER_LOOP
from ppl_meta.models.encoders import NarrowConv4
from ppl_meta.models.weight_space import WeightProgram, create_weight_normal
from ppl_meta.structures.episode import Episode, ImageShape
from ppl_meta.utils.parameters import Weights
from ppl_meta.utils.random import derive_keys

PRECISION_SHAPE, PRECISION_RATE = 1.0, 0.01


class Vampire(WeightSpaceLearner):
    """Meta-learns a Gaussian prior over all weights. From it, each task's guide is fitted by SVI.

    Nguyen et al. 2020, <https://arxiv.org/abs/1907.11864>. It is built for one number of ways.

    Args:
        encoder: The network from images to features. By default, `NarrowConv4`.
        inner: The inner loop that fits each task's guide.
        normalisation: The source of the queries' batch-norm statistics: "support", or "query", which is
            transductive.
        draws: The number of networks drawn from the guide, in each step and for a prediction.
        kl_weight: The weight of the KL divergence from the prior, relative to the mean cross-entropy.
        scale_decay: The weight decay on the prior's log-scales. It is added to their gradient.
    """

    def __init__(
        self,
        encoder: nn.Module | None = None,
        inner: InnerLoop | None = None,
        normalisation: PerTaskNormPolicy = "support",
        draws: DrawCount = 10,
        kl_weight: NonNegativeFloat = 0.1,
        scale_decay: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__()
        self.init_components(
            self.resolve_subpart("encoder", encoder, NarrowConv4()),
            normalisation,
            self.resolve_subpart("inner", inner, InnerLoop(**VARIATIONAL_INNER_LOOP)),
            draws,
        )
        self.kl_weight, self.scale_decay = kl_weight, scale_decay

    def create_weights(self, shape: ImageShape) -> None:
        super().create_weights(shape)
        self.log_scale = create_initial_log_scales(self)

    def fit_posterior(self, network: TaskNetwork, keys: Tensor) -> WeightProgram:
        """Fit the guide to the support sets of `network`, and return the program without its likelihood."""
        initial_params = {
            "loc": self.get_weight_vector(network.weights),
            "log_scale": network.weights["log_scale"],
        }
        prior = create_weight_normal(initial_params["loc"], initial_params["log_scale"].exp())

        def create_program(guide_params: Weights) -> WeightProgram:
            return WeightProgram(
                create_weight_normal(guide_params["loc"], guide_params["log_scale"].exp()), lambda: prior
            )

        def compute_free_energy(guide_params: Weights, step: int) -> tuple[Tensor, None]:
            observed_program = replace(create_program(guide_params), network=network.compute_inner_logits)
            terms = estimate_elbo_terms(
                observed_program, network.labels, derive_keys(keys, step), self.copies, analytic=True
            )
            losses = self.kl_weight * terms.divergence - terms.log_likelihood / network.labels.image_counts
            return losses.mean(0), None

        task_params = {name: value.expand(len(keys), -1) for name, value in initial_params.items()}
        return create_program(self.inner.final(compute_free_energy, task_params, network.is_training))

    def adapt_particles(self, network: TaskNetwork, keys: Tensor) -> Tensor:
        return sample_guide_output(self.fit_posterior(network, keys), network.labels, keys, self.copies)

    def compute_episode_loss(self, network: TaskNetwork, episode: Episode) -> tuple[Tensor, Tensor]:
        loss, log_probs = super().compute_episode_loss(network, episode)
        decay = self.scale_decay / 2 * network.weights["log_scale"].square().sum()
        # Add only the decay's gradient, as its value would dominate the reported loss.
        return loss + (decay - decay.detach()), log_probs


class Abml(Vampire):
    """VAMPIRE, but it meta-learns from the ELBO of all of a task's images, under a hyperprior.

    Ravi and Beatson 2019, <https://openreview.net/pdf?id=rkgpy3C5tX>.

    Args:
        encoder: The network from images to features. By default, `NarrowConv4`.
        inner: The inner loop that fits each task's guide.
        normalisation: The source of the queries' batch-norm statistics: "support", or "query", which is
            transductive.
        draws: The number of networks drawn from the guide, in each step and for a prediction.
        kl_weight: The weight of the KL divergence from the prior, relative to the mean cross-entropy.
        task_count: The number of training tasks, by which the hyperprior's log-density is divided.
    """

    def __init__(
        self,
        encoder: nn.Module | None = None,
        inner: InnerLoop | None = None,
        normalisation: PerTaskNormPolicy = "support",
        draws: DrawCount = 10,
        kl_weight: NonNegativeFloat = 0.1,
        task_count: Annotated[int, Field(ge=1)] = 500_000,
    ) -> None:
        super().__init__(encoder, inner, normalisation, draws, kl_weight)
        self.task_count = task_count

    def compute_log_hyperprior(self, weights: Weights) -> Tensor:
        """Return the scalar log-density of the prior's mean and precision in `weights`."""
        loc, precision = self.get_weight_vector(weights), (-2 * weights["log_scale"]).exp()
        one = loc.new_ones(())
        precision_prior = dist.Gamma(PRECISION_SHAPE * one, PRECISION_RATE * one)
        return (dist.Normal(0 * one, one).log_prob(loc) + precision_prior.log_prob(precision)).sum()

    def compute_episode_loss(self, network: TaskNetwork, episode: Episode) -> tuple[Tensor, Tensor]:
        program, labels = self.fit_posterior(network, episode.keys), network.labels
        vectors = sample_guide_output(program, labels, episode.keys, self.copies)
        query_loss, log_probs, support_log_likelihood = self.compute_query_loss(network, vectors, episode)
        query_count = episode.labels.shape[1]
        cross_entropy = (query_count * query_loss - support_log_likelihood.mean(0)) / (
            query_count + labels.image_counts
        )
        divergence = estimate_elbo_terms(program, labels, episode.keys, 1, analytic=True).divergence[0]
        log_hyperprior = self.compute_log_hyperprior(network.weights) / self.task_count
        return cross_entropy + self.kl_weight * (divergence - log_hyperprior), log_probs
