import torch
from torch import nn

from ppl_meta.utils.parameters import ZeroInitialization


def test_zero_initialization_leaves_random_buffers_unchanged():
    with ZeroInitialization():
        network = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Embedding(3, 2), nn.BatchNorm1d(2))
        nn.init.trunc_normal_(network[0].weight)
        projection = torch.empty(5).normal_(generator=torch.Generator().manual_seed(0))
    assert not any(weight.any() for weight in network[:2].parameters())
    assert network[2].weight.all() and projection.all()
