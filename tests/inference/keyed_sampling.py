"""Sampling from a distribution with counter-based random keys."""

import pyro
import torch
from pyro import poutine

from ppl_meta.inference.sampling import CounterRngMessenger
from ppl_meta.utils.random import create_root_key, split_keys


def sample_with_keys(distribution, count=20_000):
    keys = split_keys(create_root_key(0, "test", torch.device("cpu")), (count,))
    with CounterRngMessenger(keys), pyro.plate("tasks", count, dim=-2), poutine.trace():
        return pyro.sample("x", distribution)[:, 0].numpy()
