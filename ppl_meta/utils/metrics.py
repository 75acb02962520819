"""Metrics of probabilistic predictions. `log_probs` has shape [..., class] and `labels` has shape [...]."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

RELIABILITY_BIN_COUNT = 15


def compute_correctness(log_probs: Tensor, labels: Tensor) -> Tensor:
    """Return 1 where the argmax of `log_probs` equals `labels` and 0 elsewhere, with shape [...]."""
    return (log_probs.argmax(-1) == labels).to(log_probs.dtype)


def compute_log_loss(log_probs: Tensor, labels: Tensor) -> Tensor:
    """Return the negative log-probability of `labels` under `log_probs`, with shape [...]."""
    index = labels.expand(log_probs.shape[:-1])[..., None]
    return -log_probs.gather(-1, index)[..., 0]


def compute_brier_score(log_probs: Tensor, labels: Tensor) -> Tensor:
    """Return the squared distance, in [0, 2], between `log_probs.exp()` and the one-hot `labels`."""
    return log_probs.exp().square().sum(-1) - 2 * (-compute_log_loss(log_probs, labels)).exp() + 1


def compute_entropy(log_probs: Tensor) -> Tensor:
    """Return the entropy of `log_probs` in nats, with shape [...]."""
    return torch.special.entr(log_probs.exp()).sum(-1)


def compute_ci95_half_width(values: Tensor) -> float:
    """Return the half-width of the normal 95% confidence interval for the mean of independent `values`."""
    return 1.96 * float(values.std()) / math.sqrt(len(values))


class ReliabilityBins(NamedTuple):
    """The number, summed confidence and number correct of the predictions in each bin, [..., bin]."""

    count: Tensor  # type: ignore[assignment]
    confidence: Tensor
    hits: Tensor

    @property
    def ece(self) -> Tensor:
        """The expected calibration error, [...]."""
        return (self.hits - self.confidence).abs().sum(-1) / self.count.sum(-1)

    @property
    def mce(self) -> Tensor:
        """The maximum calibration error over the bins, [...]."""
        return ((self.hits - self.confidence).abs() / self.count.clamp(min=1)).amax(-1)


def compute_reliability_bins(
    log_probs: Tensor, labels: Tensor, edges: Tensor | None = None
) -> ReliabilityBins:
    """Bin predictions by their largest probability.

    Args:
        log_probs: [..., query, class].
        labels: [..., query].
        edges: The interior bin edges. The default is `RELIABILITY_BIN_COUNT` bins of equal width.
    """
    confidence = log_probs.amax(-1).exp()
    if edges is None:
        edges = torch.linspace(0, 1, RELIABILITY_BIN_COUNT + 1)[1:-1].to(confidence)
    bins = torch.bucketize(confidence, edges, right=True)
    zeros = confidence.new_zeros((*confidence.shape[:-1], len(edges) + 1))
    columns = torch.ones_like(confidence), confidence, compute_correctness(log_probs, labels)
    return ReliabilityBins(*(zeros.scatter_add(-1, bins, column) for column in columns))
