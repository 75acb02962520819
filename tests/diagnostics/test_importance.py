import numpy as np
import pytest
import torch

import ppl_meta as pm
from ppl_meta import diagnostics
from ppl_meta.diagnostics import FrozenTasks
from tests.diagnostics.factories import (
    UNEQUAL_LABELS,
    PerturbedGuide,
    adapt_two_covariance,
    create_conjugate_learner,
    sample_normal_features,
    sample_tasks,
)
from tests.diagnostics.trained_model import DIMENSION, SHOTS, WAYS, compute_posterior


@pytest.mark.parametrize(
    "parts",
    [{}, {"prior": pm.HierarchicalPrior()}, {"prior": pm.WishartPrior(), "likelihood": pm.ClassCovariance()}],
)
def test_exact_guide_has_constant_ratios_and_no_gap(parts):
    tasks = sample_tasks(create_conjugate_learner(pm.ConjugateGuide(), **parts))
    result = diagnostics.importance_check(tasks, 500)
    assert result["exact"] and result["pareto_k"] is None and result["ess"] == pytest.approx(500)
    assert ("not_applicable" in result["per_class"]) == isinstance(parts.get("prior"), pm.HierarchicalPrior)
    assert diagnostics.amortization_gap(tasks)["gap"] == 0


def test_pareto_k_accepts_accurate_guide_and_rejects_narrow_guide():
    near, narrow = (
        diagnostics.importance_check(sample_tasks(create_conjugate_learner(PerturbedGuide(scale))))
        for scale in (1.05, 0.3)
    )
    assert near["pareto_k"] < 0.3 and near["ess"] > 1800 and not near["exact"]
    assert narrow["pareto_k"] > 0.7 and narrow["per_class"]["pareto_k"] > 0.7 and narrow["ess"] < 200


def test_amortization_gap_equals_kl_to_posterior():
    scale, shift = 0.5, 1.5
    result = diagnostics.amortization_gap(
        sample_tasks(create_conjugate_learner(PerturbedGuide(scale, shift)))
    )
    per_dimension = (scale**2 + shift**2 - 1) / 2 - torch.tensor(scale).log().item()
    assert result["gap"] == pytest.approx(3 * 2 * per_dimension, rel=0.03) and result["converged"]


def test_contraction_matches_the_closed_form():
    batches = [sample_tasks(create_conjugate_learner(), shots) for shots in (1, 4)]
    expected = [
        1 - float((tasks.support.product().var / (tasks.support.product().var + 4)).median())
        for tasks in batches
    ]
    assert diagnostics.contraction(batches, 1000)["contraction"] == pytest.approx(expected, abs=0.03)


def test_inner_elbo_increases_under_svi():
    learner = create_conjugate_learner(
        pm.SemiAmortizedGuide(PerturbedGuide(shift=3)),
        inner=pm.InnerLoop(4, rate=2.0),
        objective=pm.Elbo(200),
    )
    elbo = diagnostics.inner_objective(sample_tasks(learner))["elbo"]
    assert len(elbo) == 5 and elbo == sorted(elbo)


def test_guide_quality_uses_the_trained_posterior(trained_tasks, narrow_tasks, trained_scales):
    assert diagnostics.importance_check(trained_tasks, 100)["exact"]
    assert not diagnostics.importance_check(narrow_tasks, 100)["exact"]
    divergence = WAYS * DIMENSION * (np.log(2) + (0.25 - 1) / 2)
    assert diagnostics.amortization_gap(narrow_tasks, 60)["gap"] == pytest.approx(divergence, abs=0.3)
    expected = 1 - (compute_posterior(trained_scales, 0, SHOTS)[1] / trained_scales[0]) ** 2
    assert diagnostics.contraction([trained_tasks], 2000)["contraction"] == pytest.approx(
        [expected], abs=0.03
    )


def test_guide_is_exact_given_the_scales_only_for_isotropic_variances():
    posterior = adapt_two_covariance(sample_normal_features(8), df_per_feature=1.0)
    assert diagnostics.importance_check(FrozenTasks.of(posterior), 50)["exact"]
    with torch.no_grad():
        posterior.learner.head.embedding.bias.copy_(torch.linspace(-2, 2, 8))
    tasks = FrozenTasks.of(posterior.learner.adapt(sample_normal_features(8), UNEQUAL_LABELS))
    assert not diagnostics.importance_check(tasks, 50)["exact"]
