"""The objectives of the inner loop. Each returns one loss per task."""

import math
from typing import Annotated

from pydantic import Field
from torch import Tensor

from ppl_meta.component.base import Part
from ppl_meta.component.settings import NonNegativeFloat, SampleCount
from ppl_meta.inference.traces import estimate_elbo_terms
from ppl_meta.models.program import Program
from ppl_meta.structures.gaussians import Support


class Objective(Part):
    """The base class of the losses that the inner loop minimises.

    Args:
        particles: The number of draws from the guide that estimate the loss.
        kl_weight: The weight of the KL term.
        kl_warm_up: The number of meta-updates over which that weight rises linearly to `kl_weight`.
    """

    kind = "objective"

    def __init__(
        self,
        particles: SampleCount = 8,
        kl_weight: NonNegativeFloat = 1.0,
        kl_warm_up: Annotated[int, Field(ge=0)] = 0,
    ) -> None:
        super().__init__()
        self.particles, self.kl_weight, self.kl_warm_up = particles, kl_weight, kl_warm_up

    def weight_after(self, updates: Tensor) -> Tensor:
        """Return the KL weight after `updates` meta-updates."""
        return self.kl_weight * ((updates + 1) / max(self.kl_warm_up, 1)).clamp(max=1)

    def forward(self, program: Program, support: Support, keys: Tensor, kl_weight: Tensor | float) -> Tensor:
        """Return the loss [task] of `program` on `support`, given random `keys` [task] and `kl_weight`."""
        raise NotImplementedError


def _count_support_images(support: Support) -> Tensor:
    return support.counts.sum((1, 2))


class Elbo(Objective):
    """The negative ELBO per support image. Each KL is analytic where it has a closed form.

    It takes the arguments of `Objective`.
    """

    def forward(self, program: Program, support: Support, keys: Tensor, kl_weight: Tensor | float) -> Tensor:
        terms = estimate_elbo_terms(program, support, keys, self.particles, analytic=True)
        return (kl_weight * terms.divergence - terms.log_likelihood).mean(0) / _count_support_images(support)


class AbpmlObjective(Objective):
    """The loss of Sun et al. 2021: the likelihood per image plus the KL per class.

    It takes the arguments of `Objective`.
    """

    def forward(self, program: Program, support: Support, keys: Tensor, kl_weight: Tensor | float) -> Tensor:
        terms = estimate_elbo_terms(program, support, keys, self.particles, analytic=True)
        return (
            kl_weight * terms.divergence / support.ways
            - terms.log_likelihood / _count_support_images(support)
        ).mean(0)


class ImportanceWeighted(Objective):
    """The negative importance-weighted bound of Burda et al. 2016, per support image.

    It takes the arguments of `Objective`.
    """

    def forward(self, program: Program, support: Support, keys: Tensor, kl_weight: Tensor | float) -> Tensor:
        terms = estimate_elbo_terms(program, support, keys, self.particles, analytic=False)
        log_ratios = terms.log_likelihood - kl_weight * terms.divergence
        return (math.log(self.particles) - log_ratios.logsumexp(0)) / _count_support_images(support)
