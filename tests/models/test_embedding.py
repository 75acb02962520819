"""The variance link of the Gaussian embedding."""

import torch

from ppl_meta import (
    GaussianEmbedding,
)
from tests.helpers import create_generator


def test_sigmoid_square_link_restricts_variances_to_the_upper_half_of_the_range():
    embedding = GaussianEmbedding(latent=8, spread=2, link="sigmoid-square")
    embedding.build(5)
    var = embedding(10 * torch.randn(1, 100, 5, generator=create_generator(0))).var
    assert 3 <= var.min() < 3.01 and 3.99 < var.max() <= 4
