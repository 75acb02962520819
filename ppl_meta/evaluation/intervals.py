"""95% intervals of statistics that are not means. Only episodes are independent, so they are the samples."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from ppl_meta.evaluation.seed_intervals import Mean, compute_seed_ci95, difference
from ppl_meta.utils.metrics import ReliabilityBins

BOOTSTRAP_RESAMPLE_COUNT = 200

Estimate = dict[str, float]
"""A "value", with the "low" and "high" ends of its interval."""


def _run_bootstrap(statistic: Callable[..., Any], *per_episode: Tensor) -> Any:
    def compute_on_resample(indices: np.ndarray) -> float:
        return float(statistic(*(values[torch.from_numpy(indices)] for values in per_episode)))

    with warnings.catch_warnings():  # a statistic can be constant across resamples
        warnings.simplefilter("ignore", stats.DegenerateDataWarning)
        return stats.bootstrap(
            (np.arange(len(per_episode[0])),),
            compute_on_resample,
            n_resamples=BOOTSTRAP_RESAMPLE_COUNT,
            vectorized=False,
            method="percentile",
            random_state=np.random.default_rng(0),
        )


def bootstrap_statistic(statistic: Callable[..., Any], *per_episode: Tensor) -> Estimate:
    """Return `statistic(*per_episode)` with its percentile bootstrap interval."""
    low, high = _run_bootstrap(statistic, *per_episode).confidence_interval
    return {"value": float(statistic(*per_episode)), "low": float(low), "high": float(high)}


def bootstrap_mean(values: Tensor) -> Estimate:
    """Return the mean of `values` [episode, query] with its percentile bootstrap interval."""
    return bootstrap_statistic(torch.mean, values.double().mean(1))


def estimate_center_and_scale(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return the median and half the central 68% range of `draws` [draw, ...].

    They equal the mean and standard deviation of a Gaussian, and also exist for heavy tails.
    """
    low, center, high = torch.from_numpy(np.quantile(draws.numpy(), stats.norm.cdf([-1, 0, 1]), axis=0))
    return center, (high - low) / 2


def pool_reliability_bins(*columns: Tensor) -> ReliabilityBins:
    """Sum the `columns` [episode, bin] of a `ReliabilityBins` over episodes."""
    return ReliabilityBins(*(column.sum(0) for column in columns))


def estimate_calibration_error(bins: ReliabilityBins, use_max_norm: bool = False) -> Estimate:
    """Return the ECE of `bins` [episode, bin], or their MCE if `use_max_norm` is set, with a 95% interval.

    Both are norms of the per-bin gaps. Noise inflates a norm, so a percentile interval can lie entirely above
    the estimate. By the triangle inequality the estimation error is at most the norm of the noise, so the
    half-width is the 95th percentile of that norm under resampling.
    """

    def compute_gaps(*columns: Tensor) -> Tensor:
        count, confidence, hits = pool_reliability_bins(*columns)
        return (hits - confidence) / (count.clamp(min=1) if use_max_norm else count.sum())

    def compute_norm(values: Tensor) -> float:
        return float(values.norm(math.inf if use_max_norm else 1))

    observed_gaps = compute_gaps(*bins)
    noise = _run_bootstrap(
        lambda *columns: compute_norm(compute_gaps(*columns) - observed_gaps), *bins
    ).bootstrap_distribution
    value, half_width = compute_norm(observed_gaps), float(np.quantile(noise, 0.95))
    return {"value": value, "low": max(0.0, value - half_width), "high": min(1.0, value + half_width)}


def estimate_ece_over_seeds(bins_by_seed: Sequence[ReliabilityBins]) -> Mean:
    """Return the mean ECE of `bins_by_seed`, each of shape [episode, bin], with its 95% intervals."""
    estimates = list(map(estimate_calibration_error, bins_by_seed))
    values, highs = torch.tensor([[item["value"], item["high"]] for item in estimates], dtype=torch.float64).T
    return Mean(float(values.mean()), float((highs - values).mean()), compute_seed_ci95(values))


def _linearize_ece(bins_by_seed: Sequence[ReliabilityBins]) -> tuple[Tensor, Tensor]:
    """Return scores [seed, episode] whose mean over episodes is the ECE, and the bias [bin] of its terms."""
    gaps = torch.stack([(bins.hits - bins.confidence) / bins.count.sum(1).mean() for bins in bins_by_seed])
    mean, standard_error = gaps.mean(1), gaps.std(1) / math.sqrt(gaps.shape[1])
    z_score = (mean.abs() / standard_error).nan_to_num().clamp(max=30)
    # E|g + noise| − |g| for Gaussian noise. At g = 0, where it is largest, evaluating it at the observed gap
    # gives √2 − 1 times the true value on average.
    density = (-z_score.square() / 2).exp() / math.sqrt(2 * math.pi)
    bias = 2 * standard_error * (density - z_score * torch.special.ndtr(-z_score)) / (math.sqrt(2) - 1)
    return (gaps * mean.sign()[:, None]).sum(-1), bias.mean(0)


def estimate_ece_difference(
    bins_by_seed: Sequence[ReliabilityBins],
    reference_bins_by_seed: Sequence[ReliabilityBins],
    seeds: Sequence[int] = (),
    reference_seeds: Sequence[int] = (),
) -> Mean:
    """Return the difference between two ECEs on the same episodes, with its paired 95% intervals.

    With the sign of each bin's gap fixed, the ECE is a mean over episodes, so `difference` applies. Noise
    inflates the better calibrated model's ECE more, so the interval is widened by the sum over bins of the
    absolute difference in bias. A percentile bootstrap ignores that bias, and undercovers severely.

    Args:
        bins_by_seed: For each training seed, the reliability bins of shape [episode, bin].
        reference_bins_by_seed: The same for the reference model.
        seeds: The seed of each item of `bins_by_seed`, as in `difference`.
        reference_seeds: The seed of each item of `reference_bins_by_seed`.
    """
    scores, bias = _linearize_ece(bins_by_seed)
    reference_scores, reference_bias = _linearize_ece(reference_bins_by_seed)
    estimate = difference(scores, reference_scores, seeds, reference_seeds)
    return estimate._replace(episode_ci95=estimate.episode_ci95 + float((bias - reference_bias).abs().sum()))
