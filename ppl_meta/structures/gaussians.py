"""Diagonal Gaussian embeddings of images: the inputs of priors, guides and likelihoods."""

import math
from typing import NamedTuple, Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

MIN_PRECISION = 1e-12
"""The lower bound on precisions, which applies to a class with no images."""


class Gaussians(NamedTuple):
    """Diagonal Gaussians with the means `loc` and the variances `var`, each [..., latent]."""

    loc: Tensor
    var: Tensor

    def distribution(self) -> Distribution:
        """Return the Gaussians as a distribution with event shape [latent]."""
        return dist.Normal(self.loc, self.var.sqrt()).to_event(1)

    @property
    def share_variance(self) -> bool:
        """Whether `var` is broadcast along dimension -2, so that those Gaussians have equal variances."""
        return self.var.shape[-2] == 1 or self.var.stride(-2) == 0

    def unsqueeze(self, dim: int) -> "Gaussians":
        """Return the Gaussians with a dimension of size 1 inserted at `dim`."""
        return Gaussians(self.loc.unsqueeze(dim), self.var.unsqueeze(dim))

    def times(self, other: "Gaussians") -> "Gaussians":
        """Return the normalised product of these densities and those of `other`."""
        gain = self.var / (self.var + other.var)
        return Gaussians(self.loc + gain * (other.loc - self.loc), gain * other.var)

    @classmethod
    def of(cls, distribution: Distribution) -> Self | None:
        """Return the mean and variance of `distribution`, or None if it is not a diagonal Gaussian."""
        base = getattr(distribution, "base_dist", None)
        if isinstance(distribution, torch.distributions.Independent) and isinstance(base, dist.Normal):
            return cls(base.mean, base.variance)
        return None


class GaussianQuadraticForm(NamedTuple):
    """The coefficients of n Gaussian log-densities as quadratic forms in `point - origin`.

    Evaluating them by matrix products avoids an intermediate tensor of shape [..., n, m, latent].
    """

    origin: Tensor
    linear: Tensor
    precision: Tensor
    constant: Tensor

    @classmethod
    def from_gaussians(cls, gaussians: Gaussians, class_locs: Tensor) -> Self:
        """Compute the coefficients of `gaussians` [..., n, latent].

        The origin is the mean of `class_locs` [..., class, latent], which limits cancellation error.
        """
        origin = class_locs.detach().mean(-2, keepdim=True)
        if origin.dim() == 4:  # an origin for each particle would expand `gaussians` over the particles
            origin = origin.mean(0)
        loc = gaussians.loc - origin
        linear = loc / gaussians.var
        constant = (linear * loc + (2 * math.pi * gaussians.var).log()).sum(-1, keepdim=True)
        return cls(origin, linear, gaussians.var.reciprocal(), constant)

    def compute_log_density(self, points: Tensor) -> Tensor:
        """Return the log-densities [..., n, m] of `points` [..., m, latent]."""
        points = points - self.origin
        return (
            _compute_dot_products(self.linear, points)
            - (_compute_dot_products(self.precision, points.square()) + self.constant) / 2
        )


def _compute_dot_products(rows: Tensor, points: Tensor) -> Tensor:
    """Return `rows @ points.mT` without copying an operand that lacks the particle dimension."""
    if rows.dim() == points.dim():
        return rows @ points.mT
    return torch.einsum("...nd,...md->...nm", rows, points)


def compute_pairwise_log_density(gaussians: Gaussians, points: Tensor, class_locs: Tensor) -> Tensor:
    """Return the log-density [..., n, m] of each of m points under each of n Gaussians.

    Args:
        gaussians: [..., n, latent].
        points: [..., m, latent].
        class_locs: [..., class, latent]. Their mean is subtracted first, for numerical stability.
    """
    return GaussianQuadraticForm.from_gaussians(gaussians, class_locs).compute_log_density(points)


class Unlabelled(NamedTuple):
    """The embedded support images that have no label."""

    loc: Tensor
    """[task, image, latent]"""
    var: Tensor
    """[task, image, latent]"""
    mask: Tensor
    """[task, image]: False for padding."""


class Support(NamedTuple):
    """The embedded support sets of a batch of tasks. Padding is finite, and False in `mask`."""

    loc: Tensor
    """[task, class, shot, latent]"""
    var: Tensor
    """[task, class, shot, latent]"""
    mask: Tensor
    """[task, class, shot]: False for padding."""
    unadapted: "Support | None" = None
    """The same images embedded with the meta-learned weights, for a prior that sets `reads_unadapted`."""
    unlabelled: Unlabelled | None = None
    """The unlabelled images, if the model observes them. There is at least one, which may be padding."""
    side: Tensor | None = None
    """[task, class, n]: side information, such as attributes, for a program with a `side_size`."""

    @classmethod
    def gather(cls, images: Gaussians, slots: Tensor) -> Self:
        """Group the embeddings `images` [task, image, latent] by the indices `slots` [task, class, shot]."""
        index = slots.clamp(min=0).flatten(1)[..., None].expand(-1, -1, images.loc.shape[-1])
        loc, var = (values.gather(1, index).unflatten(1, slots.shape[1:]) for values in images)
        return cls(loc, var, slots >= 0)

    @property
    def tasks(self) -> int:
        """The number of tasks."""
        return self.loc.shape[0]

    @property
    def ways(self) -> int:
        """The number of classes in each task."""
        return self.loc.shape[1]

    @property
    def shots(self) -> int:
        """The size of the largest class."""
        return self.loc.shape[2]

    @property
    def counts(self) -> Tensor:
        """[task, class, 1]: images per class, shaped to broadcast against prototypes."""
        return self.mask.sum(2, keepdim=True).to(self.loc.dtype)

    @property
    def images(self) -> Gaussians:
        """[task, class × shot, latent]: the embeddings, aligned with `labels` and `mask.flatten(1)`."""
        return Gaussians(self.loc.flatten(1, 2), self.var.flatten(1, 2))

    @property
    def labels(self) -> Tensor:
        """[task, class × shot]: the class index of each entry of `images`."""
        classes = torch.arange(self.ways, device=self.mask.device)
        return classes[:, None].expand(self.mask.shape).flatten(1)

    def class_sum(self, values: Tensor) -> Tensor:
        """Sum `values` [..., task, class, shot, n] over the unmasked shots, giving [..., task, class, n]."""
        return values.where(self.mask[..., None], 0).sum(-2)

    def class_mean(self, values: Tensor) -> Tensor:
        """Average `values` like `class_sum`. The result is 0 for a class with no images."""
        return self.class_sum(values) / self.counts.clamp(min=1)

    def task_mean(self, values: Tensor) -> Tensor:
        """Average `values` [task, class, shot, n] over all images of each task, giving [task, 1, n]."""
        return self.class_sum(values).sum(-2, keepdim=True) / self.counts.sum(-2, keepdim=True)

    def product(self) -> Gaussians:
        """Return the normalised product of each class's Gaussians, [task, class, latent]."""
        var = self.class_sum(self.var.reciprocal()).clamp(min=MIN_PRECISION).reciprocal()
        return Gaussians(var * self.class_sum(self.loc / self.var), var)

    def geometric_mean(self) -> Gaussians:
        """Return the normalised geometric mean of each class's Gaussians (Sun et al. 2021, Eq. 6)."""
        loc, var = self.product()
        return Gaussians(loc, var * self.counts)


class Prototypes(NamedTuple):
    """The class prototypes, as passed to a likelihood."""

    draws: Tensor
    """[..., task, class, latent]: samples of the prototypes."""
    distribution: Distribution
    """In prediction, the guide's distribution. In the model, see `Likelihood.reads_guide`."""
    unseen: Distribution | None = None
    """The prior of a class absent from the support set, with batch shape [..., task, 1], or None."""
