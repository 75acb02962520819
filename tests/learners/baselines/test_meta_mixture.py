"""The method against a reference implementation in plain PyTorch."""

import torch

import ppl_meta as pm
from tests.learners.helpers import (
    INNER,
    QUERY_LABELS,
    SUPPORT_LABELS,
    assert_loss_and_gradients,
    build_with_linear_encoder,
    compute_vector_loss,
    flatten_weights,
    run_reference_maml,
)


def test_loss_matches_reference():
    learner, episode, *_ = build_with_linear_encoder(
        pm.MetaMixture, inner=INNER, components=3, temperature=2.0
    )
    adapted = [run_reference_maml(start, episode) for start in (flatten_weights(learner), *learner.others)]
    support_losses, losses = (
        torch.stack([compute_vector_loss(vector, images, labels) for vector in adapted])
        for images, labels in ((episode.support.images, SUPPORT_LABELS), (episode.query, QUERY_LABELS))
    )
    assert_loss_and_gradients(
        learner, episode, (-len(SUPPORT_LABELS) * support_losses / 2).softmax(0).detach() @ losses
    )
