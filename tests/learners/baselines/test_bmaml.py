"""The method against a reference implementation in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch.distributions import Gamma, Normal
from torch.testing import assert_close

import ppl_meta as pm
from ppl_meta.learners.baselines import bmaml
from tests.learners.helpers import (
    QUERY_LABELS,
    SUPPORT_LABELS,
    apply_linear,
    assert_loss_and_gradients,
    build_with_linear_encoder,
    predict_log_probs,
)


def test_loss_and_predictions_match_reference():
    learner, episode, support, query = build_with_linear_encoder(
        pm.Bmaml, inner=pm.InnerLoop(1, 0.3), particles=3
    )

    def take_stein_step(particles, features, labels):
        def compute_log_joint(particle):
            weights, precision = particle[:-1], particle[-1].exp()
            prior = Normal(0, precision.rsqrt()).log_prob(weights).sum() + particle[-1]
            prior = prior + Gamma(
                *particle.new_tensor([bmaml.PRECISION_SHAPE, bmaml.PRECISION_RATE])
            ).log_prob(precision)
            return prior - F.cross_entropy(apply_linear(weights, features), labels, reduction="sum")

        bandwidth = torch.pdist(particles.detach()).square().median() / math.log(3)
        directions = []
        for target in particles:
            direction = 0
            for source in particles:
                source = source.clone()
                kernel = (-(source - target).square().sum() / bandwidth).exp()
                score, kernel_gradient = (
                    torch.autograd.grad(v, source, create_graph=True)[0]
                    for v in (compute_log_joint(source), kernel)
                )
                direction = direction + kernel * score + kernel_gradient
            directions.append(direction / 3)
        return particles + 0.3 / len(labels) * torch.stack(directions)

    chasers = take_stein_step(learner.particles, support, SUPPORT_LABELS)
    leaders = take_stein_step(chasers, torch.cat([support, query]), torch.cat([SUPPORT_LABELS, QUERY_LABELS]))
    assert_loss_and_gradients(learner, episode, (chasers - leaders.detach())[:, :-1].square().sum())
    assert_close(
        predict_log_probs(learner, episode).exp(),
        torch.stack([apply_linear(item[:-1], query).softmax(-1) for item in chasers]).mean(0),
    )
