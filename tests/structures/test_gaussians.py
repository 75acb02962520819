"""Diagonal Gaussian densities, compared with `torch.distributions`."""

import pytest
import torch

from ppl_meta.structures.gaussians import Gaussians, compute_pairwise_log_density


@pytest.mark.parametrize("particle_shape", [(), (4,)])
def test_pairwise_log_density_is_accurate_far_from_origin(particle_shape):
    generator = torch.Generator().manual_seed(0)
    gaussians = Gaussians(
        1e4 + torch.randn(2, 5, 3, generator=generator), 0.5 + torch.rand(2, 5, 3, generator=generator)
    )
    points = 1e4 + torch.randn(*particle_shape, 2, 6, 3, generator=generator)
    expected = gaussians.unsqueeze(-2).distribution().log_prob(points.unsqueeze(-3))
    torch.testing.assert_close(compute_pairwise_log_density(gaussians, points, points), expected)
