"""Neighborhood components analysis (Goldberger et al. 2004) as a Pyro model's leave-one-out predictive."""

import math

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro import poutine
from torch import Tensor, nn

_INITIAL_CONCENTRATION = 10.0


class NeighborhoodLoss(nn.Module):
    """Each image is a von Mises-Fisher sample around another image of the batch, whose label it inherits.

    A prototype loss contracts each class to one point. This loss requires only a nearby image of the same
    class, and the resulting features transfer better to new classes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.log_concentration = nn.Parameter(torch.tensor(math.log(_INITIAL_CONCENTRATION)))

    def model(self, directions: Tensor, labels: Tensor) -> None:
        """Observe each of `labels` [image], given the other labels and unit `directions` [image, feature]."""
        indices = torch.arange(len(labels), device=labels.device)
        affinity = self.log_concentration.exp() * directions @ directions.T
        neighbor_probs = affinity.masked_fill(indices[:, None] == indices, -math.inf).softmax(-1)
        # A class is identified by the index of its first image, so the batch size bounds the class count.
        class_ids = indices.where(labels[:, None] == labels, len(labels)).amin(-1)
        label_probs = neighbor_probs @ (class_ids[:, None] == indices).to(neighbor_probs.dtype)
        with pyro.plate("images", len(labels), subsample=indices):
            pyro.sample("label", dist.Categorical(label_probs, validate_args=False), obs=class_ids)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the negative log-likelihood [image] of each label.

        Args:
            features: The centered features, [image, feature].
            labels: The class indices, [image]. Each class must occur at least twice.
        """
        with poutine.block():
            site = poutine.trace(self.model).get_trace(F.normalize(features, dim=-1), labels).nodes["label"]
        return -site["fn"].log_prob(site["value"])
