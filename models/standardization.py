"""Standardization of embeddings to the scale that maximizes the evidence, with a separate temperature.

The query loss uses the embedding variance as a softmax temperature, which makes it many times the empirical
within-class variance. A generative model with that variance would favor large classes and detect no novel
inputs.
"""

import torch
from torch import Tensor, nn

from ppl_meta.structures.gaussians import Gaussians, Support
from ppl_meta.utils.parameters import Weights

_MIN_VARIANCE_RATIO, _EPSILON = 0.01, 1e-12


class EmbeddingStandardization(nn.Module):
    """The running statistics that give the prototypes mean 0 and variance 1, and calibrate image variances.

    Before the first update they define the identity map.

    Args:
        latent: The size of an embedding.
    """

    centre: Tensor
    between: Tensor
    """The variance of the prototypes."""
    tempering: Tensor
    """The ratio of the within-class variance to the embedding variance. It multiplies the log-densities."""

    def __init__(self, latent: int) -> None:
        super().__init__()
        for name, value in create_identity_standardization(latent).items():
            self.register_buffer(name, value)


def create_identity_standardization(latent: int) -> Weights:
    """Return the statistics that leave embeddings of size `latent` unchanged."""
    return {"centre": torch.zeros(latent), "between": torch.ones(()), "tempering": torch.ones(())}


def standardize_embeddings(images: Gaussians, stats: Weights) -> Gaussians:
    """Standardize `images` [..., image, latent] with `stats`, the buffers of `EmbeddingStandardization`."""
    var = images.var[..., :1, :] if images.share_variance else images.var
    loc = (images.loc - stats["centre"]) * stats["between"].rsqrt()
    return Gaussians(loc, (var * (stats["tempering"] / stats["between"])).expand_as(loc))


def estimate_standardization_stats(support: Support) -> Weights:
    """Estimate the buffers of `EmbeddingStandardization` from `support`, by restricted maximum likelihood."""
    means, latent = support.product(), support.loc.shape[-1]
    squared_residuals = support.class_sum((support.loc - means.loc[:, :, None]).square() / support.var).sum()
    tempering = (squared_residuals / (latent * (support.counts - 1).sum())).clamp(min=_EPSILON)
    mean_var, center = torch.var_mean(means.loc, (0, 1))
    between = mean_var.mean() - tempering * means.var.mean()
    min_between = _MIN_VARIANCE_RATIO * tempering * (means.var * support.counts).mean()
    return {"centre": center, "between": torch.maximum(between, min_between), "tempering": tempering}
