"""A prior that is conditioned on each class's side information (Xing et al. 2019)."""

from typing import Annotated

from pydantic import Field
from torch import nn
from torch.distributions import Distribution

from ppl_meta.component.settings import PositiveFloat, SideInformationSize
from ppl_meta.models.priors.gaussian import GaussianPrior
from ppl_meta.structures.gaussians import Gaussians, Support


class SideInformationPrior(GaussianPrior):
    """prototype ~ N(a learned linear map of the class's vector, scale²). It allows zero-shot classes.

    Args:
        size: The length of each class's vector, such as its attributes or an embedding of its name.
        scale: The initial value of each dimension's learned scale.
    """

    def __init__(
        self, size: Annotated[SideInformationSize, Field(ge=1)] = 8, scale: PositiveFloat = 1.0
    ) -> None:
        super().__init__(scale)
        self.side_size = size

    def build(self, latent: int) -> None:
        super().build(latent)
        self.read = nn.Linear(self.side_size, latent, bias=False)

    def forward(self, support: Support) -> Distribution:
        loc, var = self.get_moments()
        return Gaussians(loc + self.read(support.side), var).distribution()
