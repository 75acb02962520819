"""Samples embeddings from a model whose class covariances are integrated out, and so have no site."""

import torch
from torch import Tensor
from torch.distributions import Chi2

from ppl_meta.models.distributions.normal_inverse_wishart import NormalInverseWishart
from ppl_meta.utils.linalg import compute_cholesky_or_nan


def sample_niw_embeddings(classes: NormalInverseWishart, shape: torch.Size) -> Tensor:
    """Sample embeddings of `shape` [..., class, shot, latent], with one mean and covariance per class."""
    row_count = shape[-2] + 1  # the last row is the noise of the mean
    noise = torch.randn(*shape[:-2], row_count, shape[-1], dtype=classes.loc.dtype)
    if classes.is_full_covariance:
        # Rows that share an inverse-Wishart covariance are matrix-t, so a row-by-row Wishart suffices.
        degrees_of_freedom = (classes.df + torch.arange(row_count).flip(0)).expand(*shape[:-2], row_count)
        bartlett = noise.new_empty(*shape[:-2], row_count, row_count).normal_().tril(-1)
        bartlett = bartlett + Chi2(degrees_of_freedom).sample().sqrt().diag_embed()
        noise = torch.linalg.solve_triangular(bartlett.mT, noise, upper=True)
        noise = torch.einsum("...ij,...nj->...ni", compute_cholesky_or_nan(classes.scatter), noise)
    else:
        chi_square = Chi2(classes.df.expand(*shape[:-2], shape[-1])).sample()
        noise = noise * (classes.scatter / chi_square).sqrt().unsqueeze(-2)
    means = classes.loc + noise[..., -1, :] * classes.mean_pseudo_count.rsqrt()
    return means.unsqueeze(-2) + noise[..., :-1, :]
