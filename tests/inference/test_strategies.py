"""A predictive strategy is selected only if it is valid for the model."""

import logging

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import autoguide

import ppl_meta as pm
from tests.helpers import build_vector_learner
from tests.inference.helpers import (
    compute_exact_predictions,
    create_standard_normal,
    exact_guide,
    image_plate_model,
    nested_plate_model,
    predict_queries,
)


def create_noise_level_model(log_level):
    def model(support):
        with pyro.plate("all", support.tasks, dim=-2):
            level = pyro.sample("level", dist.LogNormal(support.loc.new_full((), log_level), 0.01))
        image_plate_model(support, level[..., None])

    return model


@pytest.mark.parametrize("likelihood", [None, pm.Generative()])
def test_latent_noise_level_overrides_closed_form(likelihood, caplog):
    caplog.set_level(logging.INFO, "ppl_meta")
    sharp, baseline, diffuse = (
        predict_queries(program=pm.PyroPair(create_noise_level_model(level), exact_guide, likelihood))
        for level in (-1, 0, 5)
    )
    torch.testing.assert_close(baseline, compute_exact_predictions(), rtol=0, atol=0.01)
    assert (diffuse - 1 / 3).abs().max() < 0.01 < 0.1 < (sharp - baseline).abs().max()
    assert ("so the model itself predicts" in caplog.text) == (likelihood is not None)


def test_parameter_initialized_to_one_disables_closed_form():
    def model(support):
        image_plate_model(support, pyro.param("noise", support.loc.new_ones(())))

    def get_strategy(model):
        return build_vector_learner(
            3, program=pm.PyroPair(model, exact_guide, pm.Generative())
        ).head.program.structure.predictive_strategy

    assert (get_strategy(image_plate_model), get_strategy(model)) == ("closed form", "padding")


def task_summary_model(support):
    with pyro.plate("tasks", support.tasks, dim=-2):
        z = pyro.sample("z", create_standard_normal(support))
        pyro.factor("x", -(support.task_mean(support.loc) - z).square().sum(-1))


def dependent_images_model(support):
    with pyro.plate("tasks", support.tasks, dim=-2), pyro.plate("classes", support.ways, dim=-1):
        squares = (
            support.loc - pyro.sample("prototypes", create_standard_normal(support)).unsqueeze(-2)
        ).square()
        pyro.factor("x", -((2 + support.counts / 2) * support.class_sum(squares).log1p()).sum(-1))


def unmasked_statistic_model(support):
    nested_plate_model(support._replace(loc=support.loc - support.loc.mean((1, 2), keepdim=True)))


def class_loop_model(support):
    for index in range(support.ways):
        with pyro.plate(f"tasks {index}", support.tasks, dim=-2):
            pyro.sample(f"z {index}", create_standard_normal(support))


def poisson_latent_model(support):
    with pyro.plate("all", support.tasks, dim=-2):
        count = pyro.sample("count", dist.Poisson(3.0))
    image_plate_model(support, 1 + count[..., None])


@pytest.mark.parametrize(
    ("model", "guide", "reason"),
    [
        (task_summary_model, None, "no way to score a query"),
        (dependent_images_model, None, "no way to score a query"),
        (unmasked_statistic_model, None, "no way to score a query"),
        (class_loop_model, None, "in place of a loop"),
        (poisson_latent_model, None, "cannot infer 'count'"),
        (nested_plate_model, exact_guide, "draws 'prototypes', which is not one of the model's latents: z"),
        (nested_plate_model, autoguide.AutoIAFNormal(nested_plate_model), "each task needs its own"),
    ],
)
def test_unsupported_program_raises_incompatible_error(model, guide, reason):
    with pytest.raises(pm.IncompatibleError, match=reason):
        build_vector_learner(3, program=pm.PyroPair(model, guide))
