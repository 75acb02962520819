"""The ranks and intervals of a sweep's variants."""

import math

import pytest
import torch
from scipy import stats

import ppl_meta as pm
from ppl_meta.studies import difference, mean_over_seeds


def test_variants_are_ranked_by_evidence_and_refused_variant_is_last(grid_sweep):
    rows, _ = grid_sweep
    assert [row["rank"] for row in rows] == [1, 2, 3, None]
    evidences = [row["log_evidence"] for row in rows[:3]]
    assert evidences == sorted(evidences, reverse=True)
    assert len(set(evidences)) == 2  # the guide does not affect the evidence
    assert rows[3]["settings"] == {"prior": "student-t", "guide": "conjugate"}
    assert rows[3]["accuracy"] is None
    assert "diagonal Gaussian" in rows[3]["refused"]


def test_intervals_include_episode_and_seed_variance(grid_sweep):
    best = grid_sweep[0][0]
    runs = map(pm.load_run, best["runs"])
    nll = torch.stack([pm.evaluate(run.learner, run.dataset.val, 4, raw=True).episode_nll for run in runs])
    seed_ci95 = stats.t.ppf(0.975, 1) * stats.sem(nll.mean(1))
    expected = float(nll.mean()), math.hypot(1.96 * stats.sem(nll.mean(0)), seed_ci95)
    assert seed_ci95 > 0
    assert (best["nll"], best["nll_ci95"]) == pytest.approx(expected, rel=1e-3)


def test_constant_difference_has_zero_width_only_if_seeds_match():
    reference = torch.tensor([[0.5, 0.7, 0.6], [0.8, 1.0, 0.9]], dtype=torch.float64)
    paired = difference(reference.flip(0) + 0.0016, reference, [1, 0], [0, 1])
    assert paired.value == pytest.approx(0.0016)
    assert paired.ci95 < 1e-9
    unpaired = difference(reference + 0.0016, reference, [2, 3], [0, 1])
    assert unpaired.seed_ci95 == pytest.approx(stats.t.ppf(0.975, 2) * 0.3 / 2**0.5)
    assert mean_over_seeds(reference[:1]).seed_ci95 is None
