"""A module that a model calls is trained or refused."""

import copy

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from pyro.nn import PyroModule, PyroParam
from scipy import special, stats
from torch import nn

import ppl_meta as pm
from ppl_meta import diagnostics
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.data import EpisodeSampler
from ppl_meta.diagnostics.marginal_likelihood import estimate_log_evidence
from ppl_meta.structures.episode import EpisodeShape
from ppl_meta.testing import check_part
from ppl_meta.training.step import compute_meta_gradient
from tests.helpers import assert_identical, clone_state

DIMENSION, TRUE_PRIOR_MEAN = 2, 3.0
LABELS = [0, 1, 2]
IMAGES = np.array([[2.0, 3.0], [4.0, 2.5], [3.0, 4.5]], "f4")
TRAINING = {"queries": 2, "validation_episodes": 2, "learning_rate": 0.2, "progress": False}


def make_network():
    network = nn.Linear(1, DIMENSION)
    for weight in network.parameters():
        nn.init.zeros_(weight)
    return network


GLOBAL_NETWORK = make_network()


def observe_with_prior_mean(support, network):
    prior_mean = network(support.loc.new_ones(1))
    with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, dim=-2):
        prototypes = pyro.sample("prototypes", dist.Normal(prior_mean, 1.0).to_event(1))
        with pyro.plate("shots", support.shots, dim=-1):
            pyro.sample("embeddings", dist.Normal(prototypes, 1.0).to_event(1), obs=support.loc)


def registered_model(support):
    pyro.module("net", GLOBAL_NETWORK)
    observe_with_prior_mean(support, GLOBAL_NETWORK)


def make_learner(model, guide=None):
    return pm.PrototypeLearner(
        program=pm.PyroPair(model, guide, automatic=pm.AutomaticGuide(steps=0, test_steps=0)),
        embedding=pm.IdentityEmbedding(1.0, learn=False),
        inner=pm.InnerLoop(0),
        outer=pm.OuterObjective(support_elbo=100),
    )


@pytest.fixture(scope="module")
def dataset():
    rng, labels = np.random.default_rng(0), np.repeat(range(100), 6)
    features = rng.normal(TRUE_PRIOR_MEAN, 1, (100, DIMENSION))[labels] + rng.normal(size=(600, DIMENSION))
    return pm.dataset_from_features(features.astype("f4"), labels)


@pytest.fixture(scope="module")
def run(dataset, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("modules") / "run"
    return pm.meta_train(make_learner(registered_model), dataset, output_directory, iterations=50, **TRAINING)


def get_prior_mean(learner):
    (network,) = learner.head.pyro_modules.values()
    return network(torch.ones(1)).detach().numpy()


def test_registered_module_is_trained_without_changing_global_state(run):
    np.testing.assert_allclose(get_prior_mean(run.learner), TRUE_PRIOR_MEAN, atol=0.4)
    assert_identical(clone_state(GLOBAL_NETWORK), clone_state(make_network()))
    assert all(
        isinstance(weight, nn.Parameter) and weight.grad is None for weight in GLOBAL_NETWORK.parameters()
    )
    assert GLOBAL_NETWORK.training
    assert not any(name.startswith("net") for name in pyro.get_param_store())


def test_trained_module_predicts_after_reloading(run, tmp_path):
    loc = (get_prior_mean(run.learner) + IMAGES) / 2
    expected = special.softmax(stats.norm(loc, 1.5**0.5).logpdf(IMAGES[:, None]).sum(-1), -1)
    pm.save_posterior(run.learner.adapt(IMAGES, LABELS), tmp_path / "posterior")
    posteriors = (
        copy.deepcopy(run.learner).adapt(IMAGES, LABELS),
        pm.load_run(run.path, trust_code=True).learner.adapt(IMAGES, LABELS),
        pm.load_posterior(tmp_path / "posterior", trust_code=True),
    )
    for posterior in posteriors:
        np.testing.assert_allclose(posterior.raw().predict(IMAGES), expected, atol=0.01)


def test_diagnostics_use_the_trained_module(run):
    tasks = diagnostics.FrozenTasks.of(run.learner.adapt(IMAGES, LABELS))
    prior_mean = get_prior_mean(run.learner)
    expected = stats.norm(prior_mean, 2**0.5).logpdf(IMAGES).sum()
    assert estimate_log_evidence(tasks).log_evidence.item() == pytest.approx(expected, abs=1e-3)
    draws = diagnostics.nuts_check(tasks, chains=2, warm_up=20, draws=60).arrays["draws"]
    np.testing.assert_allclose(draws.mean(0), (prior_mean + IMAGES) / 2, atol=0.3)


def test_registered_module_meets_the_part_contract():
    check_part(
        pm.PyroPair(registered_model, automatic=pm.AutomaticGuide(steps=0, test_steps=0)),
        embedding=pm.GaussianEmbedding(DIMENSION),
    )


def test_training_step_with_a_registered_module_is_traced(run):
    sampler = EpisodeSampler(run.dataset.train, EpisodeShape(3, 2, 2), torch.device("cpu"), torch.float32)
    execution, episode = TracedExecution(), sampler.sample_episode(torch.arange(2))
    actual, expected = (
        compute_meta_gradient(run.learner, episode, mode)[1] for mode in (execution, Execution())
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert execution.fallback_reasons == []


class ConstrainedOffset(PyroModule):
    def __init__(self):
        super().__init__()
        self.offset = PyroParam(torch.ones(DIMENSION), constraints.positive)

    def forward(self, inputs):
        return self.offset * inputs


@pytest.mark.parametrize("form", ["update", "constructed", "two names", "pyro module"])
def test_each_form_of_registration_is_trained(form, dataset):
    shared = ConstrainedOffset() if form == "pyro module" else make_network()
    initial_state = clone_state(shared)

    def model(support):
        network = make_network() if form == "constructed" else shared
        pyro.module("net", network, update_module_params=form in ("update", "constructed"))
        if form == "two names":
            pyro.module("alias", network)
        observe_with_prior_mean(support, network)

    learner = pm.meta_train(make_learner(model), dataset, iterations=3, calibrate=False, **TRAINING).learner
    (trained,) = learner.head.pyro_modules.values()
    assert all((value > initial_state[name]).all() for name, value in clone_state(trained).items())
    assert_identical(clone_state(shared), initial_state)


@pytest.mark.filterwarnings("ignore:.* was not registered in the param store")
def test_registered_submodule_is_not_copied(dataset):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = make_network()

        def forward(self, support):
            observe_with_prior_mean(support, pyro.module("net", self.network))

    learner = pm.meta_train(make_learner(Model()), dataset, iterations=3, calibrate=False, **TRAINING).learner
    assert not learner.head.pyro_modules
    assert all((weight > 0).all() for weight in learner.head.program.parameters())


def test_unregistered_module_is_refused_unless_frozen(dataset):
    network = make_network()
    learner = make_learner(lambda support: observe_with_prior_mean(support, network))
    with pytest.raises(pm.IncompatibleError, match=r"'prototypes' depends on a parameter.*pyro\.module"):
        pm.meta_train(learner, dataset, iterations=1, **TRAINING)
    network.requires_grad_(False)
    assert pm.meta_train(learner, dataset, iterations=1, **TRAINING).history[-1]["skipped"] == 0


@pytest.mark.parametrize("registered_in", ["model", "guide"])
def test_module_registered_in_only_one_of_its_callers_is_refused(registered_in, dataset):
    network = make_network()

    def model(support):
        observe_with_prior_mean(support, pyro.module("net", network) if registered_in == "model" else network)

    def guide(support):
        prior_mean = (pyro.module("net", network) if registered_in == "guide" else network)(torch.ones(1))
        loc = (prior_mean + support.class_mean(support.loc))[:, :, None] / 2
        with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, dim=-2):
            pyro.sample("prototypes", dist.Normal(loc, 0.7).to_event(1))

    with pytest.raises(pm.IncompatibleError, match="both the model and the guide"):
        pm.meta_train(make_learner(model, guide), dataset, iterations=1, **TRAINING)
