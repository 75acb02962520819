"""User-defined components train correctly, or are rejected with an explanation."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints, transforms
from pyro.nn import PyroModule, PyroParam
from torch import nn

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.inference.sampling import CounterRngMessenger
from ppl_meta.testing import PartContract, check_part
from ppl_meta.training.step import compute_meta_gradient
from tests.component.pyro_pair import guide, model
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    TOY_IMAGE_SHAPE,
    assert_learns,
    build_float64_learner,
    create_tiny_learner,
    create_toy_dataset,
    sample_toy_episode,
)


def make_contract(**parts):
    return type("Contract", (PartContract,), {"parts": lambda self: parts})()


class TestPlainPyroPair(PartContract):
    def parts(self):
        return {"program": pm.PyroPair(model, guide)}


def test_pair_params_are_shared_or_local_by_event_dim():
    head = build_float64_learner(program=pm.PyroPair(model, guide)).head
    assert set(head.params) == {"prior/scale", "width"}
    assert set(head.local_param_names) == {"temperature_loc", "centre"}


def test_pair_elbo_matches_pyro():
    learner = create_tiny_learner(program=pm.PyroPair(model, guide), objective=pm.Elbo(5)).double()
    state = learner.adapt(sample_toy_episode().support.images[0], [0, 0, 1, 1, 2, 2]).state
    reference_elbo = pyro.infer.TraceMeanField_ELBO(5, max_plate_nesting=2, vectorize_particles=True)
    with pyro.get_param_store().scope(), CounterRngMessenger(state.keys[-1]):  # the first inner step's draws
        expected = reference_elbo.loss(model, guide, learner.embed_support(state))
    assert float(state.inner_losses[0, 0]) * 6 == pytest.approx(expected)


class _Scale(PyroModule):
    def __init__(self, latent):
        super().__init__()
        self.scale = PyroParam(torch.ones(latent), constraints.positive)

    def forward(self):
        return dist.Normal(0 * self.scale, self.scale).to_event(1)


class ConstrainedPyroParam(pm.Prior):
    def build(self, latent):
        self.module = _Scale(latent)

    def forward(self, support):
        return self.module()


class CholeskyPrior(pm.Prior):
    def build(self, latent):
        self.root = nn.Parameter(torch.eye(latent))

    def forward(self, support):
        return dist.MultivariateNormal(0 * self.root[0], self.root @ self.root.T)


class ReusedCoupling(pm.Prior):
    """Its weights are read only when it is scored, and it keeps Pyro's caches between calls."""

    def build(self, latent):
        self.flow = transforms.affine_coupling(latent, [8])

    def forward(self, support):
        zeros = torch.zeros_like(support.loc[0, 0, 0])
        return dist.TransformedDistribution(dist.Normal(zeros, zeros + 3).to_event(1), [self.flow])


class AutoregressivePrior(ReusedCoupling):
    def build(self, latent):
        self.flow = transforms.affine_autoregressive(latent, [8])


class SplinePrior(ReusedCoupling):
    def build(self, latent):
        self.flow = transforms.spline(latent, count_bins=4)


@pytest.mark.parametrize(
    "prior", [ConstrainedPyroParam(), CholeskyPrior()], ids=lambda prior: type(prior).__name__
)
def test_constrained_param_and_cholesky_priors_satisfy_contract(prior):
    contract = make_contract(prior=prior, likelihood=pm.Sampled())
    contract.test_shapes()
    contract.test_gradients()
    contract.test_tracing()


@pytest.mark.parametrize(
    "prior", [ReusedCoupling(), AutoregressivePrior(), SplinePrior()], ids=lambda prior: type(prior).__name__
)
def test_flow_prior_traced_gradients_match_eager(prior):
    learner, run = (
        build_float64_learner(prior=prior, inner=pm.InnerLoop(adapt="head")).float(),
        TracedExecution(),
    )
    for seed in (0, 1):
        with torch.no_grad():
            for weight in learner.parameters():
                weight *= 1.1
        episode = sample_toy_episode(seed=seed, dtype=torch.float32)
        result, gradients = compute_meta_gradient(learner, episode, run)
        torch.testing.assert_close(
            (result, gradients), compute_meta_gradient(learner, episode, Execution(kernels=False))
        )
        assert all(
            value.any() for name, value in gradients.items() if ".prior." in name and "lambdas" not in name
        )


class FamilyGuide(pm.Guide):
    def __init__(self, family: str):
        super().__init__()
        self.family = family

    def forward(self, support, prior):
        loc, var = support.geometric_mean()
        return {
            "beta": lambda: dist.Beta(var, 1 + loc.square()).to_event(1),
            "transformed beta": lambda: dist.TransformedDistribution(
                dist.Beta(var, 1 + var), transforms.ExpTransform()
            ).to_event(1),
            "dirichlet": lambda: dist.Dirichlet(var),
            "gamma": lambda: dist.Gamma(var, 1 + loc.square()).to_event(1),
            "student": lambda: dist.StudentT(var, loc, var).to_event(1),
            "poisson": lambda: dist.Poisson(var).to_event(1),
            "no event": lambda: dist.Normal(loc[..., 0], var[..., 0]),
            "typo": lambda: support.lok,
        }[self.family]()


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("transformed beta", "Dirichlet would be silently wrong"),
        ("poisson", "has no rsample"),
        ("no event", r"\.to_event\(1\)"),
        ("typo", r"test_base\.py:\d+: AttributeError"),
    ],
)
def test_invalid_guide_raises(family, reason):
    with pytest.raises(pm.IncompatibleError, match=reason):
        pm.meta_train(
            create_tiny_learner(guide=FamilyGuide(family), likelihood=pm.Sampled()),
            create_toy_dataset(),
            iterations=1,
            **TINY_TRAINING_SETTINGS,
        )


@pytest.mark.parametrize("family", ["beta", "dirichlet", "gamma", "student"])
def test_adapted_shape_parameter_has_correct_second_derivative(family):
    contract = make_contract(guide=FamilyGuide(family), likelihood=pm.Sampled(), prior=pm.GaussianPrior())
    contract.test_gradients()
    contract.test_tasks_are_independent()
    contract.test_tracing()


def test_beta_guide_trains_at_first_order():
    embedding, inner = pm.GaussianEmbedding(4, spread=0.25), pm.InnerLoop(order=1)
    parts = {"guide": FamilyGuide("beta"), "likelihood": pm.Sampled(), "embedding": embedding, "inner": inner}
    assert_learns(lambda: pm.PrototypeLearner(pm.Conv4(6), **parts))


def test_per_task_site_outside_task_plate_raises():
    def coupled_model(support):
        pyro.sample("centre", dist.Normal(support.task_mean(support.loc), 1.0).to_event(1))
        model(support)

    with pytest.raises(pm.IncompatibleError, match="'centre' is about a task, so it must lie in"):
        create_tiny_learner(program=pm.PyroPair(coupled_model, guide)).build(TOY_IMAGE_SHAPE)


class FaultyGuide(pm.Guide):
    def __init__(self, fault: str):
        super().__init__()
        self.fault = fault

    def build(self, latent):
        self.shift = nn.Parameter(torch.zeros(latent))

    def forward(self, support, prior):
        loc, var = support.geometric_mean()
        extra = {
            "masks": lambda: support.loc.mean(2),
            "tasks_are_independent": lambda: loc.mean(0),
            "gradients": lambda: 3 * self.shift.detach(),
            "tracing": lambda: loc.mean().item(),
            "device": lambda: torch.ones(loc.shape[-1]),
            "save_and_load": lambda: vars(self).setdefault("unsaved", id(self) % 9973 * 1e-4) * loc,
        }[self.fault]()
        return pm.Gaussians(loc + self.shift + extra, var).distribution()


@pytest.mark.parametrize(
    "fault", ["masks", "tasks_are_independent", "gradients", "tracing", "device", "save_and_load"]
)
def test_contract_detects_fault(fault):
    with pytest.raises(RuntimeError if fault == "device" else AssertionError):
        getattr(make_contract(guide=FaultyGuide(fault)), f"test_{fault}")()


def test_check_part_detects_faulty_guide():
    with pytest.raises(AssertionError, match="padding changes the result"):
        check_part(FaultyGuide("masks"))
