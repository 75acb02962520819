"""A normalizing-flow guide with affine coupling layers (Dinh et al. 2017)."""

from functools import partial
from typing import Annotated, ClassVar

import pyro.distributions as dist
import torch
from pydantic import Field
from pyro.distributions import transforms
from torch import Tensor, nn
from torch.distributions import Distribution

from ppl_meta.component.settings import LayerWidth
from ppl_meta.errors import IncompatibleError
from ppl_meta.guides.base import Guide, Refinement, create_near_zero_linear
from ppl_meta.structures.gaussians import Gaussians, Support


class _CouplingConditioner(nn.Module):
    """Maps half of the noise and a context vector to the shift and log-scale of the other half."""

    def __init__(self, latent: int, hidden: int) -> None:
        super().__init__()
        self.half_size = latent // 2
        self.noise, self.context = nn.Linear(self.half_size, hidden), nn.Linear(latent, hidden, bias=False)
        self.write = create_near_zero_linear(hidden, 2 * (latent - self.half_size))

    def forward(self, noise: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_scale = self.write(torch.tanh(self.noise(noise) + self.context(context))).chunk(2, -1)
        return shift, 2 * torch.tanh(log_scale / 2)


class FlowGuide(Refinement):
    """Standard normal noise, transformed by affine couplings and then by the base guide's mean and scale.

    Args:
        start: The base guide, which gives the mean and variance. The default is the moment-matched guide.
        layers: The number of coupling layers.
        hidden: The hidden width of each coupling layer's network.
    """

    partners: ClassVar = {"likelihood": "sampled"}

    def __init__(
        self,
        start: Guide | None = None,
        layers: Annotated[int, Field(ge=1, le=64)] = 2,
        hidden: LayerWidth = 64,
    ) -> None:
        super().__init__(start)
        self.layers, self.hidden = layers, hidden

    def build(self, latent: int) -> None:
        super().build(latent)
        if latent < 2:
            raise IncompatibleError(
                f"The flow guide couples dimensions, so embedding.latent must be 2 or more; got {latent}."
            )
        self.conditioners = nn.ModuleList(
            _CouplingConditioner(latent, self.hidden) for _ in range(self.layers)
        )

    def forward(self, support: Support, prior: Distribution) -> Distribution:
        loc, var = torch.broadcast_tensors(*self.compute_initial_moments(support, prior))
        latent = loc.shape[-1]
        reversed_indices = torch.arange(latent - 1, -1, -1, device=loc.device)
        flow = []  # Pyro's transforms cache tensors, so they cannot be reused between calls
        for conditioner in self.conditioners:
            flow.append(transforms.AffineCoupling(latent // 2, partial(conditioner, context=loc)))
            flow.append(transforms.Permute(reversed_indices, cache_size=1))
        flow.append(transforms.AffineTransform(loc, var.sqrt(), event_dim=1, cache_size=1))
        noise = Gaussians(torch.zeros_like(loc), torch.ones_like(loc)).distribution()
        return dist.TransformedDistribution(noise, flow)
