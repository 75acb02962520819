"""Counter-based random number generation."""

import torch
from scipy import stats

from ppl_meta.utils.random import sample_normal, sample_uniform


def test_samples_match_distribution_and_are_uncorrelated():
    keys = torch.arange(20_000)  # neighbouring keys are the hardest case
    assert stats.kstest(sample_uniform(keys, (2,)).flatten(), "uniform").pvalue > 0.001
    samples = sample_normal(keys, (4,))
    assert stats.kstest(samples.flatten(), "norm").pvalue > 0.001
    assert (torch.corrcoef(torch.cat([samples[1:], samples[:-1]], 1).T) - torch.eye(8)).abs().max() < 0.03
