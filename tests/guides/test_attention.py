"""The attention guide against the closed-form posterior."""

import ppl_meta as pm
from tests.guides.linear_gaussian import (
    assert_training_recovers_posterior,
)


def test_attention_guide_learns_the_posterior():
    assert_training_recovers_posterior(pm.AttentionGuide(16))
