"""VERSA, and its ablation by amortized variational inference (Gordon et al. 2019)."""

from functools import partial

import torch
from torch import Tensor, nn

from ppl_meta.component.settings import SampleCount
from ppl_meta.inference.traces import estimate_elbo_terms, sample_guide_output
from ppl_meta.learners.base.backbone import NormalizationPolicy
from ppl_meta.learners.base.feature_learner import CLASS_WEIGHTS_KEY, FeatureLearner
from ppl_meta.models.weight_space import (
    MaskedLabels,
    WeightProgram,
    compute_linear_logits,
    create_weight_normal,
)
from ppl_meta.structures.episode import Episode, SupportImages
from ppl_meta.utils.parameters import Weights


def _create_amortization_network(feature_count: int, output_size: int) -> nn.Module:
    hidden_size = 256
    return nn.Sequential(
        nn.Linear(feature_count, hidden_size),
        nn.ELU(),
        nn.Linear(hidden_size, hidden_size),
        nn.ELU(),
        nn.Linear(hidden_size, output_size),
    )


class Versa(FeatureLearner):
    """Maps each class's mean feature to a Gaussian over its weights, trained by the predictive likelihood.

    Gordon et al. 2019, <https://arxiv.org/abs/1805.09921>.

    Args:
        encoder: The network from images to features. By default, `Conv4`.
        normalisation: The source of the batch-norm statistics: "support", "batch", "pooled", or "query",
            which is transductive.
        draws: The number of classifiers drawn for each task, whose probabilities are averaged.
    """

    def __init__(
        self,
        encoder: nn.Module | None = None,
        normalisation: NormalizationPolicy = "support",
        draws: SampleCount = 10,
    ) -> None:
        super().__init__(encoder, normalisation)
        self.draws = draws

    def build_head(self, feature_count: int) -> None:
        self.locs, self.log_variances = (
            nn.ModuleList(
                _create_amortization_network(feature_count, output_size) for output_size in (feature_count, 1)
            )
            for _ in range(2)
        )

    def create_program(self, support: SupportImages) -> WeightProgram:
        """Return the program over classifier weights, for `support` with features as its `images`."""
        means = support.compute_class_means()
        loc, log_variance = (
            torch.cat([network(means) for network in networks], -1).flatten(1)
            for networks in (self.locs, self.log_variances)
        )
        return WeightProgram(
            create_weight_normal(loc, (log_variance / 2).exp()),
            lambda: create_weight_normal(torch.zeros_like(loc), torch.ones_like(loc)),
            partial(compute_linear_logits, features=support.images),
        )

    def condition_on_support(self, support: SupportImages, keys: Tensor) -> Weights:
        weights = sample_guide_output(
            self.create_program(support), MaskedLabels.from_support(support), keys, self.draws
        )
        return {CLASS_WEIGHTS_KEY: weights.unflatten(-1, (support.slots.shape[1], -1))}

    def compute_logits(self, task_parameters: Weights, features: Tensor) -> Tensor:
        return compute_linear_logits(task_parameters[CLASS_WEIGHTS_KEY].flatten(2), features)


class AmortizedVi(Versa):
    """VERSA's networks, trained by the ELBO of all of a task's images under a standard normal prior.

    Gordon et al. 2019, <https://arxiv.org/abs/1805.09921>.

    Args:
        encoder: The network from images to features. By default, `Conv4`.
        normalisation: The source of the batch-norm statistics: "support", "batch", "pooled", or "query",
            which is transductive.
        draws: The number of classifiers drawn for each task, whose probabilities are averaged.
    """

    def compute_episode_loss(self, episode: Episode) -> tuple[Tensor, Tensor]:
        merged = episode.merge_support_and_queries()
        labels = MaskedLabels.from_support(merged)
        terms = estimate_elbo_terms(
            self.create_program(merged), labels, episode.keys, self.draws, analytic=True
        )
        with torch.no_grad():
            _, log_probs = super().compute_episode_loss(episode)
        return ((terms.divergence - terms.log_likelihood) / labels.image_counts).mean(), log_probs
