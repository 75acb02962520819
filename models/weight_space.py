"""The Pyro program of the Bayesian baselines: a network's weights are latent, and labels are observed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import pyro
import pyro.distributions as dist
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution

from ppl_meta.structures.episode import SupportImages


class MaskedLabels(NamedTuple):
    """The `class_indices` [task, image] of a batch, and a `mask` [task, image] that is False for padding."""

    class_indices: Tensor
    mask: Tensor

    @classmethod
    def from_support(cls, support: SupportImages) -> Self:
        """Return the label of each image of `support`."""
        membership, labels = SupportImages.compute_class_membership(support.slots, support.images).max(1)
        return cls(labels, membership > 0)

    @property
    def image_counts(self) -> Tensor:
        """The number of labelled images in each task, [task]."""
        return self.mask.sum(1)


def create_weight_normal(loc: Tensor, scale: Tensor) -> Distribution:
    """Return a diagonal Gaussian over a task's weights. `loc` and `scale` are [task, weight] or [weight]."""
    return dist.Normal(loc.unsqueeze(-2), scale.unsqueeze(-2)).to_event(1)


def create_particle_delta(particles: Tensor) -> Distribution:
    """Return a delta distribution over a task's weights at `particles` [draw, task, weight]."""
    return dist.Delta(particles.unsqueeze(-2), event_dim=1)


def compute_linear_logits(weights: Tensor, features: Tensor) -> Tensor:
    """Apply sampled linear classifiers to features.

    Args:
        weights: [draw, task, class × (feature + 1)], with each class's bias after its weights.
        features: [task, image, feature], with an optional leading draw dimension.

    Returns:
        The logits, [draw, task, image, class].
    """
    rows = weights.unflatten(-1, (-1, features.shape[-1] + 1))
    return features @ rows[..., :-1].mT + rows[..., -1].unsqueeze(-2)


@dataclass
class WeightProgram:
    """A Pyro model and guide whose latent site "weights" holds each task's flattened network weights."""

    proposal: dist.TorchDistribution
    """The guide's distribution over the weights."""
    prior: Callable[[], Distribution] | None = None
    """Returns the prior. It runs in the task plate, so it may add sites. If None, the prior is flat."""
    network: Callable[[Tensor], Tensor] | None = None
    """Maps weights [draw, task, weight] to logits [draw, task, image, class]."""

    def model(self, labels: MaskedLabels) -> None:
        """Sample the weights from the prior, and observe `labels` if there is a `network`."""
        with pyro.plate("tasks", len(labels.mask), dim=-2):
            weights = pyro.sample("weights", self.prior() if self.prior else self.proposal.mask(False))
            if self.network:
                logits = self.network(weights.squeeze(-2))
                with pyro.plate("images", labels.mask.shape[1], dim=-1), poutine.mask(mask=labels.mask):
                    pyro.sample("labels", dist.Categorical(logits=logits), obs=labels.class_indices)

    def guide(self, labels: MaskedLabels) -> Tensor:
        """Sample and return the weights [draw, task, weight] for the tasks of `labels`."""
        with pyro.plate("tasks", len(labels.mask), dim=-2):
            return pyro.sample("weights", self.proposal).squeeze(-2)
