"""95% intervals of a score that varies between test episodes and between training seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy import stats
from torch import Tensor

from ppl_meta.utils.metrics import compute_ci95_half_width


class Mean(NamedTuple):
    """A mean, with the half-width of its 95% interval for each source of variance."""

    value: float
    """The mean over seeds and episodes."""
    episode_ci95: float
    """The half-width due to the sampling of episodes."""
    seed_ci95: float | None
    """The half-width due to the training seed, or None if there is only one seed."""

    @property
    def ci95(self) -> float:
        """The combined half-width: Banerjee's root sum of squares, which is conservative with few seeds."""
        return math.hypot(self.episode_ci95, self.seed_ci95 or 0)


def compute_t_half_width(values: Tensor) -> float:
    """Return the half-width of Student's 95% interval for the mean of independent `values`."""
    return float(stats.t.ppf(0.975, len(values) - 1) * values.std() / math.sqrt(len(values)))


def compute_seed_ci95(by_seed: Tensor) -> float | None:
    """Return the 95% half-width of the mean of `by_seed` [seed], or None for a single seed."""
    return compute_t_half_width(by_seed) if len(by_seed) > 1 else None


def mean_over_seeds(scores: Tensor) -> Mean:
    """Return the mean and 95% intervals of `scores` [seed, episode], where all seeds share the episodes."""
    return Mean(
        float(scores.mean()), compute_ci95_half_width(scores.mean(0)), compute_seed_ci95(scores.mean(1))
    )


def difference(
    scores: Tensor, reference: Tensor, seeds: Sequence[int] = (), reference_seeds: Sequence[int] = ()
) -> Mean:
    """Return the mean of `scores - reference`, paired by episode, with its 95% intervals.

    Runs with the same seed share their initial weights and batches, so equal sets of seeds are paired too.
    Otherwise the interval over seeds is Welch's.

    Args:
        scores: Per-episode scores, of shape [seed, episode].
        reference: The baseline's scores on the same episodes, of shape [seed, episode].
        seeds: The seed of each row of `scores`. By default, rows are paired by index.
        reference_seeds: The seed of each row of `reference`.
    """
    if sorted(seeds) == sorted(reference_seeds):
        order = [list(reference_seeds).index(seed) for seed in seeds]
        return mean_over_seeds(scores - (reference[order] if order else reference))
    result = mean_over_seeds((scores.mean(0) - reference.mean(0))[None])
    if min(len(scores), len(reference)) < 2:
        return result
    seed_means = scores.mean(1), reference.mean(1)
    if not any(means.std() for means in seed_means):
        return result._replace(seed_ci95=0.0)
    low, high = stats.ttest_ind(*seed_means, equal_var=False).confidence_interval()
    return result._replace(seed_ci95=float(high - low) / 2)
