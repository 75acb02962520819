"""The epoch-independent hyperprior of E³BM."""

import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from ppl_meta.models.hyperpriors.base import Hyperprior, select_step_row


class _PerStepLinear(PyroModule):
    """A separate linear layer for each inner step."""

    def __init__(self, input_size: int, output_size: int, steps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(steps, output_size, input_size) * (2 / input_size) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(steps, output_size))

    def forward(self, inputs: Tensor, step: Tensor, state: None) -> tuple[Tensor, None]:
        return inputs @ select_step_row(self.weight, step).T + select_step_row(self.bias, step), None


class FullyConnectedHyperprior(Hyperprior):
    """A hyperprior with a separate linear layer for each step. It takes the arguments of `Hyperprior`."""

    def network(self, inputs: int, outputs: int, steps: int) -> nn.Module:
        return _PerStepLinear(inputs, outputs, steps)
