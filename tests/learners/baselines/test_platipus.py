"""The method against a reference implementation in plain PyTorch."""

import torch
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

import ppl_meta as pm
from tests.learners.helpers import (
    INNER,
    QUERY_LABELS,
    SUPPORT_LABELS,
    assert_loss_and_gradients,
    build_with_linear_encoder,
    compute_mean_loss,
    compute_vector_gradient,
    compute_vector_loss,
    flatten_weights,
    predict_log_probs,
    run_reference_maml,
    sample_standard_noise,
)


def test_loss_and_predictions_match_reference():
    learner, episode, *_ = build_with_linear_encoder(pm.Platipus, inner=INNER, draws=2)
    mean = flatten_weights(learner)
    prior = Normal(
        mean - learner.prior_step * compute_vector_gradient(mean, episode.support.images, SUPPORT_LABELS),
        learner.prior_log_scale.exp(),
    )
    guide = Normal(
        mean - learner.guide_step * compute_vector_gradient(mean, episode.query, QUERY_LABELS),
        learner.guide_log_scale.exp(),
    )
    guide_particles, prior_particles = (
        [
            run_reference_maml(start, episode)
            for start in item.loc + item.scale * sample_standard_noise(episode, len(mean), 2)
        ]
        for item in (guide, prior)
    )
    assert_loss_and_gradients(
        learner,
        episode,
        compute_mean_loss(guide_particles, episode.query, QUERY_LABELS)
        + 0.1 * kl_divergence(guide, prior).sum(),
    )
    assert_close(
        predict_log_probs(learner, episode)[0, 0].exp(),
        torch.stack(
            [
                (-compute_vector_loss(item, episode.query[:, :1], QUERY_LABELS[:1])).exp()
                for item in prior_particles
            ]
        ).mean(),
    )
