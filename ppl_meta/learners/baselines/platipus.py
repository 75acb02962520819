"""PLATIPUS (Finn et al. 2018)."""

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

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

_INITIAL_STEP_SIZE = 0.01


class Platipus(WeightSpaceLearner):
    """MAML from a random initialization, with a prior given the support set and a guide given the queries.

    Finn et al. 2018, <https://arxiv.org/abs/1806.02817>. It is built for one number of ways.

    Args:
        encoder: The network from images to features. By default, `NarrowConv4`.
        inner: The inner loop that adapts all the weights of each sampled initialization.
        normalisation: The source of the queries' batch-norm statistics: "support", or "query", which is
            transductive.
        draws: The number of initializations for each task, whose probabilities are averaged.
        kl_weight: The weight in the meta-loss of the guide's KL divergence from the prior.
    """

    def __init__(
        self,
        encoder: nn.Module | None = None,
        inner: InnerLoop | None = None,
        normalisation: PerTaskNormPolicy = "support",
        draws: DrawCount = 8,
        kl_weight: NonNegativeFloat = 0.1,
    ) -> None:
        super().__init__()
        self.init_components(
            self.resolve_subpart("encoder", encoder, NarrowConv4()),
            normalisation,
            self.resolve_subpart("inner", inner, InnerLoop(**VARIATIONAL_INNER_LOOP)),
            draws,
        )
        self.kl_weight = kl_weight

    def create_weights(self, shape: ImageShape) -> None:
        super().create_weights(shape)
        self.prior_log_scale, self.guide_log_scale = (
            create_initial_log_scales(self),
            create_initial_log_scales(self),
        )
        self.prior_step, self.guide_step = (nn.Parameter(torch.tensor(_INITIAL_STEP_SIZE)) for _ in range(2))

    def compute_one_step_gaussian(self, role: str, network: TaskNetwork) -> Distribution:
        """Return the "prior" or "guide", by `role`: a Gaussian one gradient step from the mean weights.

        The gradient is that of the cross-entropy on the images of `network`.
        """
        weights = network.weights
        with torch.enable_grad():
            mean = self.get_weight_vector(weights).repeat(1, len(network.labels.mask), 1).requires_grad_()
            (gradient,) = torch.autograd.grad(
                network.compute_cross_entropy(mean).sum(), mean, create_graph=network.derivative_order == 2
            )
        return create_weight_normal(
            (mean - weights[f"{role}_step"] * gradient)[0], weights[f"{role}_log_scale"].exp()
        )

    def adapt_particles(self, network: TaskNetwork, keys: Tensor) -> Tensor:
        return network.run_inner_loop(
            sample_guide_output(
                WeightProgram(self.compute_one_step_gaussian("prior", network)),
                network.labels,
                keys,
                self.copies,
            )
        )

    def compute_episode_loss(self, network: TaskNetwork, episode: Episode) -> tuple[Tensor, Tensor]:
        query_network = TaskNetwork(
            self, network.weights, episode.get_labeled_queries(), episode.keys, network.execution
        )
        prior = self.compute_one_step_gaussian("prior", network)
        program = WeightProgram(self.compute_one_step_gaussian("guide", query_network), lambda: prior)
        vectors = network.run_inner_loop(
            sample_guide_output(program, network.labels, episode.keys, self.copies)
        )
        loss, log_probs, _ = self.compute_query_loss(network, vectors, episode)
        terms = estimate_elbo_terms(program, network.labels, episode.keys, 1, analytic=True)
        return loss + self.kl_weight * terms.divergence[0], log_probs
