"""The evidence against closed forms and quadrature, with inaccurate guides."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from evidence_ranking import anneal_horseshoe, integrate_horseshoe
from scipy import special, stats

import ppl_meta as pm
from ppl_meta.diagnostics import FrozenTasks
from ppl_meta.diagnostics.marginal_likelihood import (
    estimate_elbo,
    estimate_log_evidence,
    get_evidence_skip_reason,
)
from tests.diagnostics.trained_model import IMAGES_BY_CLASS

TASKS, WAYS, SHOTS, NOISE = 4, 3, 2, 0.5


def create_gaussian_tasks(latent, prior, guide, likelihood=None, between=None):
    """Return frozen tasks and their features [task, class, shot, latent]."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(TASKS, WAYS, 1, latent))
    features = (features + rng.normal(0, NOISE**0.5, (TASKS, WAYS, SHOTS, latent))).astype(np.float32)
    learner = pm.PrototypeLearner(
        prior=prior,
        guide=guide,
        likelihood=likelihood or pm.Generative(),
        embedding=pm.IdentityEmbedding(NOISE),
        inner=pm.InnerLoop(0),
        standardise=between is not None,
    ).build((latent, 1, 1))
    if between:
        learner.head.standardisation.between.fill_(between)
    labels = torch.arange(WAYS).repeat_interleave(SHOTS).expand(TASKS, -1)
    posterior = learner.adapt(torch.from_numpy(features).reshape(TASKS, -1, latent, 1, 1), labels)
    return FrozenTasks.of(posterior), features.astype(float)


def compute_gaussian_evidence(features, task_variance, class_variance):
    """Return the exact log-evidence [task]. Each dimension of a task is one multivariate normal."""
    same_class = np.kron(np.eye(WAYS), np.ones((SHOTS, SHOTS)))
    normal = stats.multivariate_normal(
        cov=task_variance + class_variance * same_class + NOISE * np.eye(WAYS * SHOTS)
    )
    return normal.logpdf(features.reshape(TASKS, WAYS * SHOTS, -1).swapaxes(1, 2)).sum(-1)


def assert_evidence_close(estimate, expected, max_error):
    assert estimate.mean_error < max_error
    assert float(estimate.log_evidence.mean()) == pytest.approx(
        expected.mean(), abs=3 * estimate.mean_error + 1e-3
    )


def test_exact_guide_gives_evidence_in_unstandardized_units():
    tasks, features = create_gaussian_tasks(200, pm.GaussianPrior(), pm.ConjugateGuide(), between=4.0)
    estimate = estimate_log_evidence(tasks)
    assert estimate.log_evidence.numpy() == pytest.approx(compute_gaussian_evidence(features, 0, 4.0))
    assert estimate.mean_error < 1e-6 and torch.allclose(estimate_elbo(tasks), estimate.log_evidence)


@pytest.mark.parametrize(
    "guide", [pm.FlowGuide(pm.HarmonicGuide()), pm.PointMassGuide()], ids=["flow", "point-mass"]
)
def test_evidence_of_high_dimensional_hierarchical_model(guide):
    tasks, features = create_gaussian_tasks(200, pm.HierarchicalPrior(scale=0.5), guide)
    estimate, expected = estimate_log_evidence(tasks), compute_gaussian_evidence(features, 0.25, 1.0)
    assert_evidence_close(estimate, expected, max_error=0.6)
    assert (
        estimate_elbo(tasks).numpy() < expected - 30
    ).all()  # importance sampling from the guide would fail


def test_student_t_evidence_matches_quadrature():
    tasks, features = create_gaussian_tasks(100, pm.StudentTPrior(df=3), pm.HarmonicGuide())
    grid = np.linspace(-9, 9, 181)
    joint = stats.norm(grid, NOISE**0.5).logpdf(features[..., None]).sum(2) + stats.t(3).logpdf(grid)
    assert_evidence_close(
        estimate_log_evidence(tasks), (special.logsumexp(joint, -1) + np.log(0.1)).sum((1, 2)), max_error=0.4
    )


class UnknownScale(pm.Prior):
    def forward(self, support):
        scale = pyro.sample("scale", dist.LogNormal(support.loc.new_zeros(()), 0.5))
        return dist.Normal(support.loc.new_zeros(support.loc.shape[-1]), scale[..., None]).to_event(1)

    def guide(self, support):
        return self(support)


def test_evidence_with_uninferred_constrained_latent_matches_quadrature():
    tasks, features = create_gaussian_tasks(20, UnknownScale(), pm.ConjugateGuide())
    grid = np.linspace(-2, 2, 101)
    joint = [
        compute_gaussian_evidence(features, 0, np.exp(2 * log_scale)) + stats.norm(0, 0.5).logpdf(log_scale)
        for log_scale in grid
    ]
    assert_evidence_close(
        estimate_log_evidence(tasks), special.logsumexp(joint, 0) + np.log(0.04), max_error=0.3
    )


def test_horseshoe_evidence_is_within_its_error_of_quadrature():
    vectors = np.random.default_rng(0).normal(size=(TASKS, WAYS, SHOTS, 30))
    estimate, expected = anneal_horseshoe(vectors, NOISE), integrate_horseshoe(vectors, NOISE)
    assert abs(float(estimate.log_evidence.mean()) - expected.mean()) < estimate.mean_error < 1


def test_mixture_evidence_matches_enumeration():
    tasks, features = create_gaussian_tasks(50, pm.MixturePrior(components=2), pm.HarmonicGuide())
    normal = stats.multivariate_normal(cov=1 + NOISE * np.eye(SHOTS))
    centers = tasks.weights["program.prior.loc"].numpy()
    log_joints = [
        normal.logpdf((features - center).swapaxes(2, 3)).sum(-1) + np.log(0.5) for center in centers
    ]
    assert_evidence_close(
        estimate_log_evidence(tasks), special.logsumexp(log_joints, 0).sum(1), max_error=0.2
    )


def test_evidence_requires_a_density_of_the_embeddings():
    def get_skip_reason(prior, guide, likelihood=None):
        return get_evidence_skip_reason(create_gaussian_tasks(4, prior, guide, likelihood)[0])

    assert "labels alone" in get_skip_reason(pm.GaussianPrior(), pm.ConjugateGuide(), pm.Sampled())
    assert "twice" in get_skip_reason(pm.SetNetworkPrior(), pm.ConjugateGuide())
    assert get_skip_reason(pm.WishartPrior(), pm.ConjugateGuide(), pm.ClassCovariance()) is None


def test_exact_and_annealed_evidence_use_the_trained_model(trained_tasks, narrow_tasks, trained_scales):
    marginal = stats.multivariate_normal(
        cov=trained_scales[0] ** 2 + trained_scales[1] ** 2 * np.eye(IMAGES_BY_CLASS.shape[1])
    )
    expected = marginal.logpdf(IMAGES_BY_CLASS.transpose(0, 2, 1)).sum()
    assert estimate_log_evidence(trained_tasks).log_evidence.item() == pytest.approx(expected, abs=1e-3)
    assert estimate_log_evidence(narrow_tasks).log_evidence.item() == pytest.approx(expected, abs=0.3)


def test_evidence_matches_the_matrix_t_marginal(two_covariance_reference):
    tasks, expected, _ = two_covariance_reference
    actual = estimate_log_evidence(tasks.only(torch.zeros(16, dtype=torch.long))).log_evidence
    assert actual.logsumexp(0).item() - np.log(16) == pytest.approx(expected, abs=0.3)
