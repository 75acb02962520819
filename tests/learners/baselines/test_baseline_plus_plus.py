"""The method against a reference implementation in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import ppl_meta as pm
from ppl_meta.learners.baselines import baseline_plus_plus
from tests.learners.helpers import (
    FEATURE_COUNT,
    SUPPORT_LABELS,
    WAYS,
    build_with_linear_encoder,
    predict_log_probs,
)


def test_head_fit_matches_torch_sgd(monkeypatch):
    monkeypatch.setattr(
        baseline_plus_plus, "HEAD_BATCH_SIZE", len(SUPPORT_LABELS)
    )  # the order then does not matter
    learner, episode, support, query = build_with_linear_encoder(pm.BaselinePlusPlus, 6, passes=30)
    head = nn.Linear(FEATURE_COUNT, WAYS, bias=False).double()
    head.weight.data = (
        2 * baseline_plus_plus.sample_uniform(episode.keys, (WAYS, FEATURE_COUNT))[0].double() - 1
    ) / FEATURE_COUNT**0.5
    head = nn.utils.parametrizations.weight_norm(head)
    optimizer = torch.optim.SGD(head.parameters(), 0.01, momentum=0.9, dampening=0.9, weight_decay=1e-3)
    for _ in range(30):
        optimizer.zero_grad()
        F.cross_entropy(2 * head(F.normalize(support.detach())), SUPPORT_LABELS).backward()
        optimizer.step()
    assert_close(predict_log_probs(learner, episode), (2 * head(F.normalize(query))).log_softmax(-1))
