"""The base classes of likelihoods, and helpers for writing their observed sites."""

import math
from typing import ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution

from ppl_meta.component.base import Part
from ppl_meta.models.overrides import is_builtin_class, is_method_stale
from ppl_meta.structures.gaussians import Gaussians, Prototypes, Support


class Likelihood(Part):
    """The base class of likelihoods. A subclass implements `observe` or `logits`; the rest has defaults."""

    kind = "likelihood"
    reads_guide = False
    """Whether `prototypes.distribution` in the model is the guide's distribution instead of the prior."""
    models_images = False
    """Whether it is a density of the embeddings, so that their scale matters and novelty is defined."""
    integrates_latents = False
    """Whether `logits` is the posterior predictive with every latent integrated out, from an exact guide.

    Otherwise it is the model's log-density of a query under each sample of the prototypes.
    """

    def build(self, latent: int) -> None:
        """Create the parameters for embeddings of size `latent`."""

    @property
    def has_logits(self) -> bool:
        """Whether the class implements `logits`. If not, queries are scored by running `observe` on them."""
        return type(self).logits is not Likelihood.logits

    @property
    def is_verified(self) -> bool:
        """Whether its closed form needs no numerical check against `observe` when a learner is built.

        The test suite checks the built-in classes, and the default methods agree by construction.
        """
        cls = type(self)
        methods = "observe", "predictive", "log_density", "prepare"
        if vars(self).keys() & {"logits", *methods}:
            return False
        uses_defaults = all(getattr(cls, name) is getattr(Likelihood, name) for name in methods)
        return uses_defaults or is_builtin_class(cls)

    @property
    def has_stale_logits(self) -> bool:
        """Whether `logits` or `predictive` was written for a base class's `observe`."""
        cls = type(self)
        has_predictive = cls.predictive is not Likelihood.predictive
        return is_method_stale(cls, "predictive" if has_predictive else "logits", "observe")

    def logits(self, images: Gaussians, prototypes: Prototypes) -> Tensor:
        """Return unnormalized class scores for each sample of the prototypes.

        Args:
            images: The embeddings to score, [task, image, latent].
            prototypes: The samples [..., task, class, latent] and their distribution.

        Returns:
            The logits, [..., task, image, class].
        """
        raise NotImplementedError

    def log_density(self, images: Gaussians, prototypes: Distribution) -> Tensor | None:
        """Return log p(image | class), with the prototype integrated out in closed form.

        Args:
            images: The embeddings to score, [task, image, latent].
            prototypes: The distribution of the prototypes, with batch shape [..., task, class].

        Returns:
            [task, image, class], or None if there is no closed form or the likelihood is discriminative.
        """
        return None

    def reads_draws(self, prototypes: Distribution) -> bool:
        """Return whether `predictive` needs samples of `prototypes`, and not only its parameters."""
        return True

    def prepare(self, prototypes: Prototypes, images: Gaussians) -> Prototypes:
        """Precompute the terms of `predictive` that do not depend on the queries.

        Args:
            prototypes: The guide's output.
            images: Two example queries, [task, 2, latent].

        Returns:
            The prototypes to pass to `predictive`.
        """
        return prototypes

    def inherits_prediction(self, base: type["Likelihood"]) -> bool:
        """Return whether `predictive` and `log_density` are those of `base`, whose fast paths then apply."""
        return all(getattr(type(self), name) is getattr(base, name) for name in ("predictive", "log_density"))

    def observe(self, support: Support, prototypes: Prototypes) -> None:
        """Add the observed sites of the support set. This runs in the task plate, and may add latents.

        Args:
            support: The embedded support sets of a batch of tasks.
            prototypes: The samples [..., task, class, latent] and their distribution.
        """
        logits = self.logits(support.images, prototypes)
        observe_images("labels", dist.Categorical(logits=logits), support.labels, support)

    def predictive(self, images: Gaussians, prototypes: Prototypes) -> Tensor:
        """Return the posterior predictive. The default averages the softmax of `logits` over the samples.

        Args:
            images: The query embeddings, [task, image, latent].
            prototypes: The samples [..., task, class, latent] and the guide's distribution.

        Returns:
            The log-probabilities, [task, image, class].
        """
        return logmeanexp_over_draws(self.logits(images, prototypes).log_softmax(-1))


class ImageModel(Likelihood):
    """The base class of densities of the embeddings that implement only `observe`.

    By default the automatic guide infers their latents.
    """

    partners: ClassVar = {"prior": "gaussian", "guide": "automatic"}
    models_images = True


def for_each_shot(values: Tensor, support: Support) -> Tensor:
    """Repeat each class's values once per shot, to align them with `support.images`.

    Args:
        values: A tensor [..., task, class, n], such as the prototypes.
        support: The support set, which gives the number of shots.

    Returns:
        A tensor of shape [..., task, class × shot, n].
    """
    return values.unsqueeze(-2).expand(*values.shape[:-1], support.shots, -1).flatten(-3, -2)


def chosen(options: Tensor, index: Tensor) -> Tensor:
    """Select rows of `options` by an index that may be enumerated.

    Args:
        options: The candidate rows, [..., option, n].
        index: Integer indices [...], which broadcast with the batch shape of `options`.

    Returns:
        The selected rows, [..., n].
    """
    if index.dim() and index.numel() == len(index) == options.shape[-2] and index.dim() >= options.dim() - 1:
        # An enumerated index selects each option once, so broadcasting over the plates is unnecessary.
        selected = options.index_select(-2, index.flatten()).movedim(-2, 0)
        return selected.reshape(len(selected), *[1] * (index.dim() + 1 - selected.dim()), *selected.shape[1:])
    option_indices = torch.arange(options.shape[-2], device=index.device)
    return (options * (index[..., None] == option_indices)[..., None]).sum(-2)


def observe_images(name: str, distribution: Distribution, values: Tensor, support: Support) -> None:
    """Observe one value for each support image, in a plate over the images that masks the padding.

    Args:
        name: The name of the Pyro site.
        distribution: The distribution of one value. Its batch shape broadcasts to [..., task, class × shot].
        values: The observations, [task, class × shot, ...].
        support: The support set, which gives the plate's size and its mask.
    """
    with (
        pyro.plate("images", support.ways * support.shots, dim=-1),
        poutine.mask(mask=support.mask.flatten(1)),
    ):
        pyro.sample(name, distribution, obs=values)


def logmeanexp_over_draws(log_values: Tensor) -> Tensor:
    """Average `log_values` [draw, task, image, class] over the draws, in probability space.

    Returns:
        [task, image, class]. An input without a draw dimension is returned unchanged.
    """
    if log_values.dim() == 3:
        return log_values
    return log_values.logsumexp(0) - math.log(len(log_values))
