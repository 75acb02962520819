"""Batch normalization for the head of a learner."""

import torch
from torch import Tensor, nn

from ppl_meta.models.encoders.conv4 import BATCH_NORM_EPSILON


class RunningBatchNorm(nn.Module):
    """Batch normalization of inputs of shape [task, item, channel, ...].

    In training it stores the statistics of the batch in `batch_stats`, from which the learner updates the
    running statistics in `moments`.

    Args:
        channels: The number of channels.
        transductive: Whether each task is normalized with its own statistics, at test time too.
    """

    moments: Tensor

    def __init__(self, channels: int, transductive: bool = False) -> None:
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.register_buffer("moments", torch.stack([torch.zeros(channels), torch.ones(channels)]))
        self.transductive = transductive
        self.batch_stats: list[Tensor] = []

    def forward(self, values: Tensor) -> Tensor:
        values = values.movedim(2, -1)
        mean, var = self.moments
        if self.training or self.transductive:
            dims = tuple(range(self.transductive, values.dim() - 1))
            var, mean = torch.var_mean(values, dims, correction=0, keepdim=True)
        if self.training:
            self.batch_stats = [torch.stack([mean, var]).detach().flatten(1, -2).mean(1)]
        normalized = (values - mean) * torch.rsqrt(var + BATCH_NORM_EPSILON)
        return (normalized * self.gain + self.shift).movedim(-1, 2)
