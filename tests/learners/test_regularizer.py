"""Rotations, manifold mixup and self-distillation, against plain PyTorch."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.learners.pretraining import Pretraining
from ppl_meta.learners.regularizer import Regularizer
from ppl_meta.models.encoders import EncoderContext
from ppl_meta.structures.episode import ImageShape
from ppl_meta.training.step import compute_meta_gradient
from tests.helpers import TOY_IMAGE_SHAPE, assert_identical, create_toy_dataset, sample_toy_episode
from tests.learners.helpers import assert_loss_and_gradients, build_with_linear_encoder

CLASS_COUNT = 6
ALL_SETTINGS = {"rotation": 0.5, "rotation_prediction": 1.0, "mixup": 1.0, "distillation": 1.0}


def build_linear_classifier(**settings):
    """Return a `Pretraining` of a linear encoder, an episode, and the function from images to logits."""
    learner, episode, *_ = build_with_linear_encoder(
        Pretraining, CLASS_COUNT, regulariser=Regularizer(**settings)
    )
    return learner, episode, lambda images: learner.head(learner.backbone.encoder.module(images))


def flatten_episode(episode):
    return episode.merge_support_and_queries().images[0], episode.get_global_labels()[0]


def test_all_images_of_a_class_get_the_rotation_of_its_label():
    regularizer = build_linear_classifier(rotation=0.25)[0].regulariser
    episode = sample_toy_episode(queries=3, tasks=200)
    rotated = regularizer.rotate_classes(episode)
    labels = regularizer.get_class_labels(rotated).flatten()
    assert torch.equal(labels % CLASS_COUNT, episode.get_global_labels().flatten())
    before, after = (batch.merge_support_and_queries().images.flatten(0, 1) for batch in (episode, rotated))
    for count, frequency in enumerate([0.75, 1 / 12, 1 / 12, 1 / 12]):
        mask = labels // CLASS_COUNT == count
        assert torch.equal(after[mask], before[mask].rot90(count, (2, 3)))
        assert mask.float().mean() == pytest.approx(frequency, abs=0.04)


def test_rotation_prediction_adds_a_cross_entropy():
    learner, episode, classify = build_linear_classifier(
        rotation=0.9, rotation_classes=False, rotation_prediction=2.0
    )
    images, labels = flatten_episode(learner.regulariser.rotate_classes(episode))
    features = learner.backbone.encoder.module(images)
    rotation_logits = learner.regulariser.rotation_head(features - features.mean(0))
    expected = F.cross_entropy(classify(images), labels % CLASS_COUNT)
    assert learner.head.out_features == CLASS_COUNT and labels.max() >= CLASS_COUNT
    assert_loss_and_gradients(
        learner, episode, expected + 2 * F.cross_entropy(rotation_logits, labels // CLASS_COUNT)
    )


def test_mixup_interpolates_images_and_labels_alike():
    learner, episode, classify = build_linear_classifier(mixup=0.5)
    inputs = []
    hook = learner.backbone.encoder.module.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    compute_meta_gradient(learner, episode, Execution())
    hook.remove()
    images, labels = flatten_episode(episode)
    mixed, support = inputs[-1], images[:6]
    coefficients = torch.linalg.lstsq(support.flatten(1).T, mixed.flatten(1).T).solution.T
    targets = coefficients @ F.one_hot(labels[:6], CLASS_COUNT).double()
    assert ((targets > 1e-6).sum(1) == 2).all()
    expected = F.cross_entropy(classify(images), labels) + 0.5 * F.cross_entropy(classify(mixed), targets)
    assert_loss_and_gradients(learner, episode, expected)


@pytest.mark.parametrize("create_encoder", [lambda: pm.Conv4(4), lambda: pm.ResNet12(40)])
def test_mixup_applies_at_each_hidden_layer(create_encoder):
    encoder, images = create_encoder(), sample_toy_episode(tasks=1, dtype=torch.float32).query
    encoder.build(ImageShape(*TOY_IMAGE_SHAPE))
    weights = {name: value[None] for name, value in encoder.state_dict().items()}

    def encode_images(mixup_weights):
        context = EncoderContext(1, mixup_weights=mixup_weights)
        return torch.func.functional_call(encoder, weights, (images, context))

    for layer_mask in torch.eye(encoder.mixup_layer_count)[1:]:
        assert_close(encode_images(layer_mask[:, None].expand(-1, 6)), encode_images(None).roll(1, 1))


def test_distillation_targets_a_moving_average_of_the_weights():
    learner, episode, classify = build_linear_classifier(distillation=3.0)
    images, labels = flatten_episode(episode)
    teacher = compute_meta_gradient(learner, episode, Execution())[0].buffers["regulariser.teacher"]
    learner.regulariser.teacher.copy_(teacher)
    learner.updates += 3
    with torch.no_grad():
        targets = (classify(images) / 4).softmax(-1)
        for parameter in learner.parameters():
            parameter *= 5
    divergence = (targets * (targets.log() - (classify(images) / 4).log_softmax(-1))).sum(-1).mean()
    assert_loss_and_gradients(learner, episode, F.cross_entropy(classify(images), labels) + 48 * divergence)
    buffers = compute_meta_gradient(learner, episode, Execution())[0].buffers
    assert_close(buffers["regulariser.teacher"], (3 * teacher + 5 * teacher) / 4)


def test_block_dropout_zeroes_squares_and_preserves_the_mean():
    context = EncoderContext(2, keys=torch.arange(100).view(2, 50))
    maps = context.apply_block_dropout(torch.ones(50, 80, 10, 10), 0.1, 0.5)
    is_dropped = maps == 0
    assert is_dropped.sum((2, 3)).unique().tolist() == [0, 25]
    assert is_dropped.any(2).sum(2).unique().tolist() == is_dropped.any(3).sum(2).unique().tolist() == [0, 5]
    assert is_dropped.any((0, 1)).all() and maps.mean() == pytest.approx(1, abs=0.01)


def test_resnet_dropout_is_inactive_at_test_time():
    episode = sample_toy_episode(dtype=torch.float32)
    learners = [Pretraining(6, pm.ResNet12(40, rate)).build(TOY_IMAGE_SHAPE) for rate in (0.0, 0.2)]
    assert_identical(*(learner.features(episode.query[0]) for learner in learners))
    losses = [compute_meta_gradient(learner, episode, Execution())[0].loss for learner in learners]
    assert losses[0] != losses[1]


def test_traced_step_matches_eager_on_another_episode():
    learner = pm.PrototypeLearner(
        pm.Conv4(4), inner=pm.InnerLoop(0), classes=CLASS_COUNT, regulariser=Regularizer(**ALL_SETTINGS)
    ).build(TOY_IMAGE_SHAPE)
    execution = TracedExecution(kernels=False)
    for seed in range(2):
        episode = sample_toy_episode(dtype=torch.float32, seed=seed)
        actual = compute_meta_gradient(learner, episode, execution)
    assert execution.is_fully_traced
    assert_close(actual, compute_meta_gradient(learner, episode, Execution(kernels=False)))


def test_resumed_run_matches_an_uninterrupted_one(tmp_path):
    settings = {"encoder": {"name": "conv4", "width": 4}, "regulariser": ALL_SETTINGS, "tasks": 2}
    settings |= {"schedule": "constant", "validation_episodes": 2, "validate_every": 2, "iterations": 4}
    options = {"progress": False, "calibrate": False, "device": "cpu"}
    dataset = create_toy_dataset()
    pm.pretrain(dataset, tmp_path / "whole", settings, **options)
    pm.pretrain(dataset, tmp_path / "resumed", settings | {"iterations": 2}, **options)
    pm.pretrain(dataset, tmp_path / "resumed", {"iterations": 4}, resume=True, **options)
    expected, actual = (
        json.loads((tmp_path / name / "metrics.jsonl").read_text().splitlines()[-1])
        for name in ("whole", "resumed")
    )
    assert (actual["loss"], actual["val_nll"]) == (expected["loss"], expected["val_nll"])


@pytest.mark.parametrize(("classes", "shape"), [(None, TOY_IMAGE_SHAPE), (CLASS_COUNT, (8, 1, 1))])
def test_missing_classifier_or_feature_vectors_raise(classes, shape):
    with pytest.raises(pm.IncompatibleError, match="regulariser needs"):
        pm.PrototypeLearner(classes=classes, regulariser=Regularizer(0.25)).build(shape)
