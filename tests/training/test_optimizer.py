"""Learners with no trainable parameter, or whose loss uses none, can be trained and swept."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_meta as pm

DIMENSION = 4


@pytest.fixture(scope="module")
def dataset():
    rng, labels = np.random.default_rng(0), np.repeat(range(60), 12)
    features = rng.normal(size=(60, DIMENSION))[labels] + 0.5 * rng.normal(size=(len(labels), DIMENSION))
    return pm.dataset_from_features(features.astype("f4"), labels)


def observe_with_noise(support, noise_scale):
    with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, dim=-2):
        prototypes = pyro.sample("prototypes", dist.Normal(support.loc.new_zeros(DIMENSION), 1.0).to_event(1))
        with pyro.plate("shots", support.shots, dim=-1):
            pyro.sample("embeddings", dist.Normal(prototypes, noise_scale).to_event(1), obs=support.loc)


def true_model(support):
    observe_with_noise(support, 0.5)


def wide_model(support):
    observe_with_noise(support, 3.0)


@pytest.mark.parametrize("learn", [False, True], ids=["no weights", "unread weights"])
def test_sweep_ranks_models_without_parameters(learn, dataset):
    automatic = pm.AutomaticGuide(steps=0, test_steps=0)
    programs = {model.__name__: pm.PyroPair(model, automatic=automatic) for model in (wide_model, true_model)}
    settings = {
        "embedding": pm.IdentityEmbedding(1.0, learn=learn),
        "iterations": 2,
        "validation_episodes": 2,
    }
    rows = pm.sweep(None, {"program": programs}, dataset=dataset, settings=settings, episodes=10).rows
    evidence = {row["settings"]["program"]: row["log_evidence"] for row in rows}
    assert evidence["true_model"] > evidence["wide_model"] + 2


@pytest.mark.parametrize("settings", [{"optimiser": "adam", "execution": "traced"}, {"optimiser": "sgd"}])
def test_meta_train_without_parameters_stores_and_resumes_a_run(settings, dataset, tmp_path):
    def make_learner():
        parts = {
            "prior": pm.StandardNormalPrior(),
            "guide": pm.ConjugateGuide(),
            "likelihood": pm.Generative(),
        }
        return pm.PrototypeLearner(
            embedding=pm.IdentityEmbedding(0.25, learn=False), inner=pm.InnerLoop(0), **parts
        )

    settings = settings | {"queries": 2, "validation_episodes": 2, "progress": False}
    pm.meta_train(make_learner(), dataset, tmp_path, iterations=2, **settings)
    run = pm.meta_train(make_learner(), dataset, tmp_path, resume=True, iterations=3, **settings)
    assert (run.history[-1]["iteration"], run.history[-1]["skipped"]) == (3, 0)
    images = torch.eye(DIMENSION)
    actual, expected = (
        learner.adapt(images, range(DIMENSION)).raw().predict(images)
        for learner in (pm.load_run(tmp_path).learner, make_learner())
    )
    torch.testing.assert_close(actual, expected)
