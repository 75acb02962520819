"""The method against a reference implementation in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import ppl_meta as pm
from tests.learners.helpers import FEATURE_COUNT, SUPPORT_LABELS, build_with_linear_encoder, predict_log_probs


def test_predictions_match_reference():
    learner, episode, support, query = build_with_linear_encoder(pm.MatchingNet)
    bidirectional_lstm = nn.LSTM(FEATURE_COUNT, FEATURE_COUNT, bidirectional=True).double()
    for cell, suffix in ((learner.ahead, "_l0"), (learner.back, "_l0_reverse")):
        for name, value in cell.named_parameters():
            getattr(bidirectional_lstm, name + suffix).data = value.data
    keys = support + sum(bidirectional_lstm(support)[0].chunk(2, -1))
    hidden, cell_state = query, torch.zeros_like(query)
    for _ in support:
        attention_output = (hidden @ keys.T).softmax(-1) @ keys
        hidden, cell_state = learner.reader(torch.cat([query, attention_output], 1), (hidden, cell_state))
        hidden = hidden + query
    attention = (100 * F.cosine_similarity(hidden[:, None], keys, dim=-1).relu()).softmax(-1)
    assert_close(
        predict_log_probs(learner, episode).exp(),
        attention @ F.one_hot(SUPPORT_LABELS).double(),
        rtol=0,
        atol=1e-5,
    )
