"""Conversion of images of any bit depth, transparency and colour space to opaque 8-bit sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageOps

_WHITE_LEVELS = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_HOT_PIXEL_FRACTION = 0.001
_MIN_LEVEL_COUNT = 16
_BACKGROUND_LEVELS = (255, 0, 128)
_MIN_CONTRAST, _MAX_OUTLINE_LOSS_FRACTION = 40, 0.2
_OUTLINE_IMAGE_SIZE = 256
_ICC_PROFILE_MODES = ("L", "RGB", "CMYK")


def convert_to_uint8(values: np.ndarray) -> np.ndarray:
    """Scale `values`, which are 16-bit integers or floats in [0, 1], to uint8.

    Cameras store 10, 12 or 14 bits in 16-bit files with no metadata, so the bit depth is inferred from the
    values.
    """
    low, high = float(values.min()), float(values.max())
    black, white = 0.0, 1.0 if values.dtype.kind == "f" else 65535.0
    if not 0 <= low <= high <= white:
        raise ValueError(f"its values are not between 0 and {white:g}")
    if values.dtype.kind != "f" and (values % 257).any():  # multiples of 257 were scaled up from 8 bits
        max_level = np.quantile(values, 1 - _HOT_PIXEL_FRACTION, method="lower")
        white = next(level for level in _WHITE_LEVELS if max_level <= level)
        if 0 < high - low < white * _MIN_LEVEL_COUNT / 255:  # a narrow range, as from a thermal camera
            black, white = low, high
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return scaled.clip(0, 255).round().astype(np.uint8)


def _select_background_level(image: Image.Image) -> int:
    """Return the first of `_BACKGROUND_LEVELS` that contrasts with the outline of the RGBA `image`."""
    luminance, alpha = np.asarray(
        image.reduce(-(-max(image.size) // _OUTLINE_IMAGE_SIZE)).convert("LA"), float
    ).T
    padded_alpha = np.pad(alpha, 1, "edge")
    min_neighbor_alpha = np.min(
        [
            alpha,
            padded_alpha[:-2, 1:-1],
            padded_alpha[2:, 1:-1],
            padded_alpha[1:-1, :-2],
            padded_alpha[1:-1, 2:],
        ],
        0,
    )
    outline_weights = alpha * (255 - min_neighbor_alpha)
    hidden_outlines = [
        outline_weights[abs(luminance - level) < _MIN_CONTRAST].sum() for level in _BACKGROUND_LEVELS
    ]
    return _BACKGROUND_LEVELS[
        np.maximum(hidden_outlines, _MAX_OUTLINE_LOSS_FRACTION * outline_weights.sum()).argmin()
    ]


def _remove_alpha(image: Image.Image) -> Image.Image:
    """Composite `image` on a contrasting background."""
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    rgba = image.convert("RGBA")
    if rgba.getchannel("A").getextrema() not in ((0, 0), (255, 255)):  # some tools leave alpha unset
        rgba = Image.alpha_composite(
            Image.new("RGBA", image.size, (_select_background_level(rgba),) * 3), rgba
        )
    return rgba.convert(mode)


def normalize_image(image: Image.Image) -> Image.Image:
    """Return `image` with its EXIF orientation applied, no transparency and 8 bits per channel.

    `image` may be modified in place. Its ICC profile is kept in `info`, for `convert_to_srgb`.
    """
    ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these to 255
        image = Image.fromarray(convert_to_uint8(np.asarray(image)))
    if image.has_transparency_data:
        image = _remove_alpha(image)
    if image.mode not in _ICC_PROFILE_MODES:
        image = image.convert("L" if image.mode == "1" else "RGB")
    image.info.pop("transparency", None)  # a WebP file needs the other keys in order to load
    image.info["icc_profile"] = profile
    return image


@lru_cache(32)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from the ICC `profile` to sRGB for images of `mode`.

    The result is None if the profile is invalid for `mode`, or is equivalent to sRGB.
    """
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    test_image = Image.frombytes(mode, (32, 32), np.random.default_rng(0).bytes(32 * 32 * len(mode)))
    difference = np.asarray(transform.apply(test_image), int) - np.asarray(test_image.convert("RGB"))
    return transform if abs(difference).max() > 2 else None


def convert_to_srgb(image: Image.Image, mode: str) -> Image.Image:
    """Apply the ICC profile of `image`, a result of `normalize_image`, and convert to `mode` "L" or "RGB"."""
    profile = image.info.get("icc_profile")
    if profile and (transform := _build_srgb_transform(profile, image.mode)):
        image = transform.apply(image)
    return image if image.mode == mode else image.convert(mode)
