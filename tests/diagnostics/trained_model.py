"""A conjugate model with `pyro.param`s, to test that every check uses their trained values."""

import numpy as np
import pyro
import pyro.distributions as dist
from pyro.distributions import constraints

import ppl_meta as pm

DIMENSION, WAYS, SHOTS = 2, 3, 4
LABELS = np.repeat(range(WAYS), SHOTS)
INITIAL_PRIOR_SCALE, INITIAL_NOISE_SCALE = 0.1, 3.0  # the data have 1.0 and 0.7


def get_scales(support):
    return (
        pyro.param(name, support.loc.new_full((), initial), constraints.positive)
        for name, initial in (("prior_scale", INITIAL_PRIOR_SCALE), ("noise_scale", INITIAL_NOISE_SCALE))
    )


def trained_model(support):
    prior_scale, noise_scale = get_scales(support)
    with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, dim=-2):
        prior = dist.Normal(support.loc.new_zeros(DIMENSION), prior_scale).to_event(1)
        prototypes = pyro.sample("prototypes", prior)
        with pyro.plate("shots", support.shots, dim=-1):
            pyro.sample("embeddings", dist.Normal(prototypes, noise_scale).to_event(1), obs=support.loc)


def create_guide(width):
    def guide(support):
        prior_scale, noise_scale = get_scales(support)
        variance = 1 / (prior_scale**-2 + support.counts / noise_scale**2)
        loc = variance * support.class_sum(support.loc) / noise_scale**2
        with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, dim=-2):
            posterior = dist.Normal(loc[:, :, None], width * variance[:, :, None].sqrt())
            pyro.sample("prototypes", posterior.to_event(1))

    return guide


def sample_features(class_count, rows_per_class):
    rng, labels = np.random.default_rng(0), np.repeat(range(class_count), rows_per_class)
    features = rng.normal(size=(class_count, DIMENSION))[labels] + 0.7 * rng.normal(
        size=(len(labels), DIMENSION)
    )
    return features.astype("f4"), labels


IMAGES = sample_features(WAYS, SHOTS)[0]
IMAGES_BY_CLASS = IMAGES.reshape(WAYS, SHOTS, DIMENSION).astype(float)


def create_learner(guide):
    return pm.PrototypeLearner(
        program=pm.PyroPair(trained_model, guide),
        embedding=pm.IdentityEmbedding(1.0, learn=False),
        inner=pm.InnerLoop(0),
        outer=pm.OuterObjective(support_elbo=100),
    )


def compute_posterior(trained_scales, total, count):
    variance = 1 / (trained_scales[0] ** -2 + count / trained_scales[1] ** 2)
    return variance * total / trained_scales[1] ** 2, np.sqrt(variance)
