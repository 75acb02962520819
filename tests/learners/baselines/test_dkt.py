"""The method against a reference implementation in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import ppl_meta as pm
from tests.learners.helpers import (
    QUERY_LABELS,
    SUPPORT_LABELS,
    assert_loss_and_gradients,
    build_with_linear_encoder,
    predict_log_probs,
)


def test_loss_and_predictions_match_reference():
    learner, episode, support, query = build_with_linear_encoder(pm.Dkt)
    learner.mean.data += 0.3
    scale, norm = F.softplus(learner.raw_scale), learner.norm

    def compute_noisy_kernel(points):
        return scale * points @ points.T + 0.1 * torch.eye(len(points), dtype=torch.float64)

    points = F.normalize(F.batch_norm(torch.cat([support, query]), None, None, norm.gain, norm.shift, True))
    targets = 2 * F.one_hot(torch.cat([SUPPORT_LABELS, QUERY_LABELS])).T.double() - 1
    evidence = MultivariateNormal(learner.mean.expand(len(points)), compute_noisy_kernel(points)).log_prob(
        targets
    )
    assert_loss_and_gradients(learner, episode, -evidence.mean() / len(points))

    support_points, query_points = (
        F.normalize(support),
        F.normalize(query),
    )  # the running statistics are still 0 and 1
    gain = scale * query_points @ support_points.T @ compute_noisy_kernel(support_points).inverse()
    means = learner.mean + gain @ (targets[:, : len(support_points)].T - learner.mean)
    variances = scale - scale * (gain * (query_points @ support_points.T)).sum(1) + 0.1
    assert_close(predict_log_probs(learner, episode), (2 * means / variances[:, None]).log_softmax(-1))
