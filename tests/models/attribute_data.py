"""Synthetic features with class attributes, and options for training on them."""

import json

import torch

import ppl_meta as pm
from tests.helpers import create_generator, invoke_cli

GUIDE = pm.AutomaticGuide(steps=1, test_steps=6)
TRAIN_OPTIONS = "--tasks 8 --queries 3 --device cpu --set validation_episodes=4 --set learning_rate=0.03"


def sample_features(classes=40, images_per_class=12, size=6):
    """Return features [class, image, size], whose class means are linear in the attributes [class, 3]."""
    rng = create_generator(0)
    attributes = torch.randn(classes, 3, generator=rng)
    centers = attributes @ torch.randn(3, size, generator=rng)
    return centers[:, None] + 0.8 * torch.randn(classes, images_per_class, size, generator=rng), attributes


def run_json_command(*args):
    return json.loads(invoke_cli(*args, "--json").stdout)
