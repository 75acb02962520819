"""`MamlEnsemble` against separate `Maml` learners."""

import torch

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.training.step import compute_meta_gradient
from tests.helpers import TOY_IMAGE_SHAPE, sample_toy_episode
from tests.learners.helpers import predict_episode


def test_ensemble_averages_independently_trained_members():
    learner = (
        pm.MamlEnsemble(pm.Conv4(4), pm.InnerLoop(2, 0.1), size=2).build(TOY_IMAGE_SHAPE, ways=3).double()
    )
    members = [
        pm.Maml(pm.Conv4(4), pm.InnerLoop(2, 0.1)).build(TOY_IMAGE_SHAPE, ways=3).double() for _ in range(2)
    ]
    for member, source in zip(members, learner.members, strict=True):
        member.load_state_dict(source.state_dict())
    episode = sample_toy_episode()
    first, second = (predict_episode(member, episode).exp() for member in members)
    assert not torch.allclose(first, second)
    torch.testing.assert_close(predict_episode(learner, episode).exp(), (first + second) / 2)
    gradient = compute_meta_gradient(learner, episode, Execution())[1]["members.1.head.weight"]
    torch.testing.assert_close(
        2 * gradient, compute_meta_gradient(members[1], episode, Execution())[1]["head.weight"]
    )
