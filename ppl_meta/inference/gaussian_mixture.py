"""The predictive of a model whose images are Gaussian around a latent that has a Gaussian guide.

That latent is integrated out exactly. A class's density is then a mixture over the draws of the other
latents, whose parameters come from one run of the model.
"""

import math
from typing import NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_meta.inference.queries import (
    LatentSamples,
    is_query_scoring_site,
    replace_images,
    trace_conditioned_model,
)
from ppl_meta.models.program import Program
from ppl_meta.models.sites import undo_broadcast, unwrap_distribution
from ppl_meta.structures.gaussians import Gaussians


class GaussianMixture(NamedTuple):
    """Under each draw, an image of variance v is N(`loc`, `var` + `variance_factor` · v).

    Each tensor is [draw, task, class, latent]. `variance_factor` may have size 1 in the draws and latents.
    """

    loc: Tensor
    var: Tensor
    variance_factor: Tensor

    def compute_log_densities(self, images: Gaussians, group_size: int) -> Tensor:
        """Return the log-density [group, task, image, class] of `images`.

        Each dimension is averaged over a group of `group_size` draws, as in `create_factorized_reduction`.
        """
        loc, var, factor = (values[:, :, None] for values in self)
        image_var = images.var[:, :1] if images.share_variance else images.var
        var = torch.addcmul(var, factor, image_var[:, :, None])
        elementwise = torch.addcmul(-0.5 * var.log(), (images.loc[:, :, None] - loc).square(), -0.5 / var)
        if group_size > 1:
            elementwise = elementwise.unflatten(0, (-1, group_size)).logsumexp(1)
        return elementwise.sum(-1) - loc.shape[-1] * math.log(group_size * math.sqrt(2 * math.pi))


def create_gaussian_mixture(
    program: Program, latents: LatentSamples, means: Gaussians
) -> GaussianMixture | None:
    """Return the mixture of `program` under `latents`, or None if no site is a Normal of an image's shape.

    `means` [draw, task, class, latent] is the distribution of `program.structure.gaussian_site`.
    """
    structure, support, name = program.structure, latents.support, str(program.structure.gaussian_site)
    ones = torch.ones_like(support.loc[:, 0, :1])
    latents = latents._replace(
        values={**latents.values, name: means.loc.reshape(latents.values[name].shape)},
        support=replace_images(support, Gaussians(ones, ones)),
    )
    sites = trace_conditioned_model(program, latents).values()
    normal = unwrap_distribution([site for site in sites if is_query_scoring_site(structure, site)][-1]["fn"])
    if type(normal) is not dist.Normal or normal.scale.numel() != means.loc.numel():
        return None
    noise_var = undo_broadcast(normal.scale.reshape(means.loc.shape)).square()
    noise_var = noise_var.expand(-1, support.tasks, support.ways, -1)
    if structure.scales_image_variance:
        return GaussianMixture(*means, noise_var)
    return GaussianMixture(means.loc, means.var + noise_var, torch.zeros_like(noise_var[:1, :, :, :1]))
