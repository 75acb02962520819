"""`Maml` against a reference implementation in plain PyTorch."""

import torch

import ppl_meta as pm
from ppl_meta.training.methods import get_method_settings
from tests.learners.helpers import (
    INNER,
    QUERY_LABELS,
    assert_loss_and_gradients,
    build_with_linear_encoder,
    compute_vector_loss,
    run_reference_maml,
)


def test_first_order_loss_matches_reference():
    assert get_method_settings("first-order-maml", "omniglot")["inner"]["order"] == 1
    learner, episode, *_ = build_with_linear_encoder(
        pm.Maml, inner=pm.InnerLoop(INNER.steps, INNER.rate, order=1, adapt="all")
    )
    classifier = torch.cat([learner.head.weight, learner.head.bias], 1)
    start = torch.cat([learner.backbone.encoder.module.matrix.flatten(), classifier.flatten()])
    assert_loss_and_gradients(
        learner,
        episode,
        compute_vector_loss(
            run_reference_maml(start, episode, first_order=True), episode.query, QUERY_LABELS
        ),
    )
