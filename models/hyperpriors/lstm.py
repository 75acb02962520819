"""The epoch-dependent hyperprior of E³BM."""

import torch
import torch.nn.functional as F
from pyro.nn import PyroModule
from torch import Tensor, nn

from ppl_meta.models.hyperpriors.base import Hyperprior

LstmState = tuple[Tensor, Tensor]


class _LstmCell(PyroModule):
    """An `nn.LSTMCell` with explicit gates, so that Inductor can fuse them."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        for name, weight in nn.LSTMCell(input_size, hidden_size).named_parameters():
            setattr(self, name, weight)

    def forward(self, inputs: Tensor, step: Tensor, state: LstmState | None) -> tuple[Tensor, LstmState]:
        hidden, cell = state or (inputs.new_zeros(len(inputs), self.hidden_size),) * 2
        gates = F.linear(inputs, self.weight_ih, self.bias_ih)
        gates = gates + F.linear(hidden, self.weight_hh, self.bias_hh)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * torch.tanh(candidate)
        hidden = output_gate.sigmoid() * torch.tanh(cell)
        return hidden, (hidden, cell)


class LstmHyperprior(Hyperprior):
    """A hyperprior whose output is the hidden state of an LSTM over the inner steps.

    It takes the arguments of `Hyperprior`.
    """

    def network(self, inputs: int, outputs: int, steps: int) -> nn.Module:
        return _LstmCell(inputs, outputs)
