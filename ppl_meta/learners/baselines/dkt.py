"""Deep kernel transfer (Patacchiola et al. 2020)."""

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppl_meta.inference.traces import estimate_elbo_terms
from ppl_meta.learners.base.feature_learner import FeatureLearner
from ppl_meta.models.running_norm import RunningBatchNorm
from ppl_meta.structures.episode import Episode, SupportImages
from ppl_meta.utils.linalg import compute_cholesky_or_nan
from ppl_meta.utils.parameters import Weights

NOISE_VARIANCE = 0.1


class Dkt(FeatureLearner):
    """A Gaussian process for each class against the rest, on targets of ±1, with a cosine kernel.

    Patacchiola et al. 2020, <https://arxiv.org/abs/1910.05199>. The classes share the learned mean and scale,
    as they are exchangeable, so it supports any number of ways.

    Args:
        encoder: The network from images to features. By default, `Conv4`.
        normalisation: The source of the batch-norm statistics: "support", "batch", "pooled", or "query",
            which is transductive.
    """

    def build_head(self, feature_count: int) -> None:
        self.norm = RunningBatchNorm(feature_count)
        self.mean, self.raw_scale = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def _embed_features(self, features: Tensor) -> Tensor:
        """Map `features` to the points whose inner product is the kernel."""
        return F.softplus(self.raw_scale).sqrt() * F.normalize(self.norm(features), dim=-1)

    def _compute_kernel_cholesky(self, points: Tensor) -> Tensor:
        return compute_cholesky_or_nan(
            points @ points.mT + torch.full_like(points[..., 0], NOISE_VARIANCE).diag_embed()
        )

    def model(self, data: tuple[Tensor, Tensor]) -> None:
        """Observe the targets `[task, class, image]` in `data` under the GP marginal likelihood."""
        points, targets = data
        marginal = dist.MultivariateNormal(
            self.mean.expand_as(targets), scale_tril=self._compute_kernel_cholesky(points)[:, None]
        )
        with pyro.plate("tasks", len(targets), dim=-2), pyro.plate("classes", targets.shape[1], dim=-1):
            pyro.sample("targets", marginal, obs=targets)

    def guide(self, data: tuple[Tensor, Tensor]) -> None:
        """Sample nothing, as the function values are integrated out."""

    def _compute_gp_posterior(self, points: Tensor, membership: Tensor) -> Weights:
        points = points * membership.sum(1)[..., None]  # padding gets zero covariance
        cholesky = self._compute_kernel_cholesky(points)
        whitened, residuals = (
            torch.linalg.solve_triangular(cholesky, values, upper=False)
            for values in (points, 2 * membership.mT - 1 - self.mean)
        )
        return {"whitened": whitened, "slopes": whitened.mT @ residuals}

    def condition_on_support(self, support: SupportImages, keys: Tensor) -> Weights:
        return self._compute_gp_posterior(
            self._embed_features(support.images),
            SupportImages.compute_class_membership(support.slots, support.images),
        )

    def _compute_gp_logits(self, task_parameters: Weights, points: Tensor) -> Tensor:
        """Return the logits at `points` of the class whose target is +1, by Bayes' rule."""
        variance = (
            points.square().sum(-1)
            - (points @ task_parameters["whitened"].mT).square().sum(-1)
            + NOISE_VARIANCE
        )
        return 2 * (self.mean + points @ task_parameters["slopes"]) / variance[..., None]

    def compute_logits(self, task_parameters: Weights, features: Tensor) -> Tensor:
        return self._compute_gp_logits(task_parameters, self._embed_features(features))

    def compute_episode_loss(self, episode: Episode) -> tuple[Tensor, Tensor]:
        merged = episode.merge_support_and_queries()
        points, support_size = self._embed_features(merged.images), episode.support.images.shape[1]
        membership = SupportImages.compute_class_membership(merged.slots, points)
        log_evidence = estimate_elbo_terms(
            self, (points, 2 * membership - 1), episode.keys, 1, analytic=False
        ).log_likelihood
        logits = self._compute_gp_logits(
            self._compute_gp_posterior(points[:, :support_size], membership[..., :support_size]),
            points[:, support_size:],
        )
        return -log_evidence.mean() / membership[0].numel(), logits.log_softmax(-1)
