"""The inner optimizer."""

import torch

import ppl_meta as pm
from tests.helpers import assert_identical


def test_inner_adam_has_bounded_derivative_at_zero_and_resets_its_state():
    loop, start = pm.InnerLoop(steps=1, rate=0.01, optimiser="adam"), torch.zeros(1, 3, requires_grad=True)

    def adapt_towards(target):
        (step,) = loop.iterate(
            lambda w, _: ((w["x"] - target).square().sum(-1) / 2, None), {"x": start}, {}, True
        )
        return step.weights["x"]

    first = adapt_towards(1.0)
    (gradient,) = torch.autograd.grad(adapt_towards(0.0).sum(), start)
    assert gradient.abs().max() < 1
    assert_identical(adapt_towards(1.0), first)
