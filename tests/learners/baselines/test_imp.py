"""The method against a reference implementation in plain PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F

import ppl_meta as pm
from tests.learners.helpers import (
    FEATURE_COUNT,
    QUERY_LABELS,
    WAYS,
    assert_loss_and_gradients,
    build_with_linear_encoder,
    compute_class_means,
)


@pytest.mark.parametrize(("concentration", "clusters"), [(1e-5, 1), (1e100, 3)])
def test_loss_matches_reference(concentration, clusters):
    learner, episode, support, query = build_with_linear_encoder(
        pm.Imp, concentration=concentration, variance=0.01
    )
    variance, scores = learner.log_variance.exp(), []
    between_variance = compute_class_means(support).var(0).mean()
    threshold = (
        -2 * variance * math.log(concentration)
        + FEATURE_COUNT * variance * (1 + between_variance / variance).log()
    )
    for points in support.chunk(WAYS):
        centers = points.mean(0, keepdim=True)
        for point in points:
            if (point - centers).square().sum(1).min() > threshold:
                centers = torch.cat([centers, point[None]])
        assert len(centers) == clusters
        responsibilities = (-torch.cdist(points, centers).square() / (2 * variance)).softmax(1).detach()
        centers = (responsibilities.T @ points / responsibilities.sum(0)[:, None])[
            responsibilities.sum(0) >= 1e-3
        ]
        scores.append((-torch.cdist(query, centers).square() / (2 * variance)).amax(1))
    assert_loss_and_gradients(learner, episode, F.cross_entropy(torch.stack(scores, 1), QUERY_LABELS))
