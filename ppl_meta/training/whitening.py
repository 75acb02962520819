"""Initialize a `WhitenedEmbedding` from the covariances of the training classes.

W is the within-class covariance and B the between-class covariance. Their shrinkage is tuned on the
validation classes.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_meta.data import EpisodeSampler
from ppl_meta.evaluation.episodes import create_episode_keys
from ppl_meta.evaluation.features import encode_rows
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.models.closed_form.isotropic import EFFECTIVE_DIMENSIONS
from ppl_meta.models.encoders import Pretrained
from ppl_meta.models.encoders.vectors import estimate_center_and_scale
from ppl_meta.models.likelihoods import ClassCovariance, VonMisesFisher
from ppl_meta.models.whitening import WhitenedEmbedding, Whitening
from ppl_meta.structures.episode import EpisodeShape
from ppl_meta.utils.random import create_root_key, sample_normal

_MAX_ROWS_PER_CLASS, _MIN_BETWEEN_VARIANCE, _MIN_WITHIN_VARIANCE = 200, 1e-3, 1e-6
_SEED, _EPISODE_COUNT, _MAX_EPISODE_SHAPE = 4, 24, EpisodeShape(20, 5, 10)


class WhiteningHyperparameters(NamedTuple):
    within_shrinkage: float = 0.65
    between_shrinkage: float = 0.7
    length_power: float = 1.0
    root: float = 1.0


_HYPERPARAMETER_GRID = {
    "length_power": (0.0, 1.0),
    "within_shrinkage": (0.02, 0.2, 0.45, 0.65, 0.8, 0.93, 0.99),
    "between_shrinkage": (0.2, 0.5, 0.7, 0.85, 0.97),
    "root": (0.6, 1.0),
}


class _ClassCovariances(NamedTuple):
    """The training classes' covariances in the eigenbasis of W, within the leading principal subspace."""

    template: Whitening
    """Its `basis` holds those eigenvectors."""
    within: Tensor
    between: Tensor
    traces: Tensor
    """[2]: the traces of W and B over all features."""


def _find_principal_subspace(rows: Tensor, rank: int) -> Tensor:
    """Return an orthonormal basis [feature, rank] whose first `rank` rows are positive semidefinite."""
    noise = sample_normal(create_root_key(0, "subspace", rows.device), (rows.shape[1], rank)).to(rows)
    basis = noise
    for _ in range(3):  # the noise completes the basis if there are fewer rows than `rank`
        basis = torch.linalg.qr(F.normalize(rows.T @ (rows @ basis), dim=0) + 1e-6 * noise).Q
    left, _, right = torch.linalg.svd(basis[:rank])
    return basis @ (left @ right).T


def _estimate_class_covariances(
    features: Tensor, labels: Tensor, initial: Whitening, root: float
) -> _ClassCovariances:
    """Estimate W and B from `features` [row, feature] and `labels` [row], with the rank of `initial`."""
    (size, rank), counts = initial.basis.shape, labels.bincount().to(features)[:, None]
    template = initial._replace(
        root=initial.root.new_tensor(root), unit=estimate_center_and_scale(features)[1].to(features)
    )
    rows = template._replace(offset=0 * initial.offset).standardize_features(features)
    means = rows.new_zeros(len(counts), size).index_add(0, labels, rows) / counts
    offset = means.mean(0)
    residuals = (rows - means[labels]) / max(1, len(rows) - len(means)) ** 0.5
    means = (means - offset) / (len(means) - 1) ** 0.5
    traces = torch.stack([residuals.square().sum(), means.square().sum()])
    subspace = _find_principal_subspace(torch.cat([residuals, means]), rank) if rank < size else None
    if subspace is not None:
        residuals, means = residuals @ subspace, means @ subspace
    within, axes = torch.linalg.eigh(residuals.T @ residuals)
    template = template._replace(offset=offset, basis=axes)
    if subspace is not None:
        # A Householder reflection swaps the subspace with the first `rank` coordinates.
        complement = torch.linalg.solve(subspace[:rank] + torch.eye(rank).to(rows), subspace[rank:].T)
        template = template._replace(basis=subspace @ axes, complement=complement, complement_mixing=axes.T)
    return _ClassCovariances(template, within.relu(), (means @ axes).T @ (means @ axes), traces)


def _create_whitening(
    covariances: _ClassCovariances, within_shrinkage: float, between_shrinkage: float
) -> Whitening:
    """Shrink both `covariances` towards multiples of the identity, and diagonalize them jointly."""
    template, (size, rank) = covariances.template, covariances.template.basis.shape
    mean_within, mean_between = covariances.traces.clamp(min=_MIN_WITHIN_VARIANCE) / size
    scales = covariances.within.lerp(mean_within, within_shrinkage).rsqrt()
    between = covariances.between.lerp(mean_between * torch.eye(rank).to(scales), between_shrinkage)
    between, axes = torch.linalg.eigh(scales[:, None] * between * scales)
    between, axes = between.flip(0), axes.flip(1)
    whitening = template._replace(basis=template.basis * scales @ axes)
    if rank < size:
        remaining = (
            covariances.traces - torch.stack([covariances.within.sum(), covariances.between.trace()])
        ).relu()
        within = (remaining[0] / (size - rank)).lerp(mean_within, within_shrinkage)
        ratio = (remaining[1] / (size - rank)).lerp(mean_between, between_shrinkage) / within
        between = torch.cat([between, ratio.expand(size - rank)])
        mixing = axes.T / scales @ template.complement_mixing
        whitening = whitening._replace(complement_gain=within.rsqrt(), complement_mixing=mixing)
    return whitening._replace(between=between.clamp(min=_MIN_BETWEEN_VARIANCE))


def _compute_query_loss(whitened: Tensor, between: Tensor, episodes: Tensor, shots: int) -> float:
    """Return the loss of the Gaussian predictive at its best temperature. `episodes` holds row indices."""
    gain = between / (between + 1 / shots)
    scaled = whitened * (1 + gain / shots).rsqrt()
    temperatures = torch.logspace(-0.5, 3, 22).to(scaled)[:, None, None, None]
    losses = []
    for rows in episodes:
        prototypes = gain * scaled[rows[:, :shots]].mean(1)
        logits = prototypes @ scaled[rows[:, shots:]].mT - prototypes.square().sum(-1, keepdim=True) / 2
        losses.append(-(logits / temperatures).log_softmax(-2).diagonal(0, 1, 2).mean((1, 2)))
    return float(torch.stack(losses).mean(0).min())


def _minimize_by_coordinate(
    compute_loss: Callable[[WhiteningHyperparameters], float],
) -> WhiteningHyperparameters:
    """Minimize `compute_loss` over the hyperparameter grid by coordinate descent."""
    best = WhiteningHyperparameters()
    for name in [*_HYPERPARAMETER_GRID, "within_shrinkage"]:
        values, index = _HYPERPARAMETER_GRID[name], _HYPERPARAMETER_GRID[name].index(getattr(best, name))
        for step in (-1, 1):
            while 0 <= index + step < len(values):
                candidate = best._replace(**{name: values[index + step]})
                if not compute_loss(candidate) < compute_loss(best):
                    break
                best, index = candidate, index + step
    return best


@torch.no_grad()
def fit_whitening(
    learner: Learner, initial: Whitening, train_sampler: EpisodeSampler, val_sampler: EpisodeSampler
) -> Whitening:
    """Fit a whitening to the features of the learner's current encoder.

    Args:
        learner: Encodes the examples.
        initial: A whitening with the shapes, dtype and device of the result.
        train_sampler: The classes from which W and B are estimated.
        val_sampler: The classes on which the hyperparameters are selected.
    """
    counts = torch.tensor(train_sampler.source.counts)
    labels = torch.arange(len(counts)).repeat_interleave(counts)
    positions = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels]
    # Evenly spaced rows, as a class's files often come in order of time or source.
    rows = (positions % -(-counts // _MAX_ROWS_PER_CLASS)[labels] == 0).nonzero()[:, 0]
    features = encode_rows(learner, train_sampler, rows)
    labels = labels[rows].to(features.device)

    min_class_size = min(val_sampler.source.counts)
    shots = min(_MAX_EPISODE_SHAPE.shots, min_class_size // 2)
    ways = min(_MAX_EPISODE_SHAPE.ways, len(val_sampler.source.counts))
    sampler = val_sampler.with_shape(
        EpisodeShape(ways, shots, min(_MAX_EPISODE_SHAPE.queries, min_class_size - shots))
    )
    keys = create_episode_keys(_SEED, _EPISODE_COUNT, features.device)
    rows, episodes = sampler.sample_indices(keys, traceable=False)[1].unique(return_inverse=True)
    val_features, episodes = encode_rows(learner, val_sampler, rows), episodes.to(features.device)

    # A root depends on the offset, which has a meaning only for activations that are rectified at 0.
    is_rectified = not train_sampler.source.framing.origin and 0 <= features.min() <= 0.01 * features.std()

    @cache
    def get_covariances(root: float) -> _ClassCovariances:
        return _estimate_class_covariances(features, labels, initial, root)

    def get_whitening(hyperparameters: WhiteningHyperparameters) -> Whitening:
        whitening = _create_whitening(get_covariances(hyperparameters.root), *hyperparameters[:2])
        return whitening._replace(length_power=initial.length_power.new_tensor(hyperparameters.length_power))

    @cache
    def compute_loss(hyperparameters: WhiteningHyperparameters) -> float:
        if hyperparameters.root != 1 and not is_rectified:
            return torch.inf
        whitening = get_whitening(hyperparameters)
        whitened = whitening.normalize_length(
            whitening.rotate_features(whitening.standardize_features(val_features))
        )
        return sum(
            _compute_query_loss(whitened, whitening.between, episodes, shot_count)
            for shot_count in {1, shots}
        )

    return get_whitening(_minimize_by_coordinate(compute_loss))


def initialize_whitening(
    learner: Learner, train_sampler: EpisodeSampler, val_sampler: EpisodeSampler, is_pretrained: bool
) -> None:
    """Fit the `WhitenedEmbedding` of `learner`, if it has an untrained one and its encoder is not random."""
    if not isinstance(learner, PrototypeLearner) or learner.updates:
        return
    embedding, encoder = learner.head.embedding, learner.backbone.encoder
    is_pretrained = is_pretrained or encoder.takes_features or isinstance(encoder, Pretrained)
    # A sweep's variants share an embedding that is already fitted, and frozen.
    is_unfitted = isinstance(embedding, WhitenedEmbedding) and embedding.log_gain.requires_grad
    if isinstance(embedding, WhitenedEmbedding) and is_unfitted and (encoder.frozen or is_pretrained):
        # Under `standardise` the variances also set the temperature, and real features need a high one.
        factor = max(1.0, embedding.latent / EFFECTIVE_DIMENSIONS) if learner.standardise else 1.0
        whitening = fit_whitening(learner, embedding.whitening, train_sampler, val_sampler)
        # These ignore the images' variances, so they need the coordinates in which W is the identity.
        if isinstance(learner.head.program.likelihood, ClassCovariance | VonMisesFisher):
            whitening = whitening._replace(between=torch.ones_like(whitening.between))
        embedding.set_whitening(whitening, factor)
