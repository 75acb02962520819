"""Data, learners and reference computations that several test modules share."""

import math
import shlex
from dataclasses import asdict

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.component.user_code import UserCode
from ppl_meta.data import EpisodeSampler
from ppl_meta.inference.traces import sample_guide_output
from ppl_meta.models.weight_space import MaskedLabels, WeightProgram, create_weight_normal
from ppl_meta.training.methods import create_learner_from_settings, get_method_settings
from ppl_meta.training.specs import merge_settings, serialize_setting
from ppl_meta.training.step import compute_meta_gradient
from ppl_meta.utils.parameters import get_weights
from tests.helpers import CPU, TOY_IMAGE_SHAPE, create_generator, create_toy_split, sample_toy_episode

NAMES = pm.available()
NO_STEPS = {"inner": pm.InnerLoop(0)}
LABELS = [0, 0, 1, 1, 2, 2]
EPISODE = sample_toy_episode(queries=3)
SUPPORT, QUERY = EPISODE.support.images[0], EPISODE.query[0]
RATE = 0.125  # exactly representable in every dtype
SMALL_RESNET_OPTIONS = shlex.split(
    "--dataset glyphs --device cpu --set validation_episodes=4 --encoder resnet12 --set encoder.width=40"
)
IMAGE_SHAPE, WAYS, FEATURE_COUNT = (1, 24, 24), 3, 5
SUPPORT_LABELS, QUERY_LABELS = (
    torch.arange(WAYS).repeat_interleave(2),
    torch.arange(WAYS).repeat_interleave(3),
)
INNER = pm.InnerLoop(2, 0.05)


def create_small_learner(**settings):
    defaults = {"encoder": {"width": 4}, "embedding": {"latent": 4}}
    return create_learner_from_settings(defaults | settings)[0]


def assert_finite_gradients(learner, episode):
    result, gradients = compute_meta_gradient(learner, episode, Execution())
    assert result.loss.isfinite()
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    return gradients


def add_side_information(episode):
    side = torch.arange(48.0).view(2, 3, 8).sin().to(episode.query)
    return episode._replace(support=episode.support._replace(side=side))


def create_torch_conv4(dropout=0.0):
    blocks = [
        [nn.Conv2d(inputs, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
        for inputs in (1, 6, 6, 6)
    ]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Dropout(dropout))


def resolve_settings(method, dataset, changes):
    """Return all settings of `method` on `dataset` with `changes`, as a run's config.json stores them."""
    settings = merge_settings(get_method_settings(method, dataset, changes), changes)
    learner, training = create_learner_from_settings(
        settings | ({"classes": 64} if settings.get("classes") else {})
    )
    return serialize_setting(learner, UserCode()) | asdict(pm.Training.checked(training))


def build_base_learner(name, hyperprior=None, steps=3, encoder=None, **options):
    inner = pm.InnerLoop(
        steps, RATE / 64 if name == "sib" else RATE, order=1 if name.startswith("mtl") else 2
    )
    common = {"encoder": encoder or pm.Conv4(6), "inner": inner, "hyperprior": hyperprior, **options}
    learner = {
        "maml": lambda: pm.Maml(**common),
        "mtl": lambda: pm.Mtl(**common),
        "mtl-linear": lambda: pm.Mtl(classifier="linear", **common),
        "sib": lambda: pm.Sib(**common),
        "abpml": lambda: pm.PrototypeLearner(embedding=pm.GaussianEmbedding(4), **common),
    }[name]()
    return learner.build(TOY_IMAGE_SHAPE, ways=3).double()


def create_active_hyperprior(hyperprior_type=pm.LstmHyperprior, **settings):
    return hyperprior_type(**{"rate_scale": 0.001, "vote_scale": 0.3, "start": "equal"} | settings)


def predict_episode(learner, episode):
    return learner.adapt(episode.support.images, [LABELS] * len(episode.query)).log_predict(episode.query)


def count_elements(weights):
    return sum(weight.numel() for weight in weights)


def sample_episode(device=CPU, tasks=1):
    sampler = EpisodeSampler(
        create_toy_split(image=IMAGE_SHAPE), pm.EpisodeShape(WAYS, 2, 3), device, torch.float64
    )
    return sampler.sample_episode(torch.arange(tasks, device=device))


def build_small_baseline(method, **changes):
    settings = merge_settings(get_method_settings(method, "glyphs"), {"encoder": {"width": 4}})
    if "inner" in settings:
        changes = {"inner": {"steps": 2, "rate": 0.02, "test_steps": None}} | changes
    settings = merge_settings(settings, changes | ({"classes": 6} if "classes" in settings else {}))
    return create_learner_from_settings(settings)[0].build(IMAGE_SHAPE, ways=WAYS).double()


class LinearEncoder(nn.Module):
    """An encoder without normalisation, so that the references stay short."""

    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(
            torch.randn(FEATURE_COUNT, math.prod(IMAGE_SHAPE), generator=create_generator(0)) / 20
        )

    def forward(self, images):
        return (images.flatten(1) - 0.5) @ self.matrix.T


def build_with_linear_encoder(learner_type, *args, **settings):
    """Return a `learner_type` on a `LinearEncoder`, an episode, and its support and query features."""
    learner, episode = (
        learner_type(*args, encoder=LinearEncoder(), **settings).build(IMAGE_SHAPE, ways=WAYS).double(),
        sample_episode(),
    )
    encoder = learner.backbone.encoder.module
    return learner, episode, encoder(episode.support.images[0]), encoder(episode.query[0])


def predict_log_probs(learner, episode):
    weights = {name: value.detach() for name, value in get_weights(learner).items()}
    with torch.no_grad():
        state = learner.fit(weights, episode.support, episode.keys, Execution())
        return learner.log_probs(state, episode.query, Execution())[0]


def assert_loss_and_gradients(learner, episode, expected):
    """Assert that the meta-loss on `episode` and all its gradients match those of `expected`."""
    result, gradients = compute_meta_gradient(learner, episode, Execution())
    assert_close(result.loss, expected.detach())
    expected_gradients = torch.autograd.grad(expected, list(learner.parameters()), materialize_grads=True)
    assert_close(list(gradients.values()), list(expected_gradients))


def compute_class_means(features):
    return features.unflatten(0, (WAYS, -1)).mean(1)


def sample_standard_noise(episode, size, draws, keys=None):
    """Return the standard normal noise `[draws, size]` that a site named "weights" uses."""
    zeros = torch.zeros(size, dtype=torch.float64)
    program = WeightProgram(create_weight_normal(zeros, zeros + 1))
    return sample_guide_output(
        program, MaskedLabels.from_support(episode.support), episode.keys if keys is None else keys, draws
    )[:, 0]


def apply_linear(weights, features):
    rows = weights.view(WAYS, -1)
    return F.linear(features, rows[:, :-1], rows[:, -1])


def flatten_weights(learner):
    return torch.cat([learner.backbone.encoder.module.matrix.flatten(), learner.classifier])


def compute_vector_loss(vector, images, labels):
    matrix, classifier = vector.tensor_split([-WAYS * (FEATURE_COUNT + 1)])
    return F.cross_entropy(
        apply_linear(classifier, (images[0].flatten(1) - 0.5) @ matrix.view(FEATURE_COUNT, -1).T), labels
    )


def compute_vector_gradient(vector, images, labels):
    vector = vector.clone()
    return torch.autograd.grad(compute_vector_loss(vector, images, labels), vector, create_graph=True)[0]


def run_reference_maml(vector, episode, first_order=False):
    for _ in range(INNER.steps):
        gradient = compute_vector_gradient(vector, episode.support.images, SUPPORT_LABELS)
        vector = vector - INNER.rate * (gradient.detach() if first_order else gradient)
    return vector


def compute_mean_loss(draws, images, labels):
    return torch.stack([compute_vector_loss(vector, images, labels) for vector in draws]).mean()
