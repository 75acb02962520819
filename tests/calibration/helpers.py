"""Data, learners and reference computations that several test modules share."""

import math

import torch
import torch.nn.functional as F

import ppl_meta as pm
from ppl_meta.data import EpisodeSampler
from ppl_meta.evaluation.episodes import create_episode_keys
from tests.helpers import CPU, create_generator

GENERATIVE_PARTS = {"guide": pm.ConjugateGuide(), "likelihood": pm.Generative(), "inner": pm.InnerLoop(0)}
TRAINING_SETTINGS = {
    "iterations": 60,
    "ways": 8,
    "tasks": 2,
    "validation_episodes": 100,
    "encoder": {"width": 16},
}


def sample_gaussian_classes(tasks, ways, class_size, between_fraction, size=40, seed=0):
    """Return features `[task, class, image, size + 1]`.

    The last feature is a large constant, so that normalizing the length is nearly linear.
    """
    rng = create_generator(seed)
    prototypes = math.sqrt(between_fraction) * torch.randn(tasks, ways, 1, size, generator=rng)
    images = prototypes + math.sqrt(1 - between_fraction) * torch.randn(
        tasks, ways, class_size, size, generator=rng
    )
    return F.pad(images.double(), (0, 1), value=300.0)


def predict_episodes(learner, source, sizes, raw=False, tasks=100):
    """Return probabilities `[task, class, query, class]` and novelty for classes of `sizes`.

    The last row of the class axis holds the queries of a class that is not in the support set.
    """
    sampler = EpisodeSampler(source.reframed(learner.framing), pm.EpisodeShape(len(sizes) + 1, 10, 4), CPU)
    episode = sampler.sample_episode(create_episode_keys(0, tasks, CPU))
    support = episode.support.truncate_classes(sizes)
    posterior = learner.adapt(support.images, support.get_labels())
    probabilities, novelty = (posterior.raw() if raw else posterior).predict_with_novelty(episode.query)
    return probabilities.unflatten(1, (-1, 4)), None if novelty is None else novelty.unflatten(1, (-1, 4))


def compute_first_class_recall(*arguments, **options):
    return float((predict_episodes(*arguments, **options)[0][:, 0].argmax(-1) == 0).float().mean())
