import pytest
import torch
from scipy import stats

import ppl_meta as pm
from ppl_meta import diagnostics
from ppl_meta.diagnostics.sbc import RANK_COUNT, assess_rank_uniformity
from tests.diagnostics.factories import PerturbedGuide, create_conjugate_learner, sample_tasks
from tests.helpers import create_generator


@pytest.mark.parametrize(("scale", "verdict"), [(1, "calibrated"), (0.7, "too narrow"), (1.5, "too wide")])
def test_sbc_coverage_matches_guide_scale(scale, verdict):
    result = diagnostics.simulation_based_calibration(
        sample_tasks(create_conjugate_learner(PerturbedGuide(scale))), 1000
    )
    assert (result["joint"]["verdict"] == "uniform") == (scale == 1)
    assert result["verdict"] == verdict
    assert result["coverage_90"] == pytest.approx(2 * stats.norm.cdf(1.645 * scale) - 1, abs=0.02)


def test_sbc_refits_local_parameters_to_each_simulation():
    def compute_coverage(steps):
        inner = pm.InnerLoop(steps, rate=2.0)
        learner = create_conjugate_learner(
            pm.SemiAmortizedGuide(PerturbedGuide(0.3)), inner=inner, objective=pm.Elbo(32)
        )
        return diagnostics.simulation_based_calibration(sample_tasks(learner), 50)["coverage_90"]

    assert compute_coverage(1) < 0.6 and compute_coverage(25) > 0.85


def compute_normal_ranks(values):
    return (RANK_COUNT * torch.special.ndtr(values)).long().clamp(max=RANK_COUNT - 1)


def test_correlated_uniform_ranks_pass():
    noise = torch.randn(100, 200, 11, generator=create_generator(0))
    verdicts = [
        assess_rank_uniformity(compute_normal_ranks(0.8 * item[:, :1] + 0.6 * item[:, 1:]))["verdict"]
        for item in noise
    ]
    assert verdicts.count("calibrated") >= 97


def test_nonuniform_ranks_fail_despite_nominal_coverage():
    noise = torch.randn(200, 30, generator=create_generator(0))
    asymmetric = compute_normal_ranks(noise).where(
        (compute_normal_ranks(noise) < 5) | (compute_normal_ranks(noise) > 49),
        99 - compute_normal_ranks(noise),
    )
    one_shifted = compute_normal_ranks(noise + (torch.arange(30) == 0))
    for ranks in (asymmetric, one_shifted):
        result = assess_rank_uniformity(ranks)
        assert result["coverage_90"] == pytest.approx(0.9, abs=0.02) and result["verdict"] == "off centre"


def test_simulation_based_calibration_uses_the_trained_model(trained_tasks, narrow_tasks):
    for batch, width in ((trained_tasks, 1.0), (narrow_tasks, 0.5)):
        expected = 2 * stats.norm.cdf(width * stats.norm.ppf(0.95)) - 1
        coverage = diagnostics.simulation_based_calibration(batch)["coverage_90"]
        assert coverage == pytest.approx(expected, abs=0.04)
