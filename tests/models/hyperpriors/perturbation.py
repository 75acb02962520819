"""Learners with a perturbed hyperprior, and labels with unequal class sizes."""

import torch

from tests.helpers import create_generator

LABELS = torch.tensor([0, 1, 1, 1, 2, 2])


def build_perturbed(learner, shape):
    """Build `learner` in float64 and perturb its hyperprior, whose initial output may be zero."""
    learner, rng = learner.build(shape, ways=4).double(), create_generator(1)
    for weight in learner.hyperprior.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=rng)
    return learner
