"""The posterior of the center and the prototypes given the scales, and the posterior predictive."""

import math
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_meta.models.closed_form.scales import infer_log_scales
from ppl_meta.models.closed_form.statistics import ClassStatistics, Hyperparameters, Variances
from ppl_meta.structures.gaussians import Gaussians
from ppl_meta.utils.linalg import compute_cholesky_or_nan

_QUADRATURE_NODE_COUNT = 3
_EPSILON = 1e-12


def compute_mean_precisions(counts: Tensor, variances: Variances) -> Tensor:
    """Return the precision [..., task, class, feature] of each class's sample mean around the center.

    Args:
        counts: The number of images in each class, [task, class, 1].
        variances: The task's variances.
    """
    return counts / (counts * variances.between + variances.within)


def infer_center(statistics: ClassStatistics, variances: Variances) -> Gaussians:
    """Return the center's posterior [..., task, 1, feature] given `statistics` and `variances`.

    The prototypes are integrated out.
    """
    precisions = compute_mean_precisions(statistics.counts, variances)
    variance = (precisions.sum(-2, keepdim=True) + 1 / variances.centre).reciprocal()
    return Gaussians(variance * (precisions * statistics.means).sum(-2, keepdim=True), variance)


def infer_prototypes(statistics: ClassStatistics, center: Gaussians, variances: Variances) -> Gaussians:
    """Return each prototype's marginal posterior [..., task, class, feature].

    Args:
        statistics: The statistics of the support sets.
        center: The posterior of the center, [..., task, 1, feature].
        variances: The task's variances.
    """
    gain = variances.between * compute_mean_precisions(statistics.counts, variances)
    variance = (1 - gain) * (variances.between + (1 - gain) * center.var)
    return Gaussians(center.loc + gain * (statistics.means - center.loc), variance)


def compute_scatter_rows(statistics: ClassStatistics, center: Tensor, variances: Variances) -> Tensor:
    """Return standardized rows [..., task, row, feature] whose scatter updates the inverse-Wishart prior.

    Args:
        statistics: The statistics of the support sets.
        center: The value of the center, [..., task, 1, feature].
        variances: The task's variances.
    """
    deviations = statistics.means - center
    between = deviations * (compute_mean_precisions(statistics.counts, variances) + _EPSILON).sqrt()
    within = statistics.residuals * variances.within.rsqrt()
    return torch.cat([within, between, center * variances.centre.rsqrt()], -2)


def _factorize_precision(rows: Tensor, df: Tensor) -> Tensor:
    """Return H such that (I + rowsᵀ rows / df)⁻¹ is I − HᵀH if H has fewer rows than columns, else HᵀH."""
    is_low_rank, rows = rows.shape[-2] < rows.shape[-1], rows * df.rsqrt()
    gram = rows @ rows.mT if is_low_rank else rows.mT @ rows
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    factor = compute_cholesky_or_nan(gram + identity)
    return torch.linalg.solve_triangular(factor, rows if is_low_rank else identity, upper=False)


def _compute_squared_distances(points: Tensor, locs: Tensor) -> Tensor:
    """Return squared distances [task, point, loc] of `points` [task, point, n] to `locs` [task, loc, n]."""
    norms = points.square().sum(-1, keepdim=True) + torch.einsum("tln,tln->tl", locs, locs)[:, None]
    return torch.baddbmm(norms, points, locs.mT, alpha=-2)


class TaskPredictive(NamedTuple):
    """The posterior predictive of a batch of tasks: for each class, a mixture of Student-t distributions.

    The mixture is a Gauss-Hermite rule over the ratio of B to W. Its components are ordered by node and then
    by class, and each node ends with a new class, which has no support image.
    """

    origin: Tensor
    """[task, 1, feature]: the center's posterior mean."""
    scale: Tensor
    """[task, 1, feature or 1]: the classes' mean predictive standard deviation."""
    locs: Tensor
    """[task, component, feature]: relative to `origin`, in units of `scale`."""
    variances: Tensor
    """[task, component, feature or 1]: in units of `scale` squared."""
    projection: Tensor
    """[task, rank, feature]: from `_factorize_precision`."""
    projected_locs: Tensor
    """[task, component, rank]: `locs` after `projection`."""
    exponent: Tensor
    """[task, 1, 1]: the exponent of the Student-t kernel."""
    log_constants: Tensor
    """[task, 1, component]: each component's log weight minus its log normalizer."""
    df: Tensor
    likelihood_power: Tensor
    """The exponent that tempers every density."""
    log_scales: Tensor
    """[task, 3]: the posterior mode of the log-scales."""

    @classmethod
    def from_statistics(cls, statistics: ClassStatistics, prior: Hyperparameters) -> Self:
        """Return the predictive given the support sets' `statistics` and the hyperparameters `prior`."""
        feature_count = statistics.means.shape[-1]
        mode, covariance = infer_log_scales(statistics, prior)
        nodes = torch.arange(_QUADRATURE_NODE_COUNT, dtype=mode.dtype, device=mode.device) - 1
        direction = math.sqrt(3) * covariance[:, 1] * covariance[:, 1, 1:2].rsqrt()
        log_scales = (mode + nodes[:, None, None] * direction).unsqueeze(-2)
        log_weights = math.log(2 / 3) - math.log(4) * nodes.abs()

        variances = Variances.from_log_scales(log_scales, prior.variance)
        center = infer_center(statistics, variances)
        means, counts = (F.pad(values, (0, 0, 0, 1)) for values in statistics[:2])
        extended_statistics = ClassStatistics(means, counts, statistics.residuals)
        prototypes = infer_prototypes(extended_statistics, center, variances)
        predictive_variances = prototypes.var + variances.within

        # The nodes and the classes share one factorization, which keeps the cost linear in the classes.
        origin, modal_variances = center.loc[1], Variances(*(values[1] for values in variances))
        projection = _factorize_precision(compute_scatter_rows(statistics, origin, modal_variances), prior.df)
        scale = predictive_variances[1, :, :-1].mean(1, keepdim=True).sqrt()
        locs = ((prototypes.loc - origin) / scale).movedim(0, 1).flatten(1, 2)
        relative_variances = (predictive_variances / scale.square()).movedim(0, 1)

        power = prior.compute_likelihood_power(feature_count)
        exponent = (prior.df + 2 + statistics.counts.sum(1, keepdim=True) + feature_count) / 2
        log_constants = log_weights[:, None] - power * feature_count / 2 * relative_variances.log().mean(-1)
        return cls(
            origin,
            scale,
            locs,
            relative_variances.flatten(1, 2),
            projection,
            locs @ projection.mT,
            exponent,
            log_constants.flatten(1)[:, None],
            prior.df,
            power,
            mode,
        )

    def _compute_mahalanobis(self, features: Tensor) -> Tensor:
        """Return the squared Mahalanobis distances [task, query, component] of `features`."""
        points = (features - self.origin) / self.scale
        euclidean = _compute_squared_distances(points, self.locs)
        distances = _compute_squared_distances(points @ self.projection.mT, self.projected_locs)
        if self.projection.shape[-2] < self.projection.shape[-1]:
            distances = euclidean - distances
        if self.variances.shape[-1] == 1:
            return distances.relu() / self.variances.mT
        # Each component has its own diagonal, and takes the shared factorization's relative correction.
        precisions = self.variances.reciprocal()
        weighted_locs = self.locs * precisions
        diagonal = points.square() @ precisions.mT - 2 * points @ weighted_locs.mT
        diagonal = diagonal + (weighted_locs * self.locs).sum(-1)[:, None]
        return diagonal.relu() * (distances / euclidean.clamp(min=_EPSILON)).clamp(0, 1)

    def compute_log_densities(self, features: Tensor) -> Tensor:
        """Return the log-density of `features` [task, query, feature] under each class.

        Returns:
            [task, query, class + 1], up to a constant for each task. The last class is a new one.
        """
        log_kernels = (self._compute_mahalanobis(features) / self.df).log1p()
        log_densities = self.log_constants - self.likelihood_power * self.exponent * log_kernels
        return log_densities.unflatten(-1, (_QUADRATURE_NODE_COUNT, -1)).logsumexp(-2)

    def classify_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Classify `features` [task, query, feature].

        Returns:
            The log-probabilities [task, query, class], and the log-odds [task, query] of a new class.
        """
        log_densities = self.compute_log_densities(features)
        known_classes = log_densities[..., :-1]
        return known_classes.log_softmax(-1), log_densities[..., -1] - known_classes.logsumexp(-1)
