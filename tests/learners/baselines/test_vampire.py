"""The method against a reference implementation in plain PyTorch."""

import torch
from torch.distributions import Gamma, Normal, kl_divergence
from torch.testing import assert_close

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.training.step import compute_meta_gradient
from ppl_meta.utils.random import derive_keys
from tests.learners.helpers import (
    INNER,
    QUERY_LABELS,
    SUPPORT_LABELS,
    assert_loss_and_gradients,
    build_with_linear_encoder,
    compute_mean_loss,
    flatten_weights,
    sample_standard_noise,
)


def fit_reference_guide(learner, episode):
    """Fit the guide by SVI. Return two draws from it, and its KL divergence from the prior."""
    loc, log_scale = flatten_weights(learner), learner.log_scale.clone()
    prior = Normal(flatten_weights(learner), learner.log_scale.exp())
    for step in range(INNER.steps):
        draws = loc + log_scale.exp() * sample_standard_noise(
            episode, len(loc), 2, derive_keys(episode.keys, step)
        )
        energy = compute_mean_loss(draws, episode.support.images, SUPPORT_LABELS)
        energy = energy + 1e-3 * kl_divergence(Normal(loc, log_scale.exp()), prior).sum()
        gradients = torch.autograd.grad(energy, (loc, log_scale), create_graph=True)
        loc, log_scale = loc - INNER.rate * gradients[0], log_scale - INNER.rate * gradients[1]
    guide = Normal(loc, log_scale.exp())
    return loc + guide.scale * sample_standard_noise(episode, len(loc), 2), kl_divergence(guide, prior).sum()


def test_vampire_loss_matches_reference():
    learner, episode, *_ = build_with_linear_encoder(pm.Vampire, inner=INNER, draws=2, kl_weight=1e-3)
    assert_loss_and_gradients(
        learner,
        episode,
        compute_mean_loss(fit_reference_guide(learner, episode)[0], episode.query, QUERY_LABELS),
    )


def test_scale_decay_matches_adam_weight_decay():
    def take_adam_step(scale_decay, weight_decay):
        learner, episode, *_ = build_with_linear_encoder(
            pm.Vampire, inner=INNER, draws=2, kl_weight=1e-3, scale_decay=scale_decay
        )
        result, gradients = compute_meta_gradient(learner, episode, Execution())
        learner.log_scale.grad = gradients["log_scale"]
        adam = torch.optim.Adam([learner.log_scale], weight_decay=weight_decay)
        adam.step()
        return result.loss, adam.state[learner.log_scale]["exp_avg"], gradients["classifier"]

    assert_close(take_adam_step(1e-3, 0), take_adam_step(0, 1e-3))


def test_abml_loss_matches_reference():
    learner, episode, *_ = build_with_linear_encoder(
        pm.Abml, inner=INNER, draws=2, kl_weight=1e-3, task_count=50
    )
    draws, divergence = fit_reference_guide(learner, episode)
    data_loss = compute_mean_loss(
        draws,
        torch.cat([episode.support.images, episode.query], 1),
        torch.cat([SUPPORT_LABELS, QUERY_LABELS]),
    )
    precision_log_prob = Gamma(*divergence.new_tensor([1, 0.01])).log_prob(learner.log_scale.exp() ** -2)
    hyperprior = (Normal(0, 1).log_prob(flatten_weights(learner)) + precision_log_prob).sum()
    assert_loss_and_gradients(learner, episode, data_loss + 1e-3 * (divergence - hyperprior / 50))
