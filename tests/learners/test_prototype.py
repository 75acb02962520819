"""The losses, gradients and predictions of `PrototypeLearner`."""

import pytest
import torch
import torch.nn.functional as F

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.models.neighborhood import NeighborhoodLoss
from ppl_meta.training.step import compute_meta_gradient
from tests.helpers import TOY_IMAGE_SHAPE, build_float64_learner, create_generator, sample_toy_episode
from tests.learners.helpers import (
    NO_STEPS,
    add_side_information,
    assert_finite_gradients,
    create_small_learner,
)
from tests.part_combinations import COMBINATIONS, WITH_AUTOMATIC_GUIDE, get_name


@pytest.mark.parametrize("spread", [1e-5, 1e5])
@pytest.mark.parametrize("combination", COMBINATIONS, ids=lambda parts: get_name(parts["prior"]))
def test_gradients_are_finite_for_extreme_variances_and_duplicates(combination, spread):
    # No single rate is stable at every scale, so scale it with the variance.
    inner = {"rate": 0.01 * min(1 / spread, spread**2)}
    learner = create_small_learner(
        **combination | {"embedding": {"latent": 4, "spread": spread}, "inner": inner}
    )
    episode = add_side_information(sample_toy_episode(dtype=torch.float32))
    episode.support.images[0] = episode.support.images[0, :1].clone()
    assert_finite_gradients(learner.build(TOY_IMAGE_SHAPE), episode)


def test_traced_draws_depend_only_on_the_keys():
    learner = build_float64_learner(pm.Conv4(6, dropout=0.2), likelihood=pm.Sampled(), inner=pm.InnerLoop(0))
    episode, execution = sample_toy_episode(), TracedExecution()
    losses = [
        compute_meta_gradient(learner, episode._replace(keys=episode.keys + key_offset), execution)[0].loss
        for key_offset in (0, 7, 0)
    ]
    assert execution.is_fully_traced
    assert losses[0] == losses[2] != losses[1]


@pytest.mark.parametrize(
    "combination", COMBINATIONS + WITH_AUTOMATIC_GUIDE, ids=lambda parts: get_name(parts["prior"])
)
def test_predictions_are_independent_of_other_queries_and_tasks(combination):
    learner, episode, labels = (
        create_small_learner(**combination).double(),
        sample_toy_episode(),
        [0, 0, 1, 1, 2, 2],
    )
    side = torch.eye(3, 8) if combination["prior"] == "side-information" else None
    batch = learner.adapt(episode.support.images, [labels, labels], side=side).predict(episode.query)
    alone = learner.adapt(episode.support.images[1], labels, side=side).predict(episode.query[1, 3:4])
    torch.testing.assert_close(alone[0], batch[1, 3])


def test_neighborhood_loss_matches_leave_one_out_predictive():
    features = torch.randn(7, 5, generator=create_generator(0), dtype=torch.float64)
    labels, expected = torch.tensor([900, 3, 3, 900, 41, 3, 41]), []
    for index, (image, label) in enumerate(zip(features, labels, strict=True)):
        others = torch.arange(7) != index
        densities = (10 * F.cosine_similarity(image, features[others])).exp()
        expected.append(-(densities[labels[others] == label].sum() / densities.sum()).log())
    losses = NeighborhoodLoss().double()(features, labels)
    torch.testing.assert_close(losses, torch.stack(expected), rtol=1e-5, atol=1e-6)


def test_auxiliary_losses_span_tasks_and_pool_over_positions():
    def build_learner(**weights):
        learner = pm.PrototypeLearner(pm.Conv4(3), classes=6, **NO_STEPS, **weights)
        return learner.build((3, 32, 32)).double()

    learner, baseline = build_learner(neighbourhood=0.5, pooled_classification=2), build_learner()
    base_episode = sample_toy_episode()
    support, query = (
        F.interpolate(images.flatten(0, 1), 32).expand(-1, 3, -1, -1).unflatten(0, (2, -1))
        for images in (base_episode.support.images, base_episode.query)
    )
    episode = base_episode._replace(support=base_episode.support._replace(images=support), query=query)
    (result, _), (baseline_result, _) = (
        compute_meta_gradient(source, episode, Execution()) for source in (learner, baseline)
    )

    learner.backbone.running_moments.copy_(result.buffers["backbone.running_moments"])
    features = learner.features(torch.cat([support, query], 1).flatten(0, 1))
    centered, labels = features - features.mean(0), episode.get_global_labels().flatten()
    pooled = F.cross_entropy(learner.batch_losses.pooled(centered.view(-1, 3, 2, 2).mean((2, 3))), labels)
    expected = 0.5 * NeighborhoodLoss().double()(centered, labels).mean() + 2 * pooled
    torch.testing.assert_close(result.loss - baseline_result.loss, expected.detach())


def test_direction_embedding_tracks_feature_mean_and_blurs_adjacent_positions():
    embedding = pm.DirectionEmbedding(length=1, running_centre=True, blur=9)
    learner = pm.PrototypeLearner(pm.Conv4(2, last_relu=False), embedding=embedding, **NO_STEPS).build(
        (3, 48, 48)
    )
    embedding, (impulse, expected) = learner.head.embedding, torch.zeros(2, 2, 3, 3)
    impulse[1, 0, 0], expected[1, :2, :2] = 1, 1
    actual = embedding((embedding.centre + impulse.flatten())[None, None]).loc.flatten()
    torch.testing.assert_close(actual, F.normalize((impulse + expected).flatten(), dim=0))

    images = torch.rand(2, 2, 6, 3, 48, 48, generator=create_generator(0))
    base_episode = sample_toy_episode(dtype=torch.float32)
    episode = base_episode._replace(support=base_episode.support._replace(images=images[0]), query=images[1])
    result, gradients = compute_meta_gradient(learner, episode, Execution())
    learner.load_state_dict(result.buffers, strict=False)
    torch.testing.assert_close(embedding.centre, learner.features(images[1].flatten(0, 1)).mean(0))
    assert "head.embedding.centre" not in gradients
    shift, gain = (gradients[f"backbone.encoder.blocks.3.{name}"].norm() for name in ("shift", "gain"))
    assert shift < 1e-3 * gain  # centering makes the loss invariant to a common shift
