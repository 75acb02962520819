"""The method against a reference implementation in plain PyTorch."""

import torch
import torch.nn.functional as F

import ppl_meta as pm
from tests.learners.helpers import (
    QUERY_LABELS,
    assert_loss_and_gradients,
    build_with_linear_encoder,
    compute_class_means,
)


def test_loss_matches_reference():
    learner, episode, support, query = build_with_linear_encoder(pm.ProtoNet)
    assert_loss_and_gradients(
        learner,
        episode,
        F.cross_entropy(-torch.cdist(query, compute_class_means(support)).square(), QUERY_LABELS),
    )
