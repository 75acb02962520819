"""A Gaussian task with an exact posterior, and Pyro models of it."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam
from scipy import special, stats

import ppl_meta as pm
from tests.helpers import build_vector_learner, create_generator

LABELS, NOISE_VARIANCE = [0, 0, 0, 1, 1, 2], 1.5


SHORT_GUIDE = pm.AutomaticGuide(steps=1, test_steps=2, particles=4)


CONVERGED_GUIDE = pm.AutomaticGuide(test_steps=40, particles=128)


def create_task(latent=3, seed=0):
    rng = create_generator(seed)
    centres = torch.randn(3, latent, generator=rng).double()
    images, queries = (
        centres[rows] + NOISE_VARIANCE**0.5 * torch.randn(len(rows), latent, generator=rng)
        for rows in (LABELS, [0, 1, 2] * 3)
    )
    return images, LABELS, queries if latent < 10 else queries / 20 + images.mean(0)  # avoids saturation


def predict_queries(latent=3, **parts):
    images, labels, queries = create_task(latent)
    return build_vector_learner(latent, NOISE_VARIANCE, **parts).adapt(images, labels).predict(queries)


def compute_exact_predictions(latent=3):
    images, labels, queries = (np.asarray(part) for part in create_task(latent))
    var = np.array([1 / (1 + (labels == c).sum() / NOISE_VARIANCE) for c in range(3)])
    loc = np.array([var[c] * images[labels == c].sum(0) / NOISE_VARIANCE for c in range(3)])
    return torch.tensor(
        special.softmax(
            stats.norm(loc, np.sqrt(var + NOISE_VARIANCE)[:, None]).logpdf(queries[:, None]).sum(-1), -1
        )
    )


def create_standard_normal(support):
    return dist.Normal(torch.zeros_like(support.loc[0, 0, 0]), 1.0).to_event(1)


def nested_plate_model(support):
    with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, dim=-2):
        z = pyro.sample("z", create_standard_normal(support))
        with pyro.plate("shots", support.shots, dim=-1):
            pyro.sample("x", dist.Normal(z, support.var.sqrt()).to_event(1), obs=support.loc)


def image_plate_model(support, noise=1.0):
    with pyro.plate("tasks", support.tasks, dim=-2):
        with pyro.plate("classes", support.ways, dim=-1):
            z = pyro.sample("prototypes", create_standard_normal(support))
        with pyro.plate("images", support.ways * support.shots, dim=-1):
            images = dist.Normal(pm.for_each_shot(z, support), noise * support.images.var.sqrt())
            pyro.sample("x", images.to_event(1), obs=support.images.loc)


@poutine.reparam(config={"z": LocScaleReparam(0.0)})
def decentered_model(support):
    with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, dim=-2):
        z = pyro.sample("z", dist.Normal(torch.full_like(support.loc[0, 0, 0], 5.0), 2.0).to_event(1))
        with pyro.plate("shots", support.shots, dim=-1):
            pyro.sample("x", dist.Normal((z - 5) / 2, support.var.sqrt()).to_event(1), obs=support.loc)


def exact_guide(support):
    loc, var = pm.Gaussians(0, 1).times(support.product())
    with pyro.plate("tasks", support.tasks, dim=-2), pyro.plate("classes", support.ways, dim=-1):
        pyro.sample("prototypes", dist.Normal(loc, var.sqrt()).to_event(1))


def nested_discrete_model(support):
    ones = torch.ones_like(support.loc[0, 0, 0, :1])
    with pyro.plate("tasks", support.tasks, dim=-3):
        is_wide = pyro.sample("wide", dist.Bernoulli(0.3 * ones[0]))
        with pyro.plate("classes", support.ways, dim=-2):
            component = pyro.sample("kind", dist.Categorical(torch.cat([ones, 2 * ones, 3 * ones])))
            z = pyro.sample(
                "z",
                dist.Normal(component[..., None] * torch.ones_like(support.loc[0, 0, 0]) - 1, 1).to_event(1),
            )
            with pyro.plate("shots", support.shots, dim=-1), poutine.mask(mask=support.mask):
                is_outlier = pyro.sample("stray", dist.Bernoulli(0.2 * ones[0]))
                scale = (1 + is_wide) * (1 + component / 2) * (1 + 2 * is_outlier)
                pyro.sample("x", dist.Normal(z, scale[..., None]).to_event(1), obs=support.loc)


def scale_mixture_model(support):
    with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, dim=-2):
        z = pyro.sample("z", create_standard_normal(support))
        with pyro.plate("shots", support.shots, dim=-1):
            precision = pyro.sample("precision", dist.Gamma(support.loc.new_full((), 2), 2))
            pyro.sample(
                "x", dist.Normal(z, (support.var / precision[..., None]).sqrt()).to_event(1), obs=support.loc
            )
