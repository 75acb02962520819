import pytest
import torch
from scipy import stats

from ppl_meta.evaluation.intervals import bootstrap_statistic, estimate_ece_difference, pool_reliability_bins
from ppl_meta.utils.metrics import ReliabilityBins, compute_reliability_bins
from tests.helpers import create_generator


def test_bootstrap_resamples_whole_episodes():
    per_episode = torch.randn(400, 1, generator=create_generator(0))
    result = bootstrap_statistic(torch.mean, per_episode.expand(400, 50))
    assert result["high"] - result["low"] == pytest.approx(2 * 1.96 / 20, rel=0.2)


def simulate_reliability_bins(episode_count, inverse_temperatures):
    """Return bins [episode, bin] for each of `inverse_temperatures`. The model at 1 is exactly calibrated."""
    generator = create_generator(0)
    separation = (2 + 0.5 * torch.randn(episode_count, 1, 1, generator=generator)).abs()
    labels = torch.randint(5, (episode_count, 25), generator=generator)
    noise = torch.randn(episode_count, 25, 5, generator=generator)
    logits = separation * (noise + separation * torch.nn.functional.one_hot(labels, 5)).double()
    return [
        compute_reliability_bins((scale * logits).log_softmax(-1), labels) for scale in inverse_temperatures
    ]


@pytest.mark.parametrize(
    ("inverse_temperatures", "max_half_width"), [((1, 1.1), 0.035), ((1, 1.5), 0.045), ((1.5, 1.6), 0.008)]
)
def test_paired_ece_interval_covers_population_difference(inverse_temperatures, max_half_width):
    """The first two cases differ in bias. The last is narrow only if the episodes are paired."""
    populations = simulate_reliability_bins(4000, inverse_temperatures)
    first_ece, second_ece = (float(pool_reliability_bins(*bins).ece) for bins in populations)
    estimates = [
        estimate_ece_difference(
            *([ReliabilityBins(*(column[indices] for column in bins))] for bins in populations)
        )
        for indices in torch.randint(4000, (200, 100), generator=create_generator(1))
    ]
    values, half_widths = torch.tensor([[estimate.value, estimate.ci95] for estimate in estimates]).T
    assert ((values - (first_ece - second_ece)).abs() <= half_widths).double().mean() >= 0.94
    assert half_widths.mean() < max_half_width


def test_ece_difference_pairs_equal_seeds():
    all_bins = simulate_reliability_bins(50, (1.5, 2, 3, 1.6, 2.2, 3.1))
    eces = torch.stack([pool_reliability_bins(*bins).ece for bins in all_bins])
    estimate = estimate_ece_difference(all_bins[:3], all_bins[:2:-1], [0, 1, 2], [2, 1, 0])
    low, high = stats.ttest_rel(eces[:3], eces[3:]).confidence_interval()
    assert (estimate.value, estimate.seed_ci95) == pytest.approx(((low + high) / 2, (high - low) / 2))
