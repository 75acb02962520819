"""Posterior predictive checks: statistics of real support sets against those of model replicates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_meta.diagnostics.findings import Finding, create_skipped_finding
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from ppl_meta.structures.gaussians import Support

RATIO_TOLERANCE = 1.2
"""A statistic within this factor of the replicates' median is "close", even outside their range."""
VERDICT_AS_EXPECTED, VERDICT_CLOSE = "as expected", "close"
WITHIN_CLASS_STATISTIC, BETWEEN_CLASS_STATISTIC, LABEL_AGREEMENT_STATISTIC = (
    "spread within classes",
    "spread between classes",
    "share of likeliest labels",
)
_QUANTILE_LEVELS, _EPSILON = (0.005, 0.5, 0.995), 1e-30


def _compute_residuals(support: Support) -> Tensor:
    """Return the deviations [..., task, class, shot, latent] from the class means, with 0 for padding."""
    return (support.loc - support.class_mean(support.loc).unsqueeze(-2)).where(support.mask[..., None], 0)


def _compute_within_class_std(support: Support) -> Tensor:
    degrees_of_freedom = (support.counts - 1).sum((1, 2)).clamp(min=1) * support.loc.shape[-1]
    return (_compute_residuals(support).square().sum((-3, -2, -1)) / degrees_of_freedom).sqrt()


def _compute_between_class_std(support: Support) -> Tensor:
    return support.class_mean(support.loc).var(-2).mean(-1).sqrt()


def _compute_kurtosis(support: Support) -> Tensor:
    squares = _compute_residuals(support).square().flatten(-3, -2)
    squares = squares / squares.sum(-2, keepdim=True).clamp(min=_EPSILON)  # normalize per dimension
    return squares.square().sum(-2).mean(-1) * support.counts.sum((1, 2))


def _compute_residual_correlation(support: Support) -> Tensor:
    directions = F.normalize(_compute_residuals(support).flatten(-3, -2), dim=-1)
    labels = torch.arange(support.mask.shape[1]).repeat_interleave(support.mask.shape[2])
    is_valid = (support.mask & (support.counts > 1)).flatten(1)
    pair_mask = (labels[:, None] != labels) & is_valid[..., None] & is_valid[:, None]
    return (
        ((directions @ directions.mT).square() * pair_mask).sum((-2, -1)) / pair_mask.sum((1, 2)).clamp(min=1)
    ).sqrt()


class _Statistic(NamedTuple):
    compute_per_task: Callable[[Support], Tensor]
    description: str


_POSTERIOR_STATISTICS = {
    WITHIN_CLASS_STATISTIC: _Statistic(
        _compute_within_class_std, "The standard deviation of embeddings around their class's mean."
    ),
    "kurtosis": _Statistic(
        _compute_kurtosis, "The kurtosis of the within-class residuals. Outliers increase it."
    ),
    "correlation": _Statistic(
        _compute_residual_correlation,
        "The root mean square cosine between residuals. Correlated dimensions increase it.",
    ),
}
# A posterior fits the classes' means by construction, so only new classes can test the prior.
_PRIOR_STATISTICS = {
    BETWEEN_CLASS_STATISTIC: _Statistic(
        _compute_between_class_std,
        "The standard deviation of the class means, with replicates from the prior.",
    )
}


def _compare_with_replicates(observed: Tensor, replicated: Tensor, description: str) -> dict[str, Any]:
    """Compare the scalar statistic `observed` with its `replicated` values [draw]."""
    replicated, observed_value = replicated.nan_to_num(1 / _EPSILON, 1 / _EPSILON), float(observed)
    low, expected, high = replicated.quantile(replicated.new_tensor(_QUANTILE_LEVELS)).tolist()
    ratio = max(observed_value, _EPSILON) / max(expected, _EPSILON)
    outside_verdict = (
        VERDICT_CLOSE if 1 / RATIO_TOLERANCE < ratio < RATIO_TOLERANCE else "higher" if ratio > 1 else "lower"
    )
    verdict = VERDICT_AS_EXPECTED if low <= observed_value <= high else outside_verdict
    numbers = {"observed": observed_value, "expected": expected, "low": low, "high": high, "ratio": ratio}
    return numbers | {"verdict": verdict, "meaning": description}


def _check_embedding_statistics(tasks: FrozenTasks, replicates: int, from_prior: bool) -> dict[str, Any]:
    support, statistics = tasks.support, _PRIOR_STATISTICS if from_prior else _POSTERIOR_STATISTICS
    if tasks.observes_embeddings:  # a model may observe them rescaled
        support = support._replace(loc=tasks.observed_site["value"].reshape(support.loc.shape))

    def compute_statistics(loc: Tensor) -> Tensor:
        """Return [statistic, draw]: medians over tasks, which are robust to a heavy-tailed prior."""
        by_task = [statistic.compute_per_task(support._replace(loc=loc)) for statistic in statistics.values()]
        return torch.stack(by_task).quantile(0.5, -1)

    parts = []
    for size, start in tasks.in_chunks(replicates):
        if (replicated := tasks.replicated_embeddings(size, start, from_prior)) is None:
            return {}
        parts.append(compute_statistics(replicated))
    rows = zip(statistics.items(), compute_statistics(support.loc[None]), torch.cat(parts, 1), strict=True)
    return {
        name: _compare_with_replicates(observed, replicated, statistic.description)
        for (name, statistic), observed, replicated in rows
    }


def _check_label_statistics(tasks: FrozenTasks, replicates: int) -> dict[str, Any]:
    support = tasks.support
    predicted, mask = tasks.classify(support.images).argmax(-1), support.mask.flatten(1)
    sampled_labels = torch.cat(
        [tasks.replicates(tasks.latents(*chunk), chunk[1]) for chunk in tasks.in_chunks(replicates)]
    )
    observed, replicated = (
        (labels == predicted)[..., mask].double().mean(-1) for labels in (support.labels, sampled_labels)
    )
    return {
        LABEL_AGREEMENT_STATISTIC: _compare_with_replicates(
            observed, replicated, "The fraction of support labels equal to the predicted class."
        )
    }


def predictive_check(tasks: FrozenTasks, replicates: int = 200) -> Finding:
    """Run a posterior predictive check of what the model observes: the embeddings, or else the labels.

    Args:
        tasks: The real support sets. More shots give the check more power.
        replicates: The number of replicated support sets per task.

    Returns:
        A finding whose "statistics" each have the "observed" and "expected" values, the replicates' 99% range
        and a "verdict".
    """
    support = tasks.support
    if tasks.observes_labels:
        statistics = _check_label_statistics(tasks, replicates)
    elif support.shots < 2:
        return create_skipped_finding("Within-class statistics need at least two shots.")
    elif not (statistics := _check_embedding_statistics(tasks, replicates, from_prior=False)):
        return create_skipped_finding("The model has no site from which to draw a support set.")
    elif not tasks.prior_reads_support:
        statistics = _check_embedding_statistics(tasks, replicates, from_prior=True) | statistics
    observed = "labels" if tasks.observes_labels else "embeddings"
    sizes = {"tasks": support.tasks, "shots": support.shots, "replicates": replicates}
    return Finding({"of": observed, **sizes, "statistics": statistics})
