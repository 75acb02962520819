"""Test-time augmentation: the views of an image whose features are averaged."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

ShiftPixels = Annotated[int, Field(ge=0, le=16)]


def _shift_diagonally(images: Tensor, offset: int) -> Tensor:
    """Translate `images` by `offset` pixels along both axes, with replicate padding."""
    rows, columns = (
        (torch.arange(size, device=images.device) + offset).clamp(0, size - 1) for size in images.shape[-2:]
    )
    return images[..., rows[:, None], columns]


def create_test_time_views(images: Tensor, mirror: bool, shift: int) -> list[Tensor]:
    """Return 1, 2 or 4 views of `images` [..., height, width].

    `mirror` adds the horizontal flip. A nonzero `shift` replaces each view with two, translated diagonally by
    plus and minus `shift` pixels.
    """
    views = [images, images.flip(-1)] if mirror else [images]
    if not shift:
        return views
    return [_shift_diagonally(view, offset) for view in views for offset in (shift, -shift)]


def describe_view_averaging(mirror: bool, shift: int) -> list[str]:
    """Return the labels that a result shows for the settings `mirror` and `shift`."""
    return ["mirror-averaged"] * mirror + ["shift-averaged"] * bool(shift)
