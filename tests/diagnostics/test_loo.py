from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special, stats

import ppl_meta as pm
from ppl_meta import diagnostics
from tests.diagnostics.factories import create_conjugate_learner, sample_tasks
from tests.diagnostics.trained_model import IMAGES, IMAGES_BY_CLASS, LABELS, SHOTS, compute_posterior


def test_psis_and_refit_loo_match_closed_form():
    tasks = sample_tasks(create_conjugate_learner(), shots=8, tasks=1)
    support, densities = tasks.support, []
    for index in range(24):
        mask = (torch.arange(24) != index).view(1, 3, 8)
        posterior = pm.ConjugateGuide()(support._replace(mask=mask), pm.StandardNormalPrior(2)(support))
        scale = (posterior.variance[0] + support.images.var[0, index]).sqrt()
        densities.append(stats.norm(posterior.mean[0], scale).logpdf(support.images.loc[0, index]).sum(-1))
    densities, true_class = (
        torch.stack(list(map(torch.tensor, densities))),
        (torch.arange(24), support.labels[0]),
    )
    psis = diagnostics.psis_loo(tasks, 4000)
    assert (
        psis["elpd"] == pytest.approx(float(densities[true_class].sum()), abs=0.2)
        and psis["unreliable_share"] == 0
    )
    assert diagnostics.refit_loo(tasks)["nll"] == pytest.approx(
        -float(densities.log_softmax(-1)[true_class].mean())
    )


def test_wishart_psis_loo_matches_closed_form():
    learner = create_conjugate_learner(
        pm.ConjugateGuide(), prior=pm.WishartPrior(), likelihood=pm.ClassCovariance()
    )
    tasks = sample_tasks(learner, shots=8, tasks=1)
    support, expected = tasks.support, 0.0
    for shot in range(8):
        left_out_tasks = replace(
            tasks, support=support._replace(mask=support.mask & (torch.arange(8) != shot))
        )
        expected += float(
            left_out_tasks.guide_trace(1)
            .nodes["prototypes"]["fn"]
            .compute_log_predictive(support.loc[:, :, shot])
            .sum()
        )
    assert diagnostics.psis_loo(tasks, 4000)["elpd"] == pytest.approx(expected, abs=0.2)


def compute_left_out_log_densities(trained_scales):
    """Return log p(image | its class's other images), of shape [class, shot]."""
    loc, std = compute_posterior(
        trained_scales, IMAGES_BY_CLASS.sum(1, keepdims=True) - IMAGES_BY_CLASS, SHOTS - 1
    )
    return stats.norm(loc, np.hypot(std, trained_scales[1])).logpdf(IMAGES_BY_CLASS).sum(-1)


def test_leave_one_out_uses_the_trained_model(trained_tasks, trained_scales):
    own_class = compute_left_out_log_densities(trained_scales)
    assert diagnostics.psis_loo(trained_tasks)["elpd"] == pytest.approx(own_class.sum(), abs=0.5)
    loc, std = compute_posterior(trained_scales, IMAGES_BY_CLASS.sum(1), SHOTS)
    logits = stats.norm(loc, np.hypot(std, trained_scales[1])).logpdf(IMAGES[:, None]).sum(-1)
    logits[range(len(LABELS)), LABELS] = own_class.ravel()
    expected = (special.logsumexp(logits, -1) - own_class.ravel()).mean()
    assert diagnostics.refit_loo(trained_tasks)["nll"] == pytest.approx(expected, abs=0.01)
