import torch
from scipy import ndimage

from ppl_meta.diagnostics.shifts import RELATIVE_BLUR_SIGMA, blur_images
from tests.helpers import create_generator


def test_blur_matches_scipy():
    images = torch.rand(1, 2, 1, 25, 25, generator=create_generator(0)).double()
    expected = ndimage.gaussian_filter(
        images.numpy(), RELATIVE_BLUR_SIGMA * 25, mode="nearest", radius=3, axes=(3, 4)
    )
    torch.testing.assert_close(blur_images(images, None), torch.from_numpy(expected))
