"""Learners, tasks and predictions that several diagnostics tests share."""

from dataclasses import replace

import torch

import ppl_meta as pm
from ppl_meta import diagnostics
from ppl_meta.training.methods import create_learner_from_settings
from tests.helpers import TOY_IMAGE_SHAPE, build_float64_learner, create_generator, create_toy_split

UNEQUAL_LABELS = torch.tensor([0, 0, 0, 1, 2, 2])
LATENT_SIZE = 4
SKIPPED = {"not_applicable": "It was not run."}


def sample_predictions(sharpness=1.0, episodes=200, seed=0):
    """Return log-probabilities and labels, calibrated at `sharpness` 1. Episodes vary in difficulty."""
    rng = create_generator(seed)
    logits = (
        4 * torch.rand(episodes, 1, 1, generator=rng) * torch.randn(episodes, 25, 5, generator=rng).double()
    )
    labels = torch.multinomial(logits.softmax(-1).flatten(0, 1), 1, generator=rng).view(episodes, 25)
    return (sharpness * logits).log_softmax(-1), labels


def create_bayesian_learner(**parts):
    exact = {"prior": pm.StandardNormalPrior(), "guide": pm.ConjugateGuide(), "likelihood": pm.Generative()}
    return build_float64_learner(**exact | parts, inner=pm.InnerLoop(0))


class PerturbedGuide(pm.ConjugateGuide):
    """The conjugate guide, with its standard deviation times `scale` and its mean off by `shift` of them."""

    def __init__(self, scale: float = 1.0, shift: float = 0.0):
        super().__init__()
        self.scale, self.shift = scale, shift

    def forward(self, support, prior):
        exact = super().forward(support, prior)
        return pm.Gaussians(
            exact.mean + self.shift * exact.stddev, self.scale**2 * exact.variance
        ).distribution()


def create_conjugate_learner(guide=None, **parts):
    exact = {"prior": pm.StandardNormalPrior(2), "likelihood": pm.Generative(), "inner": pm.InnerLoop(0)}
    return pm.PrototypeLearner(
        pm.Conv4(4), guide=guide or PerturbedGuide(), embedding=pm.GaussianEmbedding(2), **exact | parts
    ).build(TOY_IMAGE_SHAPE)


def sample_tasks(learner, shots=3, tasks=4):
    return diagnostics.FrozenTasks.sample(learner, create_toy_split(counts=(12,) * 6), 3, shots, tasks)


def create_learner_by_names(**settings):
    settings = {"encoder": {"width": 4}, "embedding": {"latent": 2}} | settings
    return create_learner_from_settings(settings)[0].build(TOY_IMAGE_SHAPE)


def adapt_two_covariance(features, labels=UNEQUAL_LABELS, **prior):
    learner = pm.PrototypeLearner(pm.Features(False), prior=pm.TwoCovariancePrior(**prior))
    return learner.adapt(features, labels)


def sample_normal_features(size, row_count=6):
    return torch.randn(row_count, size, generator=create_generator(0))


def create_synthetic_tasks(prior, guide=None, likelihood=None, shots=3, noise=0.1):
    """Return tasks with N(0, 1) prototypes, whose embeddings have the `noise` that the model assumes."""
    parts = prior, guide or pm.ConjugateGuide(), likelihood or pm.Generative()
    learner = pm.PrototypeLearner(
        pm.Conv4(4), *parts, embedding=pm.GaussianEmbedding(LATENT_SIZE), inner=pm.InnerLoop(0)
    ).build(TOY_IMAGE_SHAPE)
    tasks, rng = diagnostics.FrozenTasks.sample(learner, create_toy_split(), 4, shots), create_generator(0)
    prototypes, scatter = (
        torch.randn(8, 4, count, LATENT_SIZE, generator=rng).double() for count in (1, shots)
    )
    return replace_support(tasks, loc=prototypes + noise * scatter, var=torch.full_like(scatter, noise**2))


def replace_support(tasks, **changes):
    return replace(tasks, support=tasks.support._replace(**changes))
