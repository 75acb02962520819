import numpy as np
import pyro
import pytest

import ppl_meta as pm
from ppl_meta import diagnostics
from ppl_meta.diagnostics.nuts import sample_nuts
from tests.diagnostics.factories import PerturbedGuide, create_conjugate_learner, sample_tasks
from tests.diagnostics.trained_model import IMAGES_BY_CLASS, SHOTS, compute_posterior


@pytest.mark.parametrize(
    ("guide", "verdict"), [(PerturbedGuide(), "agrees"), (PerturbedGuide(0.6, 1), "too narrow")]
)
def test_nuts_recovers_conjugate_posterior_from_any_guide(guide, verdict):
    tasks = sample_tasks(create_conjugate_learner(guide))
    result = diagnostics.nuts_check(tasks, chains=2, warm_up=30, draws=180)
    exact = pm.ConjugateGuide()(tasks.support, pm.StandardNormalPrior(2)(tasks.support))
    standardized = (result.arrays["draws"] - exact.mean[0]) / exact.stddev[0]
    assert standardized.mean(0).abs().max() < 0.2 and (standardized.std(0) - 1).abs().max() < 0.2
    assert result["verdict"] == verdict and result["ess_min"] > 200 and result["divergences"] == 0


def test_nuts_samples_the_trained_posterior(trained_tasks, trained_scales):
    result = diagnostics.nuts_check(trained_tasks, chains=2, warm_up=30, draws=150)
    loc, std = compute_posterior(trained_scales, IMAGES_BY_CLASS.sum(1), SHOTS)
    standardized = (result.arrays["draws"].numpy() - loc) / std
    assert np.abs(standardized.mean(0)).max() < 0.3
    assert standardized.std() == pytest.approx(1, abs=0.1)
    assert not pyro.get_param_store().keys() & {"prior_scale", "noise_scale"}


@pytest.mark.slow
def test_nuts_matches_the_marginal_posterior_of_the_scales(two_covariance_reference):
    tasks, _, expected = two_covariance_reference
    latents, _ = sample_nuts(tasks, 4, 30, 60)
    actual = latents["log_scales"].flatten(1).mean(0).numpy()
    np.testing.assert_array_less(abs(actual - expected), [0.25, 0.25, 0.7])
