"""ABPML against independent reference implementations, in float64."""

import traceback
from pathlib import Path

import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import TraceMeanField_ELBO
from reference.plain_abpml import Network, Recipe, higher_loss, higher_task, kl, prototypes, vmap_loss

import ppl_meta
from ppl_meta import (
    AbpmlObjective,
    Elbo,
    HarmonicGuide,
    InnerLoop,
    PrototypeLearner,
    SupportPrior,
    Training,
)
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.data import EpisodeSampler
from ppl_meta.inference.inspection import create_example_support
from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from ppl_meta.training.step import TrainingStep, compute_meta_gradient
from ppl_meta.utils.parameters import get_weights
from tests.helpers import (
    CPU,
    TOY_IMAGE_SHAPE,
    build_float64_learner,
    create_generator,
    create_toy_split,
    sample_toy_episode,
)

PACKAGE_DIRECTORY = Path(ppl_meta.__file__).parent


def assert_matches_reference(learner, episode, execution, recipe, reference_loss=higher_loss):
    result, gradients = compute_meta_gradient(learner, episode, execution)
    network = Network(learner)
    loss = reference_loss(network, episode.support.images, episode.query, 3, recipe)
    torch.testing.assert_close(result.loss, loss, rtol=1e-9, atol=0)
    expected = torch.autograd.grad(loss, list(network.parameters()))
    torch.testing.assert_close(tuple(gradients.values()), expected, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize(("shots", "policy"), [(1, "pooled"), (3, "pooled"), (1, "support"), (2, "query")])
def test_traced_step_matches_reference(shots, policy):
    learner, execution = (
        build_float64_learner(inner=InnerLoop(steps=2, rate=0.05), normalisation=policy),
        TracedExecution(),
    )
    compute_meta_gradient(learner, sample_toy_episode(shots=shots), execution)
    with torch.no_grad():  # the trace must remain valid for other weights and images
        for weight in learner.parameters():
            weight *= 1.1
    assert_matches_reference(
        learner, sample_toy_episode(shots=shots, seed=1), execution, Recipe(2, 0.05, policy)
    )
    assert execution.is_fully_traced


@pytest.mark.parametrize("policy", ["pooled", "support", "query"])
@pytest.mark.parametrize(("steps", "order"), [(0, 2), (2, 1), (3, 2)])
def test_eager_step_matches_reference(policy, steps, order):
    learner = build_float64_learner(
        inner=InnerLoop(steps=steps, rate=0.05, order=order), normalisation=policy
    )
    assert_matches_reference(
        learner, sample_toy_episode(), Execution(), Recipe(steps, 0.05, policy, order == 1)
    )


def test_traced_first_order_step_matches_reference():
    learner = build_float64_learner(inner=InnerLoop(steps=2, rate=0.05, order=1))
    assert_matches_reference(
        learner, sample_toy_episode(), TracedExecution(), Recipe(2, 0.05, first_order=True)
    )


def test_step_matches_vmap_reference():
    assert_matches_reference(
        build_float64_learner(), sample_toy_episode(), Execution(), Recipe(1, 0.1), vmap_loss
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {"inner": InnerLoop(steps=2, rate=0.05)},
        {"inner": InnerLoop(steps=2, adapt="head"), "normalisation": "support"},
        {"inner": InnerLoop(steps=2, adapt=("blocks.3.*", "variance_floor"))},
        {"inner": InnerLoop(steps=2), "prior": SupportPrior(held=True)},
    ],
)
def test_traced_gradient_matches_finite_differences(arguments):
    learner, episode, rng = build_float64_learner(**arguments), sample_toy_episode(), create_generator(0)
    _, gradients = compute_meta_gradient(learner, episode, TracedExecution())
    direction = {name: torch.randn(value.shape, generator=rng).double() for name, value in gradients.items()}

    def compute_loss(distance):
        weights = get_weights(learner)
        perturbed = {name: weights[name] + distance * step for name, step in direction.items()}
        return learner.meta_loss(weights | perturbed, episode, Execution()).loss.detach()

    slope = sum((gradients[name] * step).sum() for name, step in direction.items())
    torch.testing.assert_close(slope, (compute_loss(1e-8) - compute_loss(-1e-8)) / 2e-8, rtol=1e-5, atol=0)


@pytest.mark.parametrize("shots", [1, 3])
def test_objectives_match_pyro_mean_field_elbo(shots):
    tasks, ways = 2, 4
    program = build_float64_learner().head.program
    support = create_example_support(tasks, ways, shots, 4, torch.empty(0).double())
    pyro_loss = TraceMeanField_ELBO(max_plate_nesting=2).differentiable_loss
    keys = torch.arange(tasks)
    unscaled = pyro_loss(program.model, program.guide, support)
    torch.testing.assert_close(Elbo()(program, support, keys, 1.0).sum() * ways * shots, unscaled)

    class PaperScaleMessenger(poutine.messenger.Messenger):
        def _pyro_sample(self, msg):
            msg["scale"] = 1 / (ways * shots if msg["name"] == "labels" else ways)

    scaled = pyro_loss(PaperScaleMessenger()(program.model), PaperScaleMessenger()(program.guide), support)
    torch.testing.assert_close(AbpmlObjective()(program, support, keys, 1.0).sum(), scaled)


def test_prototypes_are_a_sample_site_in_the_task_plate():
    support = create_example_support(2, 3, 2, 4, torch.empty(0))
    site = poutine.trace(build_float64_learner().head.program.model).get_trace(support).nodes["prototypes"]
    assert {frame.name for frame in site["cond_indep_stack"]} == {"tasks", "classes"}
    assert site["value"].shape == (2, 3, 4)
    assert not pyro.get_param_store().keys()


def test_held_prior_uses_the_unadapted_embeddings():
    program = build_float64_learner(prior=SupportPrior(held=True)).head.program
    current, unadapted = (
        create_example_support(1, 3, 2, 4, torch.empty(0).double(), seed) for seed in (0, 1)
    )
    with_kl, without_kl = (
        AbpmlObjective()(program, current._replace(unadapted=unadapted), torch.arange(1), weight)
        for weight in (1, 0)
    )
    mu, s = prototypes(current.images.loc[0], current.images.var[0], [2, 2, 2])
    expected = kl(mu[:, None], s[:, None], unadapted.loc[0], unadapted.var[0]).mean()
    torch.testing.assert_close((with_kl - without_kl)[0], expected)


def test_padded_batch_with_unequal_shots_matches_unbatched_reference():
    learner, rng = (
        build_float64_learner(inner=InnerLoop(steps=2, rate=0.05), normalisation="support"),
        create_generator(0),
    )
    images, queries = (torch.rand(2, count, *TOY_IMAGE_SHAPE, generator=rng).double() for count in (7, 4))
    labels = torch.tensor([[0, 0, 0, 1, 2, 2, 2], [0, 1, 1, 2, 9, 9, 9]])
    mask = labels != 9
    permutation = torch.randperm(7, generator=rng)
    padded = images.where(mask[..., None, None, None], torch.nan)
    actual = learner.adapt(padded[:, permutation], labels[:, permutation], mask[:, permutation]).log_predict(
        queries
    )
    for task, sizes in enumerate([[3, 1, 3], [1, 2, 1]]):
        support = images[task, mask[task]]
        expected = higher_task(
            Network(learner), support, sizes, queries[task], None, Recipe(2, 0.05, "support")
        )
        torch.testing.assert_close(actual[task], expected)


def test_pooled_normalization_uses_running_stats_at_test_time():
    learner, episode = build_float64_learner(), sample_toy_episode()
    batch_stats = compute_meta_gradient(learner, episode, Execution())[0].buffers["backbone.running_moments"]
    learner.backbone.running_moments.copy_(batch_stats)
    network, support = Network(learner), episode.support.images
    pooled = network(support.flatten(0, 1))[2]  # the first update's running mean is that batch's statistics
    expected = higher_task(network, support[0], [2, 2, 2], episode.query[0], pooled, Recipe(1, 0.1))
    actual = learner.adapt(support[0], [0, 0, 1, 1, 2, 2]).log_predict(episode.query[0])
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("shape", "count"), [((3, 84, 84), 318_018), ((1, 28, 28), 120_258)])
def test_parameter_counts_match_the_paper(shape, count):
    assert sum(weight.numel() for weight in PrototypeLearner().build(shape).parameters()) == count


def test_call_depth_from_training_step_to_guide_is_at_most_ten(monkeypatch):
    depths, forward = [], HarmonicGuide.forward

    def record_depth(*args):
        frames = [
            frame.name
            for frame in traceback.extract_stack()
            if Path(frame.filename).is_relative_to(PACKAGE_DIRECTORY)
        ]
        depths.append(len(frames) - frames.index("__call__"))  # excludes this wrapper and the guide's frame
        return forward(*args)

    learner, training = create_learner_from_settings(
        get_method_settings("abpml", "glyphs")
        | {"tasks": 1, "queries": 1, "encoder": {"name": "conv4", "width": 4}}
    )
    training = Training.checked(training)
    sampler = EpisodeSampler(create_toy_split(), training.episode_shape, CPU)
    step = TrainingStep(learner.build(TOY_IMAGE_SHAPE), sampler, training, Execution())
    monkeypatch.setattr(HarmonicGuide, "forward", record_depth)
    step()
    assert type(learner.head.program).__module__ == "ppl_meta.models.abpml"
    assert len(depths) == 3 and max(depths) <= 10
