"""Greedy selection of the pool images whose labels most reduce the expected Brier score on the pool.

Everything here is in coordinates where an image is N(its prototype, I), and the posterior of each prototype
is a diagonal Gaussian. A label then has a conjugate update. The update only shifts the logits of the
learner's own predictive, so before any update the predictions are exactly the learner's.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ppl_meta.models.closed_form.predictive import infer_center, infer_prototypes
from ppl_meta.models.closed_form.scales import infer_log_scales
from ppl_meta.models.closed_form.statistics import ClassStatistics, Hyperparameters, Variances
from ppl_meta.structures.gaussians import Gaussians, compute_pairwise_log_density

_MEAN_FIELD_ITERATIONS = 6
_CLASS_PSEUDO_COUNT = 2.0  # of the Dirichlet prior on the pool's class proportions
_MAX_LEVERAGE = 0.9  # only a class with no support image exceeds it
_LABELS_PER_CANDIDATE = 2
_MIN_TARGET_COUNT, _TARGETS_PER_CLASS = 1024, 4
_RESCORED_IN_CLASS, _RESCORED_ELSEWHERE = 128, 64
_CHUNK_SIZE = 256
_DUPLICATE_QUANTILE, _ROUNDING_TOLERANCE = 1e-4, 1e-6
_MAX_DUPLICATE_DIMENSIONS = 50.0  # distances between real images vary more than a larger number implies


class ConjugateModel(NamedTuple):
    """The prototypes' posterior under the two-covariance model, at the mode of the task's scales."""

    prototypes: Gaussians
    """[class, latent], in units of `within_std`."""
    within_std: Tensor
    """[1, latent or 1]: embeddings are divided by it."""
    likelihood_power: float
    """The exponent that tempers every density."""
    dimensions: float
    """The effective number of dimensions."""

    @classmethod
    def from_statistics(cls, statistics: ClassStatistics, prior: Hyperparameters) -> Self:
        """Return the model of one task, given its support set's `statistics` and the hyperparameters."""
        variances = Variances.from_log_scales(infer_log_scales(statistics, prior)[0][:, None], prior.variance)
        loc, var = infer_prototypes(statistics, infer_center(statistics, variances), variances)
        within, latent_size = variances.within[0], loc.shape[-1]
        return cls(
            Gaussians(loc[0] / within.sqrt(), (var[0] / within).expand_as(loc[0])),
            within.sqrt(),
            float(prior.compute_likelihood_power(latent_size)),
            min(float(prior.dimensions), latent_size),
        )

    def compute_logits(self, prototypes: Gaussians, points: Tensor) -> Tensor:
        """Return the tempered log predictive density [n, point] of `points` under each of n `prototypes`."""
        predictive = Gaussians(prototypes.loc, 1 + prototypes.var)
        return self.likelihood_power * compute_pairwise_log_density(predictive, points, self.prototypes.loc)


def find_near_duplicates(model: ConjugateModel, points: Tensor, support_points: Tensor) -> Tensor:
    """Return a mask [point] of the `points` that nearly equal an earlier one, or one of `support_points`.

    The squared distance of two independent images of a class is about a scaled χ² variable, whose degrees of
    freedom are the effective dimensions. A pair below its quantile `_DUPLICATE_QUANTILE` is not independent.
    """
    from scipy.special import gammaincinv  # slow to import, and not needed for prediction

    points, support_points = points.double(), support_points.double()
    to_support, to_earlier = [], []
    for start in range(0, len(points), _CHUNK_SIZE):
        chunk = points[start : start + _CHUNK_SIZE]
        to_support.append(torch.cdist(chunk, support_points).amin(1))
        distances = torch.cdist(chunk, points[: start + _CHUNK_SIZE])
        to_earlier.append((distances + torch.full_like(distances, torch.inf).triu(start)).amin(1))
    squared_to_support, squared_to_earlier = torch.cat(to_support).square(), torch.cat(to_earlier).square()
    # One image per class leaves the within-class variance to the prior, which may be far too large.
    scale = 2.0 * points.shape[1]
    if len(observed := squared_to_support[squared_to_support > _ROUNDING_TOLERANCE * scale]):
        scale = min(scale, float(observed.median()))
    shape = min(model.dimensions, _MAX_DUPLICATE_DIMENSIONS) / 2
    quantile = max(gammaincinv(shape, _DUPLICATE_QUANTILE) / shape, _ROUNDING_TOLERANCE)
    # A point's own distance to the support set is the better scale in a class that is tighter than most.
    local_scales = squared_to_support.clamp(max=scale)
    return (squared_to_support < quantile * scale) | (squared_to_earlier < quantile * local_scales)


def infer_pool_labels(model: ConjugateModel, points: Tensor, logits: Tensor) -> Tensor:
    """Return the posterior [class, point] of the labels of `points`, given the support set and all `points`.

    This is collapsed mean-field inference: the prototypes and the class proportions are integrated out, given
    the soft labels of the other points. It starts from the learner's `logits` [class, point].
    """
    prior, label_probs = model.prototypes, logits.softmax(0)
    offsets = logits - model.compute_logits(prior, points)
    for _ in range(_MEAN_FIELD_ITERATIONS):
        counts = label_probs.sum(1, keepdim=True)
        var = (prior.var.reciprocal() + counts).reciprocal()
        loc = var * (prior.loc / prior.var + label_probs @ points)
        # Removing a member from its class scales its residual and the predictive variance by 1 / (1 - var).
        leverage = var.clamp(max=_MAX_LEVERAGE)
        log_jacobian = model.likelihood_power * (-leverage).log1p().sum(1, keepdim=True)
        as_member = model.compute_logits(Gaussians(loc, -leverage), points) + log_jacobian
        leave_one_out = model.compute_logits(Gaussians(loc, var), points).lerp(as_member, label_probs)
        log_proportions = (counts - label_probs + _CLASS_PSEUDO_COUNT).log()
        label_probs = (offsets + leave_one_out + log_proportions).softmax(0)
    return label_probs


class BrierTerms(NamedTuple):
    """The expected Brier score of each target, as a function of the logit of one class.

    Each field is [class, target]. `other_*` refer to the predictive conditioned on excluding that class.
    """

    log_odds: Tensor
    label_probs: Tensor
    other_agreement: Tensor
    """The inner product of the conditional predictive with the label's posterior."""
    other_squared_norm: Tensor

    @classmethod
    def from_logits(cls, logits: Tensor, label_probs: Tensor) -> Self:
        """Return the terms for the predictive's `logits` and the labels' posterior `label_probs`."""
        log_probs = logits.log_softmax(0)
        probs = log_probs.exp()
        remainder, products, squares = 1 - probs, probs * label_probs, probs.square()
        # For the top class the differences below cancel, so its terms are summed over the other classes.
        is_top = torch.arange(len(logits), device=logits.device)[:, None] == logits.argmax(0)
        other_log_probs = log_probs.masked_fill(is_top, -torch.inf)
        other_probs = other_log_probs.softmax(0)
        return cls(
            log_probs - other_log_probs.logsumexp(0).where(is_top, remainder.log()),
            label_probs,
            (other_probs * label_probs).sum(0).where(is_top, (products.sum(0) - products) / remainder),
            other_probs.square().sum(0).where(is_top, (squares.sum(0) - squares) / remainder.square()),
        )

    def compute_reductions(self, classes: Tensor, shifts: Tensor) -> Tensor:
        """Return the decrease [n] of the total score if `shifts` [n, target] are added to `classes` [n]."""
        log_odds, label_probs, agreement, squared_norm = (values[classes] for values in self)
        before, after = log_odds.sigmoid(), (log_odds + shifts).sigmoid()
        # The score is p² − 2 p label_probs + (1 − p)² squared_norm − 2 (1 − p) agreement, up to a constant.
        slope = (before + after) * (1 + squared_norm) - 2 * (label_probs + squared_norm - agreement)
        return ((before - after) * slope).sum(1)


def select_batch(model: ConjugateModel, points: Tensor, log_probs: Tensor, count: int) -> list[int]:
    """Select the `count` images whose labels are expected to improve the pool's predictions most.

    Each selection conditions on the earlier ones, with their most probable labels.

    Args:
        model: The conjugate model of the labelled images.
        points: The pool's embeddings [point, latent], in units of `model.within_std`. The leading ones are
            the targets, on which the score is summed.
        log_probs: The learner's predictions [point, class].
        count: The number of images, at most that of `points`.

    Returns:
        Indices of `points`, in the order of selection.
    """
    logits = log_probs.T.clamp(min=-1 / torch.finfo(points.dtype).eps)
    label_probs = infer_pool_labels(model, points, logits)
    weights, labels = label_probs.T.topk(_LABELS_PER_CANDIDATE)
    weights = weights / weights.sum(1, keepdim=True)
    targets = points[: max(_MIN_TARGET_COUNT, _TARGETS_PER_CLASS * len(logits))]
    logits, label_probs = logits[:, : len(targets)].clone(), label_probs[:, : len(targets)]
    prototypes = Gaussians(*(values.clone() for values in model.prototypes))
    gaussian_logits = model.compute_logits(prototypes, targets)
    indices = torch.arange(len(points), device=points.device)

    def condition_on_labels(candidates: Tensor, classes: Tensor) -> tuple[Gaussians, Tensor]:
        """Return the updated prototype [n, latent], and the shifts [n, target] of its class's logit."""
        current = Gaussians(*(values[classes] for values in prototypes))
        updated = current.times(Gaussians(points[candidates], points.new_ones(())))
        return updated, model.compute_logits(updated, targets) - gaussian_logits[classes]

    def compute_gains(terms: BrierTerms, candidates: Tensor) -> Tensor:
        repeated, classes = candidates.repeat_interleave(_LABELS_PER_CANDIDATE), labels[candidates].flatten()
        # A candidate's effect on its own prediction does not generalize.
        shifts = condition_on_labels(repeated, classes)[1] * (repeated[:, None] != indices[: len(targets)])
        return (
            terms.compute_reductions(classes, shifts).view(len(candidates), -1) * weights[candidates]
        ).sum(1)

    gains, candidates, selected = points.new_empty(len(points)), indices, []
    for _ in range(count):
        terms = BrierTerms.from_logits(logits, label_probs)
        for chunk in candidates.split(_CHUNK_SIZE):
            gains[chunk] = compute_gains(terms, chunk)
        best = candidates[gains[candidates].argmax()][None]
        selected.append(int(best))
        label = labels[best, 0]
        (prototypes.loc[label], prototypes.var[label]), shifts = condition_on_labels(best, label)
        gaussian_logits[label] += shifts
        logits[label] += shifts * (best != indices[: len(targets)])
        # Lazy greedy: rescore only the best candidates of the updated class, and the best of the others.
        gains[best] = -torch.inf
        ranked = gains.argsort(descending=True)[: len(points) - len(selected)]
        is_in_class = labels[ranked, 0] == label
        candidates = torch.cat(
            [ranked[is_in_class][:_RESCORED_IN_CLASS], ranked[~is_in_class][:_RESCORED_ELSEWHERE]]
        )
    return selected
