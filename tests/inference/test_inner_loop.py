import higher
import pytest
import torch

from ppl_meta import InnerLoop, InputError
from tests.helpers import build_float64_learner, create_generator, sample_toy_episode

TARGETS = torch.randn(3, 4, generator=create_generator(0)).double()


def compute_loss(weights, index):
    return ((weights["x"] - TARGETS) ** 4).sum(-1), index


def test_stateful_gradient_transform_matches_higher_momentum():
    calls = []

    def apply_momentum(gradients, velocity, index, auxiliary_output):
        calls.append((index, auxiliary_output))
        velocity = gradients["x"] if velocity is None else 0.9 * velocity + gradients["x"]
        return {"x": velocity}, velocity

    start = torch.zeros(4).double().requires_grad_()
    steps = list(
        InnerLoop(steps=3, rate=0.01).iterate(
            compute_loss, {"x": start.expand(3, 4)}, {}, True, apply_momentum
        )
    )

    reference_optimizer = higher.get_diff_optim(torch.optim.SGD([start], lr=0.01, momentum=0.9), [start])
    expected = start.expand(3, 4)
    for step in steps:
        loss, _ = compute_loss({"x": expected}, 0)
        (expected,) = reference_optimizer.step(loss.sum(), [expected])
        torch.testing.assert_close((step.loss, step.weights["x"]), (loss, expected))
    actual_gradient, expected_gradient = (
        torch.autograd.grad(final_weights.square().sum(), start)
        for final_weights in (steps[-1].weights["x"], expected)
    )
    torch.testing.assert_close(actual_gradient, expected_gradient)
    assert calls == [(0, 0), (1, 1), (2, 2)]


def test_no_graph_is_retained_outside_meta_training():
    steps = list(
        InnerLoop(steps=2, rate=0.01).iterate(compute_loss, {"x": torch.zeros(3, 4).double()}, {}, False)
    )
    assert steps[1].loss.sum() < steps[0].loss.sum()
    assert all(step.weights["x"].grad_fn is None and step.loss.grad_fn is None for step in steps)


def test_only_selected_weights_adapt():
    learner = build_float64_learner(inner=InnerLoop(adapt=["blocks.3.gain", "head"]))
    adapted = learner.adapt(
        sample_toy_episode().support.images[0], [0, 0, 1, 1, 2, 2]
    ).state.final_task_state.adapted_weights
    head = {f"head.embedding.{name}" for name in ("weight", "bias", "variance_range", "variance_floor")}
    assert adapted.keys() == head | {"backbone.encoder.blocks.3.gain"}
    assert not torch.equal(adapted["head.embedding.weight"][0], learner.head.embedding.weight)


def test_unmatched_adapt_pattern_raises_input_error():
    with pytest.raises(InputError, match=r"'layer4\.\*' matches no weight"):
        build_float64_learner(inner=InnerLoop(adapt="layer4.*"))
