"""Normalization policies, custom encoders and test-time view averaging."""

import higher
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

import ppl_meta as pm
from ppl_meta import Conv4, InnerLoop
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.studies import tables
from ppl_meta.training.step import compute_meta_gradient
from tests.helpers import (
    TOY_IMAGE_SHAPE,
    assert_identical,
    build_float64_learner,
    create_toy_dataset,
    sample_toy_episode,
)
from tests.learners.helpers import (
    EPISODE,
    LABELS,
    NO_STEPS,
    QUERY,
    RATE,
    SUPPORT,
    create_torch_conv4,
    predict_log_probs,
)


@pytest.mark.parametrize("normalisation", ["pooled", "support"])
def test_disabling_last_relu_changes_only_negative_features(normalisation):
    images = sample_toy_episode().support.images

    def encode_images(last_relu):
        learner = build_float64_learner(pm.Conv4(6, last_relu=last_relu), normalisation=normalisation)
        weights = learner.state_dict()
        return learner.backbone(Execution(), weights, images, stats=weights.get("backbone.running_moments"))

    signed = encode_images(False).features
    assert (signed < 0).any() and (signed > 0).any()
    torch.testing.assert_close(signed.relu(), encode_images(True).features)


def test_mirror_averaging_applies_only_at_test_time_and_is_reported():
    averaging, baseline = (
        build_float64_learner(mirror_average=enabled, **NO_STEPS) for enabled in (True, False)
    )
    episode = sample_toy_episode()
    images = episode.query[0]
    torch.testing.assert_close(
        averaging.features(images), (baseline.features(images) + baseline.features(images.flip(-1))) / 2
    )
    assert_identical(
        *(compute_meta_gradient(source, episode, Execution())[1] for source in (averaging, baseline))
    )
    posterior = averaging.adapt(episode.support.images[0], [0, 0, 1, 1, 2, 2])
    torch.testing.assert_close(posterior.predict(images.flip(-1)), posterior.predict(images))
    for learner in (averaging, baseline):
        result = pm.evaluate(learner, create_toy_dataset().test, 2)
        reported = result.summary()["mirror_average"], "mirror" in str(result)
        assert reported == (learner is averaging,) * 2


@pytest.mark.parametrize("mirror", [False, True])
def test_shift_averaging_applies_only_at_test_time_and_is_reported(mirror):
    averaging = build_float64_learner(shift_average=2, mirror_average=mirror, **NO_STEPS)
    baseline, episode = build_float64_learner(**NO_STEPS), sample_toy_episode()
    images = episode.query[0]
    padded = [F.pad(view, (2,) * 4, mode="replicate") for view in (images, images.flip(-1))[: 1 + mirror]]
    view_features = [
        baseline.features(padded_view[..., window, window])
        for padded_view in padded
        for window in (slice(4, None), slice(-4))
    ]
    torch.testing.assert_close(averaging.features(images), sum(view_features) / len(view_features))
    assert_identical(
        *(
            compute_meta_gradient(padded_view, episode, Execution())[1]
            for padded_view in (averaging, baseline)
        )
    )
    summary = (result := pm.evaluate(averaging, create_toy_dataset().test, 2)).summary()
    assert summary["shift_average"] == 2 and "shift-averaged" in str(result)
    assert tables.marks(summary) == " M" * mirror + " S"


@pytest.mark.parametrize("setting", ["mirror_average", "shift_average"])
@pytest.mark.parametrize("parts", [{"inner": pm.InnerLoop(1)}, NO_STEPS | {"normalisation": "support"}])
def test_view_averaging_raises_for_task_dependent_features(parts, setting):
    with pytest.raises(pm.IncompatibleError, match=f"{setting} needs"):
        pm.PrototypeLearner(**{setting: 1}, **parts).build(TOY_IMAGE_SHAPE)


@pytest.mark.parametrize("policy", ["query", "episode"])
def test_query_dependent_normalization_is_transductive(policy):
    learner = build_float64_learner(normalisation=policy)
    posterior = learner.adapt(SUPPORT, LABELS)
    assert not torch.allclose(posterior.predict(QUERY[:3]), posterior.predict(QUERY)[:3])
    assert learner.transductive


def predict_with_higher(network, support, labels, query, inner):
    """Return MAML's query log-probabilities, with `support` and `query` in one batch in every pass."""
    images, optimizer = torch.cat([support, query]), torch.optim.SGD(network.parameters(), inner.rate)
    with higher.innerloop_ctx(network, optimizer, copy_initial_weights=False) as (adapted, inner_optimizer):
        for _ in range(inner.steps):
            inner_optimizer.step(F.cross_entropy(adapted(images)[: len(support)], labels))
        return adapted(images)[len(support) :].log_softmax(-1)


@pytest.mark.parametrize("steps", [0, 2])
def test_episode_normalization_matches_higher_with_torch_batch_norm(steps):
    inner = InnerLoop(steps, RATE, adapt="all", damping=0)
    learner = pm.Maml(Conv4(6), inner, normalisation="episode").build(TOY_IMAGE_SHAPE, ways=3).double()
    learner.backbone.encoder.pixel_mean.zero_()
    learner.backbone.encoder.pixel_std.fill_(1)
    network = nn.Sequential(
        create_torch_conv4(), nn.Flatten(), nn.Linear(*learner.head.weight.T.shape)
    ).double()
    with torch.no_grad():
        for source, target in zip(learner.parameters(), network.parameters(), strict=True):
            target.copy_(source.view_as(target))

    log_probs = [
        predict_with_higher(network, support, torch.tensor(LABELS), query, inner)
        for support, query in zip(EPISODE.support.images, EPISODE.query, strict=True)
    ]
    expected_loss = F.nll_loss(torch.cat(log_probs), EPISODE.labels.flatten())
    result, gradients = compute_meta_gradient(learner, EPISODE, Execution())
    torch.testing.assert_close(result.loss, expected_loss.detach())
    torch.testing.assert_close(
        parameters_to_vector(gradients.values()),
        parameters_to_vector(torch.autograd.grad(expected_loss, list(network.parameters()))),
    )

    # The last support image is padding, which must not enter the statistics.
    slots = EPISODE.support.slots
    padded = EPISODE.support._replace(
        slots=slots.masked_fill(slots == 5, -1), valid_mask=(torch.arange(6) < 5).expand(2, -1)
    )
    expected = predict_with_higher(network, SUPPORT[:5], torch.tensor(LABELS[:5]), QUERY, inner)
    torch.testing.assert_close(predict_log_probs(learner, EPISODE._replace(support=padded)), expected)


@pytest.mark.parametrize("steps", [0, 1])
def test_episode_normalization_of_support_as_queries_equals_support_normalization(steps):
    actual, expected = (
        build_float64_learner(inner=InnerLoop(steps), normalisation=policy).adapt(SUPPORT, LABELS)
        for policy in ("episode", "support")
    )
    torch.testing.assert_close(actual.predict(SUPPORT), expected.predict(SUPPORT))
    assert not torch.allclose(actual.predict(QUERY), expected.predict(QUERY))


@pytest.mark.parametrize("policy", ["pooled", "support", "episode"])
def test_torch_module_matches_builtin_encoder_gradients(policy):
    inner = InnerLoop(steps=2, rate=0.05, damping=0)
    builtin, custom = (
        build_float64_learner(encoder, inner=inner, normalisation=policy)
        for encoder in (Conv4(6), create_torch_conv4())
    )
    with torch.no_grad():
        for source, target in zip(builtin.parameters(), custom.parameters(), strict=True):
            target.copy_(source)
        builtin.backbone.encoder.pixel_mean.zero_()
        builtin.backbone.encoder.pixel_std.fill_(1)
    execution = TracedExecution()
    expected, actual = (
        compute_meta_gradient(builtin, EPISODE, Execution()),
        compute_meta_gradient(custom, EPISODE, execution),
    )
    torch.testing.assert_close(list(actual[1].values()), list(expected[1].values()))
    torch.testing.assert_close(actual[0].buffers, expected[0].buffers)
    assert execution.is_fully_traced
