"""The posterior predictive is that of the model, however the model is written."""

from dataclasses import replace

import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_meta as pm
from tests.helpers import build_vector_learner
from tests.inference.helpers import (
    CONVERGED_GUIDE,
    NOISE_VARIANCE,
    SHORT_GUIDE,
    compute_exact_predictions,
    create_standard_normal,
    create_task,
    decentered_model,
    image_plate_model,
    nested_plate_model,
    predict_queries,
    scale_mixture_model,
)


def class_summary_model(support):
    with pyro.plate("tasks", support.tasks, dim=-2), pyro.plate("classes", support.ways, dim=-1):
        loc, var = support.product()
        pyro.sample(
            "means",
            dist.Normal(pyro.sample("z", create_standard_normal(support)), var.sqrt()).to_event(1),
            obs=loc,
        )


def multivariate_model(support):
    with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, dim=-2):
        z = pyro.sample("z", create_standard_normal(support))
        with pyro.plate("shots", support.shots, dim=-1):
            scale_tril = NOISE_VARIANCE**0.5 * torch.eye(z.shape[-1]).to(z)
            pyro.sample("x", dist.MultivariateNormal(z, scale_tril=scale_tril), obs=support.loc)


def factor_model(support):
    with pyro.plate("tasks", support.tasks, dim=-2), pyro.plate("classes", support.ways, dim=-1):
        z = pyro.sample("z", create_standard_normal(support))
        pyro.factor(
            "x",
            support.class_sum(dist.Normal(z.unsqueeze(-2), NOISE_VARIANCE**0.5).log_prob(support.loc)).sum(
                -1
            ),
        )


def dimension_plate_model(support):
    tasks, classes = pyro.plate("tasks", support.tasks, dim=-4), pyro.plate("classes", support.ways, dim=-3)
    with tasks, classes, pyro.plate("dimensions", support.loc.shape[-1], dim=-1):
        z = pyro.sample("z", dist.Normal(support.loc.new_zeros(()), 1.0))
        with pyro.plate("shots", support.shots, dim=-2):
            pyro.sample("x", dist.Normal(z, support.var.sqrt()), obs=support.loc)


@pytest.mark.parametrize(
    "model",
    [
        nested_plate_model,
        image_plate_model,
        class_summary_model,
        multivariate_model,
        factor_model,
        decentered_model,
    ],
)
def test_unguided_gaussian_model_predicts_exactly_in_48_dimensions(model):
    expected = compute_exact_predictions(48)
    assert expected.max(-1).values.min() < 0.9999
    torch.testing.assert_close(predict_queries(48, program=pm.PyroPair(model)), expected, rtol=0, atol=0.01)


def test_plate_over_dimensions_predicts_exactly():
    actual = predict_queries(program=pm.PyroPair(dimension_plate_model), draws=2048)
    torch.testing.assert_close(actual, compute_exact_predictions(), rtol=0, atol=0.02)


@pytest.mark.parametrize(
    "parts",
    [
        {"guide": pm.ConjugateGuide(), "likelihood": pm.Generative()},
        {"guide": pm.LowRankGuide(rank=1), "likelihood": pm.Generative()},
        {"guide": pm.ConjugateGuide(), "likelihood": pm.Generative(), "prior": pm.HierarchicalPrior()},
        {"guide": pm.ConjugateGuide(), "likelihood": pm.Sampled()},
        {"guide": pm.HarmonicGuide(), "likelihood": pm.PlugIn()},
        {"guide": SHORT_GUIDE, "likelihood": pm.SemiSupervised()},
    ],
    ids=lambda parts: type(parts["likelihood"]).__name__,
)
def test_analytic_predictive_matches_monte_carlo(parts):
    images, labels, queries = create_task()
    learner = build_vector_learner(3, NOISE_VARIANCE, **{"prior": pm.GaussianPrior()} | parts, draws=4096)
    analytic, program = learner.adapt(images, labels).predict(queries), learner.head.program
    assert program.structure.predictive_strategy == "closed form"
    program.structure = replace(program.structure, predictive_strategy="padding")
    torch.testing.assert_close(learner.adapt(images, labels).predict(queries), analytic, rtol=0, atol=0.02)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"prior": pm.HorseshoePrior(1)}, {"prior": pm.HorseshoePrior(0.01)}),
        ({"likelihood": pm.NormalGamma(1)}, {"likelihood": pm.NormalGamma(100)}),
        ({"likelihood": pm.Mislabelled(0.01)}, {"likelihood": pm.Mislabelled(0.3)}),
        ({"likelihood": pm.SeveralPrototypes(spread=0.1)}, {"likelihood": pm.SeveralPrototypes(spread=2)}),
        ({"likelihood": pm.SeveralPrototypes(3, 3, 1)}, {"likelihood": pm.SeveralPrototypes(3, 3, 100)}),
    ],
)
def test_prediction_depends_on_latent_prior(first, second):
    actual, other = (
        predict_queries(guide=pm.AutomaticGuide(test_steps=8), **parts) for parts in (first, second)
    )
    assert (actual - other).abs().max() > 0.02


def test_per_query_continuous_latent_is_marginalized():
    actual = predict_queries(program=pm.PyroPair(scale_mixture_model, CONVERGED_GUIDE), draws=4096)
    torch.testing.assert_close(
        actual, predict_queries(likelihood=pm.StudentT(4), guide=CONVERGED_GUIDE), rtol=0, atol=0.04
    )
