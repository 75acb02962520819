"""A Gaussian mean is integrated out of the fit and of the prediction, but only where that is exact."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppl_meta as pm
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from ppl_meta.inference.autoguide import bind_fitted_autoguide, fit_autoguide
from ppl_meta.inference.predictive import create_predictive
from tests.helpers import build_vector_learner
from tests.inference.helpers import NOISE_VARIANCE, create_standard_normal, create_task, predict_queries


def create_program(compute_scale):
    def model(support):
        with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, dim=-2):
            z = pyro.sample("z", create_standard_normal(support))
            with pyro.plate("shots", support.shots, dim=-1):
                pyro.sample("x", dist.Normal(z, compute_scale(support, z)).to_event(1), obs=support.loc)

    return pm.PyroPair(model)


@pytest.mark.parametrize(
    ("compute_scale", "reads_support"),
    [
        (lambda support, z: 1 + z.square(), False),
        (lambda support, z: 1 + support.loc.square(), False),
        (lambda support, z: (support.var + 1).sqrt(), False),
        (lambda support, z: support.counts[..., None].sqrt(), True),
        (lambda support, z: support.class_mean(support.loc.square()).unsqueeze(2).sqrt(), True),
    ],
    ids=["latent", "image", "affine-variance", "class-size", "class-statistic"],
)
def test_scale_that_reads_other_values_disables_integration(compute_scale, reads_support):
    structure = build_vector_learner(3, program=create_program(compute_scale)).head.program.structure
    assert (structure.gaussian_site, structure.conjugate_site) == (None, None)
    assert not structure.has_sufficient_product and structure.scores_read_support == reads_support


@pytest.mark.parametrize(
    ("compute_scale", "variance"),
    [(lambda support, z: 2 * support.var.sqrt(), 4 * NOISE_VARIANCE), (lambda support, z: 0.5, 0.25)],
    ids=["proportional", "constant"],
)
def test_density_matches_closed_form_for_unequal_classes(compute_scale, variance):
    images, labels, queries = create_task()
    learner = build_vector_learner(3, NOISE_VARIANCE, program=create_program(compute_scale))
    learner.head.program.automatic.test_steps = 15
    tasks = FrozenTasks.of(learner.adapt(images, labels))
    embedded = pm.Gaussians(queries[None], torch.full_like(queries[None], NOISE_VARIANCE))
    actual = tasks.running(
        lambda: create_predictive(tasks.program, tasks.support, tasks.keys, 4).compute_log_densities(embedded)
    )
    var = 1 / (1 + np.bincount(labels)[:, None] / variance)
    loc = var * (np.eye(3)[labels].T @ images.numpy()) / variance
    expected = stats.norm(loc, np.sqrt(var + variance)).logpdf(queries[:, None]).sum(-1)
    np.testing.assert_allclose(actual[0], expected, atol=1e-3)


def test_integrated_prediction_matches_sampled_prediction():
    images, labels, queries = create_task()
    learner = build_vector_learner(3, NOISE_VARIANCE, likelihood=pm.NormalGamma(1), draws=2048)
    tasks = FrozenTasks.of(learner.adapt(images, labels))
    embedded = pm.Gaussians(queries[None], 0.5 + queries[None].square())  # a variance for each query
    integrated = tasks.classify(embedded).exp()
    tasks.program.inference_version = 1  # samples the prototypes from the same fit
    sampled = tasks.classify(embedded).exp()
    assert 0 < (integrated - sampled).abs().max() < 0.01


def test_fit_to_class_products_equals_fit_to_images():
    learner = build_vector_learner(3, NOISE_VARIANCE, prior=pm.HorseshoePrior(), guide=pm.AutomaticGuide())
    tasks, program = FrozenTasks.of(learner.adapt(*create_task()[:2])), learner.head.program
    assert program.structure.has_sufficient_product and program.structure.conjugate_site == "prototypes"
    arguments = program, tasks.support, tasks.keys
    actual = tasks.running(lambda: bind_fitted_autoguide(*arguments).autoguide_state)
    torch.testing.assert_close(actual.offsets, tasks.running(lambda: fit_autoguide(*arguments)[0]).offsets)


def test_marginalized_loss_equals_negative_elbo():
    parts = {"prior": pm.HorseshoePrior(), "guide": pm.AutomaticGuide(test_steps=1, particles=4000)}
    learner = build_vector_learner(3, NOISE_VARIANCE, **parts)
    tasks, program = FrozenTasks.of(learner.adapt(*create_task()[:2])), learner.head.program

    def compute_initial_loss(version):
        program.inference_version = version
        return float(tasks.running(lambda: fit_autoguide(program, tasks.support, tasks.keys))[1][0])

    assert compute_initial_loss(2) == pytest.approx(compute_initial_loss(1), abs=0.1)


def test_prediction_is_independent_of_chunk_size(monkeypatch):
    parts = {"likelihood": pm.NormalGamma(per_class=True), "guide": pm.AutomaticGuide(test_steps=1)}
    expected = predict_queries(**parts)
    monkeypatch.setattr("ppl_meta.inference.predictive._MIXTURE_CHUNK_NUMEL", 100)
    torch.testing.assert_close(predict_queries(**parts), expected)
