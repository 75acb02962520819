"""The base class of the distributions that integrate out a covariance."""

import copy
from typing import ClassVar, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints


class BroadcastingDistribution(TorchDistribution):
    """A distribution over real vectors with mean `loc`, whose parameters broadcast to any batch shape.

    `expand` shares the parameters, so that no matrix is copied or factorized twice.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real_vector
    loc: Tensor

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    @property
    def mean(self) -> Tensor:
        return self.loc.expand(self.shape())
