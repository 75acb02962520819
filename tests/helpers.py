"""Small learners, data and comparisons for the tests."""

import shlex
from unittest import mock

import numpy as np
import torch
from click.testing import CliRunner
from PIL import Image

from ppl_meta import (
    Conv4,
    Dataset,
    EpisodeShape,
    GaussianEmbedding,
    IdentityEmbedding,
    InnerLoop,
    PrototypeLearner,
    Split,
    evaluate,
    meta_train,
)
from ppl_meta.cli import main
from ppl_meta.data import EpisodeSampler

CPU = torch.device("cpu")
TOY_IMAGE_SHAPE = (1, 16, 16)
TINY_TRAINING_SETTINGS = {
    "ways": 3,
    "queries": 2,
    "tasks": 2,
    "validation_episodes": 4,
    "device": "cpu",
    "progress": False,
}
TINY_CLI_OPTIONS = shlex.split(
    "--method abpml --dataset glyphs --tasks 2 --queries 2 --device cpu --set encoder.width=4 "
    "--set embedding.latent=4 --set validation_episodes=4"
)


def create_generator(seed):
    return torch.Generator().manual_seed(seed)


def create_toy_split(name="train", counts=(8,) * 6, seed=0, image=TOY_IMAGE_SHAPE):
    """Return a split in which each class is a random image plus noise."""
    rng = create_generator(seed)
    templates = torch.rand(len(counts), *image, generator=rng).repeat_interleave(torch.tensor(counts), 0)
    images = 200 * templates + 55 * torch.rand(templates.shape, generator=rng)
    return Split.of_images(
        name, images.byte(), tuple(f"{name}-{index}" for index in range(len(counts))), tuple(counts)
    )


def create_toy_dataset(seed=0):
    return Dataset(
        "toy", *(create_toy_split(name, seed=seed + i) for i, name in enumerate(("train", "val", "test")))
    )


def write_class_directories(directory, names, each=4, size=16):
    """Write a directory per class, in which each image is that class's color blocks plus noise."""
    for name in names:
        rng = np.random.default_rng(list(name.encode()))
        blocks = rng.integers(200, size=(4, 4, 3)).repeat(size // 4, 0).repeat(size // 4, 1)
        (directory / name).mkdir(parents=True)
        for index in range(each):
            noisy = blocks + rng.integers(20, size=blocks.shape)
            Image.fromarray(noisy.astype(np.uint8)).save(directory / name / f"{index}.png")
    return directory


def sample_toy_episode(ways=3, shots=2, queries=2, tasks=2, dtype=torch.float64, seed=0, device=CPU):
    sampler = EpisodeSampler(create_toy_split(), EpisodeShape(ways, shots, queries), device, dtype)
    return sampler.sample_episode(torch.arange(tasks, device=device) + 100 * seed)


def create_tiny_learner(encoder=None, **parts):
    return PrototypeLearner(encoder or Conv4(width=6), embedding=GaussianEmbedding(latent=4), **parts)


def build_vector_learner(size, variance=1.0, **parts):
    """Return a float64 learner with no inner steps and an identity embedding."""
    embedding = IdentityEmbedding(variance, learn=False)
    return PrototypeLearner(embedding=embedding, inner=InnerLoop(0), **parts).double().build((size, 1, 1))


def build_float64_learner(encoder=None, **parts):
    """Return a float64 learner with perturbed weights, as initial zeros and ones can mask errors."""
    learner = create_tiny_learner(encoder, **parts).build(TOY_IMAGE_SHAPE).double()
    rng = create_generator(1)
    with torch.no_grad():
        for name, weight in learner.named_parameters():
            weight += 0.1 * torch.randn(weight.shape, generator=rng)
            if name.endswith("gain"):
                weight[::2] *= -1
    return learner


def disable_optimizer():
    """Return a context with a learning rate of zero, in which training gives an untrained baseline.

    The baseline still needs its running statistics, which alone raise its accuracy.
    """
    return mock.patch(
        "ppl_meta.training.optimizer.compute_learning_rate_factor", lambda training, updates: 0 * updates
    )


def assert_learns(create_learner):
    """Assert that a few updates on the toy classes lower their loss, and that none is skipped."""
    data = create_toy_dataset()

    def compute_trained_loss(iterations):
        run = meta_train(
            create_learner(), data, iterations=iterations, learning_rate=0.02, **TINY_TRAINING_SETTINGS
        )
        assert run.history[-1]["skipped"] == 0
        return evaluate(run.learner, data.train, 20).nll

    with disable_optimizer():
        untrained = compute_trained_loss(3)
    trained = compute_trained_loss(15)
    assert trained < 0.95 * untrained, f"the loss went from {untrained:.3f} to {trained:.3f}"


def clone_state(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def invoke_cli(*args):
    return CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)


def get_cli_error(*args):
    """Assert that the command `args` fails with one error message, and return that message."""
    result = invoke_cli(*args)
    assert result.exit_code != 0
    assert result.stdout == ""
    assert sum(line.startswith("Error:") for line in result.stderr.splitlines()) == 1
    return result.stderr.partition("Error:")[2]
