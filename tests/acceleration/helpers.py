"""Reference computations and small workloads for the acceleration tests."""

import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from ppl_meta import (
    Gaussians,
    InnerLoop,
    Prior,
    Training,
)
from ppl_meta.data import EpisodeSampler
from ppl_meta.data.augmentation import CropFlipJitter
from ppl_meta.training.step import TrainingStep
from tests.helpers import (
    CPU,
    TOY_IMAGE_SHAPE,
    create_generator,
    create_tiny_learner,
    create_toy_split,
)

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


requires_compiler = pytest.mark.skipif(
    not shutil.which("g++"), reason="Inductor needs a C++ compiler on the CPU"
)


VALUES = torch.linspace(-1, 1, 12).view(3, 4)


SIZES = st.tuples(*(st.integers(*bounds) for bounds in ((1, 5), (1, 3), (1, 12), (1, 20), (2, 9), (2, 9))))


def sum_sine_products(values):
    return (values.sin() * values).sum(1)


def assert_matches_eager(execution):
    actual_input, expected_input = (VALUES.clone().requires_grad_() for _ in range(2))
    results = execution(sum_sine_products)(actual_input), sum_sine_products(expected_input)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(
            torch.autograd.grad(y.sum(), x)
            for y, x in zip(results, (actual_input, expected_input), strict=True)
        )
    )


def apply_reference_block(maps, filters, bias):
    unpooled = F.conv2d(maps, filters.flatten(0, 1), bias.flatten(), padding=1, groups=len(filters))
    return F.max_pool2d(unpooled.relu(), 2)


def create_operands(images, tasks, inputs, outputs, height, width):
    shapes = (images, tasks * inputs, height, width), (tasks, outputs, inputs, 3, 3), (tasks, outputs)
    return [torch.randn(shape, generator=create_generator(index)) for index, shape in enumerate(shapes)]


def compute_derivatives(block, values):
    """Return the output of `block` for `values`, and its first and second derivatives."""
    values = [value.clone().requires_grad_() for value in values]
    output = block(*values)
    first = torch.autograd.grad(output.square().sum(), values, create_graph=True)
    return output, *first, *torch.autograd.grad(sum(value.square().sum() for value in first), values)


def assert_matches_reference(block, values, tolerance):
    expected = compute_derivatives(apply_reference_block, [value.double() for value in values])
    for actual, reference in zip(compute_derivatives(block, values), expected, strict=True):
        assert (actual - reference).norm() <= tolerance * reference.norm()


def create_training_step(execution, device=CPU, inner=None, iterations=10, **settings):
    training = Training(
        ways=3, shots=2, queries=2, tasks=2, iterations=iterations, schedule="cosine", **settings
    )
    source = replace(create_toy_split(), augmentation=CropFlipJitter())
    sampler = EpisodeSampler(source, training.episode_shape, device, augment=True)
    return TrainingStep(
        create_tiny_learner(inner=inner or InnerLoop(steps=2)).build(TOY_IMAGE_SHAPE).to(device),
        sampler,
        training,
        execution,
    )


class HostReadingPrior(Prior):
    def __init__(self, read_method: str):
        super().__init__()
        self.read_method = read_method

    def forward(self, support):
        loc = support.loc
        mean = {
            "item": lambda: loc.mean().item(),
            "list": lambda: loc.mean().tolist(),
            "mask": lambda: loc[loc > -100].mean(),
        }[self.read_method]()
        return Gaussians(
            torch.zeros_like(loc[:, :1, 0]) + mean, torch.ones_like(loc[:, :1, 0])
        ).distribution()
