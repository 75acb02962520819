"""Batched augmentation, compared with torchvision."""

import torch
from scipy import stats
from torchvision.transforms import v2

from ppl_meta.data.augmentation import CropFlipJitter
from ppl_meta.utils.random import fork_seeded_rng
from tests.helpers import CPU


def test_crop_box_distribution_matches_torchvision():
    for width, height in (
        (900, 600),
        (400, 4000),
    ):  # the second seldom fits, and falls back to a central crop
        with fork_seeded_rng(0, CPU):
            image = torch.empty(0, height, width)
            expected = torch.tensor(
                [v2.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
            )
        actual = CropFlipJitter().sample_crop_boxes(torch.arange(5000), torch.full((5000,), width / height))
        for column, side, values in zip((1, 0, 3, 2), (width, height) * 2, actual, strict=True):
            assert stats.ks_2samp((side * values).round(), expected[:, column]).pvalue > 0.001


def test_crop_flip_and_jitter_match_torchvision():
    ramp = torch.linspace(0, 1, 200)
    image = torch.stack([ramp.expand(200, -1), ramp[:, None].expand(-1, 200), torch.full((200, 200), 0.3)])
    keys, aspects, crop_only = torch.arange(200), torch.ones(200), CropFlipJitter(jitter=0)
    flip_count = 0
    for actual, *box in zip(
        crop_only(image.expand(200, -1, -1, -1), keys, aspects, 20),
        *crop_only.sample_crop_boxes(keys, aspects),
        strict=True,
    ):
        left, top, width, height = (round(200 * float(value)) for value in box)
        expected = v2.functional.resized_crop(image, top, left, height, width, [20, 20], antialias=False)
        flipped = bool(actual[0, 0, 0] > actual[0, 0, -1])
        torch.testing.assert_close(actual, expected.flip(-1) if flipped else expected, rtol=0, atol=0.01)
        flip_count += flipped
    assert 75 < flip_count < 125

    expected = v2.functional.adjust_saturation(
        v2.functional.adjust_contrast(v2.functional.adjust_brightness(image, 1.3), 0.7), 1.4
    )
    torch.testing.assert_close(
        crop_only.adjust_colors(image[None], torch.tensor([[1.3, 0.7, 1.4]]))[0], expected, rtol=0, atol=1e-3
    )
