"""The method against a reference implementation in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence

import ppl_meta as pm
from tests.learners.helpers import (
    QUERY_LABELS,
    SUPPORT_LABELS,
    WAYS,
    apply_linear,
    assert_loss_and_gradients,
    build_with_linear_encoder,
    compute_class_means,
    sample_standard_noise,
)


def create_amortized_guide(learner, means):
    loc, log_variance = (
        torch.cat([weights(means), bias(means)], 1).flatten()
        for weights, bias in (learner.locs, learner.log_variances)
    )
    return Normal(loc, (log_variance / 2).exp())


def test_versa_loss_matches_reference():
    learner, episode, support, query = build_with_linear_encoder(pm.Versa, draws=4)
    guide = create_amortized_guide(learner, compute_class_means(support))
    draws = guide.loc + guide.scale * sample_standard_noise(episode, len(guide.loc), 4)
    probabilities = torch.stack([apply_linear(weights, query).softmax(-1) for weights in draws]).mean(0)
    assert_loss_and_gradients(learner, episode, F.nll_loss(probabilities.log(), QUERY_LABELS))


def test_amortized_vi_loss_matches_reference():
    learner, episode, support, query = build_with_linear_encoder(pm.AmortizedVi, draws=4)
    features, labels = torch.cat([support, query]), torch.cat([SUPPORT_LABELS, QUERY_LABELS])
    guide = create_amortized_guide(
        learner, torch.stack([features[labels == label].mean(0) for label in range(WAYS)])
    )
    draws = guide.loc + guide.scale * sample_standard_noise(episode, len(guide.loc), 4)
    data_loss = torch.stack(
        [F.cross_entropy(apply_linear(weights, features), labels) for weights in draws]
    ).mean()
    assert_loss_and_gradients(
        learner, episode, data_loss + kl_divergence(guide, Normal(0, 1)).sum() / len(labels)
    )
