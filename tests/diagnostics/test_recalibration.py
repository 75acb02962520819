import pytest

from ppl_meta import diagnostics
from tests.diagnostics.factories import sample_predictions


@pytest.mark.parametrize("coverage", [0.8, 0.95])
def test_conformal_sets_reach_nominal_coverage_when_overconfident(coverage):
    def compute_coverage(seed):
        recalibration = diagnostics.Recalibration.fit(*sample_predictions(3, 400, seed), coverage)
        log_probs, labels = sample_predictions(3, 400, seed + 100)
        return diagnostics.conformal_check(log_probs, labels, recalibration)["coverage"]["value"]

    assert coverage - 0.003 < sum(map(compute_coverage, range(12))) / 12 < coverage + 0.015


def test_too_few_episodes_give_full_sets():
    log_probs, labels = sample_predictions(episodes=10)
    assert diagnostics.Recalibration.fit(log_probs, labels, 0.95).sets(log_probs.exp()).all()
