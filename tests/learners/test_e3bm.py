"""E³BM against reference loops, finite differences and its base learners."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from pyro import poutine
from reference.plain_abpml import Network, classify, cross_entropy, equation_9, kl, prototypes
from reference.plain_e3bm import ensemble
from torch import nn

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.structures.episode import Episode, SupportImages
from ppl_meta.training.optimizer import MetaOptimizer, compute_optimizer_update
from ppl_meta.training.step import compute_meta_gradient
from ppl_meta.utils.parameters import get_weights
from tests.helpers import (
    CPU,
    TINY_TRAINING_SETTINGS,
    TOY_IMAGE_SHAPE,
    assert_identical,
    clone_state,
    create_generator,
    create_toy_dataset,
    sample_toy_episode,
)
from tests.learners.helpers import (
    LABELS,
    build_base_learner,
    count_elements,
    create_active_hyperprior,
    predict_episode,
)

BASE_LEARNER_NAMES = ["maml", "mtl", "mtl-linear", "sib", "abpml"]
PIXEL_EPISODE = sample_toy_episode(queries=5)
PIXEL_SUPPORT, PIXEL_QUERY, TARGETS = (
    PIXEL_EPISODE.support.images[0],
    PIXEL_EPISODE.query[0],
    torch.tensor(LABELS),
)


class PixelEncoder(nn.Module):
    """Returns the first 7 pixels as features, so that a reference loop needs no network."""

    def forward(self, images):
        return images.flatten(1)[:, :7]


def assert_matches_reference(learner, theta, compute_step, compute_query_logits):
    expected = ensemble(learner.hyperprior, theta, compute_step, compute_query_logits).detach()
    torch.testing.assert_close(learner.adapt(PIXEL_SUPPORT, LABELS).log_predict(PIXEL_QUERY), expected)


@pytest.mark.parametrize("name", BASE_LEARNER_NAMES)
def test_zero_scale_hyperprior_matches_the_base_learner(name):
    base_learner, ablation = (
        build_base_learner(name),
        build_base_learner(name, pm.FullyConnectedHyperprior(0, 0, learn_base=False)),
    )
    episode = sample_toy_episode()
    torch.testing.assert_close(
        predict_episode(ablation, episode), predict_episode(base_learner, episode), rtol=0, atol=1e-14
    )
    (actual, gradients), (reference, expected) = (
        compute_meta_gradient(source, episode, Execution()) for source in (ablation, base_learner)
    )
    torch.testing.assert_close(
        (actual.loss, {key: gradients[key] for key in expected}), (reference.loss, expected)
    )
    assert not any("base_" in key for key in gradients)


@pytest.mark.parametrize("hyperprior_type", [pm.LstmHyperprior, pm.FullyConnectedHyperprior])
@pytest.mark.parametrize("transductive", [False, True])
def test_mtl_ensemble_matches_reference(hyperprior_type, transductive):
    learner = build_base_learner(
        "mtl", create_active_hyperprior(hyperprior_type, transductive=transductive), encoder=PixelEncoder()
    )
    support, query = (
        features - features.mean(-1, keepdim=True)
        for features in map(PixelEncoder(), (PIXEL_SUPPORT, PIXEL_QUERY))
    )

    def compute_logits(features, theta):
        return 8 * F.cosine_similarity(features[:, None], theta[0], dim=-1)

    def compute_step(theta):
        gradients = torch.autograd.grad(F.cross_entropy(compute_logits(support, theta), TARGETS), theta)
        return gradients, (torch.cat([support, query]) if transductive else support).mean(0), gradients[0]

    assert_matches_reference(
        learner, [support.view(3, 2, -1).mean(1)], compute_step, lambda theta: compute_logits(query, theta)
    )
    assert learner.transductive == transductive


def test_maml_ensemble_matches_reference():
    learner = build_base_learner(
        "maml", create_active_hyperprior(), encoder=nn.Sequential(PixelEncoder(), nn.Linear(7, 5), nn.Tanh())
    )

    def forward(images, theta):
        features = F.linear(PixelEncoder()(images), *theta[:2]).tanh()
        return features, F.linear(features, theta[2], theta[3][:, 0])

    def compute_step(theta):
        features, logits = forward(PIXEL_SUPPORT, theta)
        gradients = torch.autograd.grad(F.cross_entropy(logits, TARGETS), theta)
        return gradients, features.mean(0), gradients[2]

    theta = [*learner.backbone.parameters(), *learner.head.parameters()]
    assert_matches_reference(learner, theta, compute_step, lambda theta: forward(PIXEL_QUERY, theta)[1])


def test_sib_ensemble_matches_reference():
    learner = build_base_learner("sib", create_active_hyperprior(rate_scale=1e-4), encoder=PixelEncoder())
    head, (support, query) = (
        learner.head,
        (F.normalize(PixelEncoder()(images), dim=-1) for images in (PIXEL_SUPPORT, PIXEL_QUERY)),
    )
    head.bias.data.fill_(0.1)

    def compute_logits(theta):
        return head.scale * (F.cosine_similarity(query[:, None], theta[0], dim=-1) + head.bias)

    def compute_step(theta):
        synthetic_gradient = scores = compute_logits(theta)
        for layer in head.guess:
            synthetic_gradient = (
                F.batch_norm(synthetic_gradient, None, None, layer.gain, layer.shift, True)
                if hasattr(layer, "gain")
                else layer(synthetic_gradient)
            )
        gradients = torch.autograd.grad(
            scores, theta, 3 * synthetic_gradient.detach()
        )  # 5 queries a class, scaled to 15
        return gradients, support.mean(0), gradients[0]

    assert_matches_reference(
        learner, [head.generator * support.view(3, 2, -1).mean(1)], compute_step, compute_logits
    )


def test_abpml_ensemble_matches_reference():
    learner, sizes = (
        build_base_learner("abpml", create_active_hyperprior(), normalisation="support"),
        [2, 2, 2],
    )
    network = Network(build_base_learner("abpml", normalisation="support"))
    names = [name for name, _ in network.named_parameters()]

    def bind_weights(theta):
        return lambda *args: torch.func.functional_call(network, dict(zip(names, theta, strict=True)), args)

    def compute_step(theta):
        m, v, _ = bind_weights(theta)(PIXEL_SUPPORT)
        mu, s = prototypes(m, v, sizes)
        loss = cross_entropy(equation_9(mu, s, m), sizes) + kl(mu[TARGETS], s[TARGETS], m, v).mean()
        *gradients, prototype_gradient = torch.autograd.grad(loss, [*theta, mu])
        return gradients, m.mean(0), prototype_gradient

    assert_matches_reference(
        learner,
        list(network.parameters()),
        compute_step,
        lambda theta: classify(bind_weights(theta), PIXEL_SUPPORT, sizes, PIXEL_QUERY, None, "support"),
    )


@pytest.mark.parametrize(
    ("name", "hyperprior"),
    [
        ("maml", create_active_hyperprior()),
        ("sib", create_active_hyperprior(pm.FullyConnectedHyperprior, rate_scale=1e-4, transductive=True)),
        ("abpml", create_active_hyperprior(stochastic=True)),
        ("mtl-linear", create_active_hyperprior(pm.FullyConnectedHyperprior)),
    ],
)
def test_traced_meta_gradients_match_finite_differences(name, hyperprior):
    learner, episode, execution = (
        build_base_learner(name, hyperprior, 2),
        sample_toy_episode(),
        TracedExecution(),
    )
    learner.inner.order = 2  # first order is, by design, not the derivative
    _, gradients = compute_meta_gradient(learner, episode, execution)
    assert execution.is_fully_traced
    weights = get_weights(learner)
    hyperprior_names = [key for key in gradients if key.startswith("hyperprior.")]
    assert all(gradients[key].any() for key in hyperprior_names)
    for group in [list(gradients), *([key] for key in hyperprior_names)]:
        direction = {
            key: torch.randn(weights[key].shape, generator=create_generator(0)).double() for key in group
        }
        loss_above, loss_below = (
            learner.meta_loss(
                weights | {key: weights[key] + epsilon * delta for key, delta in direction.items()},
                episode,
                Execution(),
            ).loss.detach()
            for epsilon in (1e-8, -1e-8)
        )
        directional_derivative = sum((gradients[key] * delta).sum() for key, delta in direction.items())
        torch.testing.assert_close(
            directional_derivative, (loss_above - loss_below) / 2e-8, rtol=1e-4, atol=1e-6
        )


def test_region_and_member_counts_are_independent_of_step_count():
    def count_regions_and_members(steps):
        learner, execution = (
            build_base_learner("mtl", create_active_hyperprior(), steps, PixelEncoder()),
            TracedExecution(),
        )
        compute_meta_gradient(learner, sample_toy_episode(), execution)
        return len(execution.recordings), len(learner.adapt(PIXEL_SUPPORT, LABELS).state.ensembles[0].members)

    assert count_regions_and_members(100) == count_regions_and_members(4)


@pytest.mark.parametrize("name", BASE_LEARNER_NAMES)
def test_predictions_are_independent_of_other_tasks_and_survive_saving(name, tmp_path):
    learner, episode = (
        build_base_learner(name, create_active_hyperprior(stochastic=True, draws=2)),
        sample_toy_episode(tasks=3),
    )
    batched = predict_episode(learner, episode)
    for task in (2, 0):
        posterior = learner.adapt(episode.support.images[task], LABELS)
        torch.testing.assert_close(posterior.log_predict(episode.query[task]), batched[task])
    subset = posterior.log_predict(episode.query[0, :2])
    assert torch.allclose(subset, batched[0, :2]) == (name != "sib") == (not learner.transductive)
    pm.save_posterior(posterior, tmp_path / "kept")
    assert_identical(
        pm.load_posterior(tmp_path / "kept", device="cpu").log_predict(episode.query[0, :2]), subset
    )


def test_rates_and_votes_are_named_sites():
    learner = build_base_learner("mtl", create_active_hyperprior(), 2, PixelEncoder())
    with poutine.trace() as handler:
        posterior = learner.adapt(PIXEL_SUPPORT, LABELS)
    sites = torch.cat([handler.trace.nodes[f"rate_{step}"]["value"] for step in (1, 2)], 1)
    assert_identical(sites, posterior.state.ensembles[0].rates)
    data = pm.diagnostics.to_datatree(posterior, PIXEL_QUERY)["posterior"]
    assert data["vote"].sel(step=2).item() == pytest.approx(float(handler.trace.nodes["vote_2"]["value"]))


def test_stochastic_hyperprior_is_centered_on_the_deterministic_one():
    point, stochastic = (
        build_base_learner("mtl", pm.LstmHyperprior(0, 0, stochastic=flag, draws=100), 2, PixelEncoder())
        for flag in (False, True)
    )
    point_prediction, sampled_prediction = (
        learner.adapt(PIXEL_SUPPORT, LABELS).explain(PIXEL_QUERY) for learner in (point, stochastic)
    )
    assert float((sampled_prediction.rates / point_prediction.rates).log().std()) == pytest.approx(
        0.1, rel=0.2
    )
    assert float((sampled_prediction.votes - point_prediction.votes).mean()) == pytest.approx(0, abs=0.03)
    torch.testing.assert_close(sampled_prediction.log_probs.exp(), sampled_prediction.draws.exp().mean(0))


def test_constraints_hold_after_training():
    hyperprior = pm.FullyConnectedHyperprior(10, 10, constrained=True)
    learner = pm.Maml(pm.Conv4(4), pm.InnerLoop(3, 0.01), hyperprior)
    pm.meta_train(learner, create_toy_dataset(), iterations=3, hyperprior_rate=0.5, **TINY_TRAINING_SETTINGS)
    prediction = learner.adapt(PIXEL_SUPPORT, LABELS).explain(PIXEL_QUERY)
    for values in (
        prediction.rates,
        prediction.votes,
        learner.hyperprior.base_rates,
        learner.hyperprior.base_votes,
    ):
        assert 0 < values.min() <= values.max() < 1


def test_hyperprior_outperforms_ablation_when_tasks_need_different_rates():
    def sample_episode(seed):
        """Return 32 tasks, of which half have much smaller features and so need a larger rate."""
        rng = create_generator(seed)
        scale = torch.tensor([4.0, 0.6]).repeat(16)[:, None, None, None]
        centers = torch.randn(32, 3, 1, 7, generator=rng)
        features = (scale * (centers + 0.8 * torch.randn(32, 3, 10, 7, generator=rng))).double()
        labels = torch.arange(3).repeat_interleave(5).expand(32, -1)
        return Episode(
            SupportImages.from_class_major(features[:, :, :5]),
            features[:, :, 5:].flatten(1, 2),
            labels,
            torch.arange(32),
            labels,
        )

    def train_and_compute_loss(scale):
        learner = build_base_learner(
            "mtl-linear", pm.LstmHyperprior(scale, scale), 1, PixelEncoder(), normalisation="pooled"
        )
        learner.head.weight.data.zero_()
        optimizer = torch.optim.Adam(learner.hyperprior.parameters(), 0.05)
        for step in range(120):
            gradients = compute_meta_gradient(learner, sample_episode(step), Execution())[1]
            for name, weight in learner.hyperprior.named_parameters():
                weight.grad = gradients[f"hyperprior.{name}"]
            optimizer.step()
        return float(compute_meta_gradient(learner, sample_episode(1000), Execution())[0].loss)

    assert train_and_compute_loss(1.0) < train_and_compute_loss(0.0) - 0.05


def test_heads_and_hyperpriors_have_published_parameter_counts():
    wide_encoder = nn.Sequential(nn.Flatten(), nn.LazyLinear(640))
    assert count_elements(pm.Sib(wide_encoder).build(TOY_IMAGE_SHAPE).head.parameters()) == 2887
    sizes = [
        count_elements(
            pm.Mtl(wide_encoder, hyperprior=hyperprior_type()).build(TOY_IMAGE_SHAPE).hyperprior.parameters()
        )
        for hyperprior_type in (pm.FullyConnectedHyperprior, pm.LstmHyperprior)
    ]
    assert sizes == [256_400, 10_464]


def test_meta_sgd_with_hyperprior_rate_matches_torch():
    model, reference_model = (
        nn.ModuleDict({"hyperprior": nn.Linear(2, 1), "rest": nn.Linear(2, 1)}) for _ in range(2)
    )
    reference_model.load_state_dict(model.state_dict())
    settings = pm.Training(optimiser="sgd", learning_rate=0.1, hyperprior_rate=0.01, weight_decay=0.1)
    optimizer = MetaOptimizer(model, replace(settings, schedule="step", warm_up=2, decay_every=2), CPU)
    groups = [
        {"params": reference_model["hyperprior"].parameters(), "lr": 0.01},
        {"params": reference_model["rest"].parameters()},
    ]
    torch_optimizer = torch.optim.SGD(groups, 0.1, 0.9, weight_decay=0.1, nesterov=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        torch_optimizer, [0.5, 1, 1, 1, 0.5, 0.5, 0.25, 0].__getitem__
    )
    ones = {name: torch.ones_like(weight) for name, weight in model.named_parameters()}

    def apply_update(gradients, update):
        flat = torch.cat([gradients[name].flatten() for name in optimizer.weights])
        groups, is_finite = optimizer.group_sizes_and_rates, torch.tensor(True)
        optimizer.step(
            compute_optimizer_update(optimizer.training, groups, flat, torch.tensor(update), is_finite)
        )

    apply_update(ones | {"rest.bias": torch.tensor([torch.nan])}, 0)
    gradients = ones | {"hyperprior.weight": torch.full((1, 2), 1e3)}
    for update in range(7):
        apply_update(gradients, update)
        for name, weight in reference_model.named_parameters():
            weight.grad = gradients[name].clone()
        nn.utils.clip_grad_norm_(
            reference_model["hyperprior"].parameters(), 10
        )  # other gradients are not clipped
        torch_optimizer.step()
        schedule.step()
    torch.testing.assert_close(clone_state(model), clone_state(reference_model))
