"""The automatic guide infers the latents of custom Pyro models."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from horseshoe import horseshoe
from pyro.infer import autoguide

import ppl_meta as pm
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from ppl_meta.diagnostics.nuts import nuts_check
from ppl_meta.registry import resolve_builtin
from ppl_meta.testing import PartContract, check_part
from tests.helpers import build_vector_learner, create_generator
from tests.inference.helpers import (
    CONVERGED_GUIDE,
    NOISE_VARIANCE,
    SHORT_GUIDE,
    create_standard_normal,
    create_task,
    decentered_model,
    image_plate_model,
    nested_discrete_model,
    scale_mixture_model,
)


class LaplacePrior(pm.Prior):
    def __init__(self, loc: float):
        super().__init__()
        self.loc = loc

    def forward(self, support):
        return dist.Laplace(torch.full_like(support.loc[0, 0, 0], self.loc), 0.3).to_event(1)


@pytest.mark.parametrize(
    "name", sorted(set(pm.available()["guides"]) - {"harmonic", "average", "conjugate", "two-covariance"})
)
def test_guide_depends_on_prior(name):
    def compute_posterior_mean(loc):
        guide = resolve_builtin("guide", name)()
        learner = build_vector_learner(
            3, NOISE_VARIANCE, prior=LaplacePrior(loc), guide=guide, likelihood=pm.Generative()
        )
        return FrozenTasks.of(learner.adapt(*create_task()[:2])).prototypes(100).mean()

    assert compute_posterior_mean(1000.0) > 500 > 1 > compute_posterior_mean(0.0).abs()


def hierarchical_model(support):
    with pyro.plate("tasks", support.tasks, dim=-3):
        centre = pyro.sample("centre", create_standard_normal(support))
        with pyro.plate("classes", support.ways, dim=-2):
            z = pyro.sample("z", dist.Normal(centre, 0.5).to_event(1))
            with pyro.plate("shots", support.shots, dim=-1):
                pyro.sample("x", dist.Normal(z, support.var.sqrt()).to_event(1), obs=support.loc)


@pytest.mark.parametrize(
    "name", ["AutoNormal", "AutoDelta", "AutoLowRankMultivariateNormal", "AutoMultivariateNormal"]
)
def test_pyro_autoguide_converges_to_optimum_of_its_family(name):
    images, labels, _ = create_task(1)
    counts = np.bincount(labels) / NOISE_VARIANCE
    precision = np.block(
        [[np.array([[1 + 3 * 4]]), np.full((1, 3), -4)], [np.full((3, 1), -4), np.diag(4 + counts)]]
    )
    mean = np.linalg.solve(precision, [0, *np.bincount(labels, images[:, 0]) / NOISE_VARIANCE])
    optimal_covariance = {"AutoNormal": np.diag(1 / precision.diagonal()), "AutoDelta": 0}.get(
        name, np.linalg.inv(precision)
    )

    pair = pm.PyroPair(
        hierarchical_model,
        getattr(autoguide, name)(hierarchical_model),
        automatic=CONVERGED_GUIDE.copy_with_settings(test_steps=60, particles=256),
    )
    tasks = FrozenTasks.of(
        build_vector_learner(1, NOISE_VARIANCE, program=pair).adapt(
            torch.stack([images, 3 - images]), [labels, labels]
        )
    )
    draws = torch.cat([values[:, 0].flatten(1) for values in tasks.latents(5000).values()], 1).numpy()
    np.testing.assert_allclose(draws.mean(0), mean, atol=0.04)
    np.testing.assert_allclose(np.cov(draws.T), optimal_covariance, atol=0.06)


@pytest.mark.slow
def test_automatic_guide_matches_nuts():
    learner = build_vector_learner(
        2, NOISE_VARIANCE, program=pm.PyroPair(scale_mixture_model, CONVERGED_GUIDE)
    )
    finding = nuts_check(FrozenTasks.of(learner.adapt(*create_task(2)[:2])), chains=2, warm_up=40, draws=120)
    assert {name: result["verdict"] for name, result in finding["latents"].items()} == {
        "z": "agrees",
        "precision": "agrees",
    }


def shared_noise_model(support):
    image_plate_model(
        support, pyro.sample("noise", dist.LogNormal(support.loc.new_zeros(()), 1.0))[..., None]
    )


def test_meta_training_infers_shared_latent():
    rng = create_generator(0)
    features = torch.randn(40, 1, 4, generator=rng) + 0.4 * torch.randn(40, 8, 4, generator=rng)
    data = pm.dataset_from_features(features.flatten(0, 1), torch.arange(40).repeat_interleave(8))
    pair = pm.PyroPair(shared_noise_model, automatic=pm.AutomaticGuide(steps=3, test_steps=3, order=1))
    learner = pm.PrototypeLearner(program=pair, embedding=pm.IdentityEmbedding(learn=False), draws=8)
    budget = {"iterations": 40, "learning_rate": 0.02, "validation_episodes": 2, "calibrate": False}
    run = pm.meta_train(learner, data, shots=4, queries=2, tasks=8, progress=False, device="cpu", **budget)
    noise = pm.diagnostics.to_arviz(
        run.learner.adapt(features[:2, :2].flatten(0, 1), [0, 0, 1, 1])
    ).posterior["noise"]
    assert float(noise.mean()) == pytest.approx(0.4, abs=0.06) and float(noise.std()) < 0.08


class GammaScalePrior(pm.Prior):
    def __init__(self, is_used: bool = True):
        super().__init__()
        self.is_used = is_used

    def forward(self, support):
        ones = torch.ones_like(support.loc[0, 0, 0])
        with pyro.plate("classes", support.ways, dim=-1):
            precision = pyro.sample("precision", dist.Gamma(3 * ones[0], 3 * ones[0]))
        return dist.Normal(0 * ones, ones / precision[..., None] ** (0.5 * self.is_used)).to_event(1)


class UninferredPrior(GammaScalePrior):
    def guide(self, support):
        return self(support)


def test_check_part_detects_unused_and_uninferred_latents():
    parts = {"guide": SHORT_GUIDE, "likelihood": pm.Generative()}
    check_part(GammaScalePrior(), **parts)
    with pytest.raises(AssertionError, match="'precision' is unused"):
        check_part(GammaScalePrior(is_used=False), **parts)
    with pytest.raises(AssertionError, match="'precision' is not inferred"):
        check_part(UninferredPrior(), **parts)


class TestCustomModels(PartContract):
    @pytest.fixture(
        autouse=True,
        params=[
            (horseshoe, None),
            (scale_mixture_model, "AutoLowRankMultivariateNormal"),
            (nested_discrete_model, "AutoDelta"),
            (decentered_model, None),
            (shared_noise_model, None),
        ],
        ids=["horseshoe", "low-rank", "discrete", "decentred", "shared"],
    )
    def select_model(self, request):
        self.model, self.guide = request.param

    def parts(self):
        return {
            "program": pm.PyroPair(
                self.model, self.guide and getattr(autoguide, self.guide), automatic=SHORT_GUIDE
            )
        }
