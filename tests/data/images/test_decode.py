"""Decoding of files in every supported format, bit depth and colour space."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw, ImageOps

import ppl_meta as pm
from ppl_meta.data.files import create_image_source
from ppl_meta.data.images.decode import decode_images
from tests.data.image_files import (
    CLASS_NAMES,
    SMOOTH_IMAGE,
    TRAIN_COMMAND,
    encode_heic,
)
from tests.helpers import (
    get_cli_error,
)


def save_and_decode(path, image, **options):
    path.write_bytes(image) if isinstance(image, bytes) else image.save(path, **options)
    return decode_images([create_image_source(str(path))], pm.Framing(3, 30, 30))[0].astype(float)


def make_exif_rotated_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    return SMOOTH_IMAGE.transpose(Image.Transpose.ROTATE_90), {"exif": exif, "quality": 98, "subsampling": 0}


def make_half_transparent_image(mode):
    transparent = SMOOTH_IMAGE.convert("RGBA")
    transparent.paste((0, 0, 0, 0), (0, 0, 60, 90))
    white = SMOOTH_IMAGE.copy()
    white.paste("white", (0, 0, 60, 90))
    return (transparent if mode == "RGBA" else transparent.quantize()), white


def draw_shapes(background, left, right):
    canvas = Image.new("RGBA", (120, 90), background)
    ImageDraw.Draw(canvas).ellipse((10, 10, 50, 80), left)
    ImageDraw.Draw(canvas).rectangle((70, 30, 110, 60), right)
    return canvas


def draw_outlined_ellipse(background):
    canvas = Image.new("RGBA", (120, 90), background)
    ImageDraw.Draw(canvas).ellipse((10, 10, 110, 80), "white", "black", 3)
    return canvas


def scale_to_bit_depth(image, bits):
    return (np.asarray(image) * ((2**bits - 1) / 255)).round().astype(np.uint16)


def add_hot_pixel(values):
    values[0, 0] = 65535
    return values


def encode_with_profile(profile, image):
    """Return the pixel values that display as `image` under `profile`, and the option that embeds it."""
    transform = ImageCms.buildTransform(
        ImageCms.createProfile("sRGB"), io.BytesIO(profile), "RGB", image.mode
    )
    return transform.apply(image.convert("RGB")), {"icc_profile": profile}


TRANSPARENT = (0, 0, 0, 0)
GREY_IMAGE = SMOOTH_IMAGE.convert("L")
DARK_IMAGE, FULL_RANGE_IMAGE = GREY_IMAGE.point(lambda value: value // 8), ImageOps.autocontrast(GREY_IMAGE)
WIDE_GAMUT_PROFILE = imagecodecs.cms_profile("adobergb")
LINEAR_GREY_PROFILE = imagecodecs.cms_profile("gray", gamma=1.0)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
DECODING_CASES = {
    "exif.JPG": (*make_exif_rotated_image(), SMOOTH_IMAGE, 1),
    "grey.png": (GREY_IMAGE, {}, GREY_IMAGE.convert("RGB"), 0),
    "palette.gif": (SMOOTH_IMAGE.quantize(), {}, SMOOTH_IMAGE.quantize().convert("RGB"), 0),
    "alpha.png": (make_half_transparent_image("RGBA")[0], {}, make_half_transparent_image("RGBA")[1], 0),
    "palette alpha.png": (make_half_transparent_image("P")[0], {}, make_half_transparent_image("P")[1], 3),
    "cmyk.jpg": (SMOOTH_IMAGE.convert("CMYK"), {"quality": 98}, SMOOTH_IMAGE, 1),
    "one bit.png": (GREY_IMAGE.convert("1"), {}, GREY_IMAGE.convert("1").convert("RGB"), 0),
    "deep.png": (
        Image.fromarray(np.asarray(GREY_IMAGE).astype(np.uint16) * 257),
        {},
        GREY_IMAGE.convert("RGB"),
        0,
    ),
    "deep.tiff": (
        Image.fromarray(np.asarray(GREY_IMAGE).astype(np.uint16) * 257),
        {},
        GREY_IMAGE.convert("RGB"),
        0,
    ),
    "white art.png": (
        draw_shapes(TRANSPARENT, "white", "white"),
        {},
        draw_shapes("black", "white", "white"),
        0,
    ),
    "white art.gif": (
        draw_shapes(TRANSPARENT, "white", "white"),
        {},
        draw_shapes("black", "white", "white"),
        0,
    ),
    "pale art.png": (draw_shapes(TRANSPARENT, "#eee", "red"), {}, draw_shapes("black", "#eee", "red"), 0),
    "black art.png": (
        draw_shapes(TRANSPARENT, "black", "black").convert("LA"),
        {},
        draw_shapes("white", "black", "black"),
        0,
    ),
    "both.png": (draw_shapes(TRANSPARENT, "white", "black"), {}, draw_shapes("grey", "white", "black"), 0),
    "outlined.png": (draw_outlined_ellipse(TRANSPARENT), {}, draw_outlined_ellipse("white"), 0),
    "alpha unset.png": (
        Image.merge("RGBA", (*SMOOTH_IMAGE.split(), Image.new("L", SMOOTH_IMAGE.size))),
        {},
        SMOOTH_IMAGE,
        0,
    ),
    "10 bits.png": (Image.fromarray(scale_to_bit_depth(GREY_IMAGE, 10)), {}, GREY_IMAGE, 0),
    "12 bits.tiff": (Image.fromarray(scale_to_bit_depth(GREY_IMAGE, 12)), {}, GREY_IMAGE, 0),
    "14 bits.pgm": (Image.fromarray(scale_to_bit_depth(GREY_IMAGE, 14)), {}, GREY_IMAGE, 0),
    "hot pixel.png": (
        Image.fromarray(add_hot_pixel(scale_to_bit_depth(GREY_IMAGE, 10))),
        {},
        GREY_IMAGE,
        0.1,
    ),
    "dark and deep.png": (Image.fromarray(scale_to_bit_depth(DARK_IMAGE, 16)), {}, DARK_IMAGE, 0),
    "thermal.tiff": (
        Image.fromarray(scale_to_bit_depth(FULL_RANGE_IMAGE, 10) + 29_000),
        {},
        FULL_RANGE_IMAGE,
        0,
    ),
    "10-bit colour.png": (imagecodecs.png_encode(scale_to_bit_depth(SMOOTH_IMAGE, 10)), {}, SMOOTH_IMAGE, 0),
    "10-bit alpha.png": (
        imagecodecs.png_encode(scale_to_bit_depth(make_half_transparent_image("RGBA")[0], 10)),
        {},
        make_half_transparent_image("RGBA")[1],
        0,
    ),
    "12-bit colour.tif": (
        imagecodecs.tiff_encode(scale_to_bit_depth(SMOOTH_IMAGE, 12), photometric="rgb"),
        {},
        SMOOTH_IMAGE,
        0,
    ),
    "12-bit planes.tif": (
        imagecodecs.tiff_encode(
            scale_to_bit_depth(SMOOTH_IMAGE, 12).transpose(2, 0, 1).copy(),
            photometric="rgb",
            planarconfig="separate",
        ),
        {},
        SMOOTH_IMAGE,
        0,
    ),
    "deep and turned.png": (
        Image.fromarray(scale_to_bit_depth(GREY_IMAGE.rotate(90, expand=True), 10)),
        make_exif_rotated_image()[1],
        GREY_IMAGE,
        0,
    ),
    "wide gamut.png": (*encode_with_profile(WIDE_GAMUT_PROFILE, SMOOTH_IMAGE), SMOOTH_IMAGE, 1),
    "linear.png": (*encode_with_profile(LINEAR_GREY_PROFILE, GREY_IMAGE), GREY_IMAGE, 1),
    "srgb.png": (SMOOTH_IMAGE, {"icc_profile": SRGB_PROFILE}, SMOOTH_IMAGE, 0),
    "damaged profile.png": (SMOOTH_IMAGE, {"icc_profile": SRGB_PROFILE[:99]}, SMOOTH_IMAGE, 0),
    "phone.HEIC": (
        encode_heic(
            encode_with_profile(WIDE_GAMUT_PROFILE, make_exif_rotated_image()[0])[0],
            exif=make_exif_rotated_image()[1]["exif"].tobytes(),
            icc_profile=WIDE_GAMUT_PROFILE,
            quality=95,
        ),
        {},
        SMOOTH_IMAGE,
        2,
    ),
    "lossless.webp": (SMOOTH_IMAGE, {"lossless": True}, SMOOTH_IMAGE, 0),
    "really a png.jpg": (SMOOTH_IMAGE, {"format": "png"}, SMOOTH_IMAGE, 0),
    "camera.jpeg": (SMOOTH_IMAGE.resize((4000, 3000), 3), {"quality": 95}, SMOOTH_IMAGE, 1),
}


@pytest.mark.parametrize("name", DECODING_CASES)
def test_file_decodes_to_reference_image(name, tmp_path):
    image, options, expected, tolerance = DECODING_CASES[name]
    difference = save_and_decode(tmp_path / name, image, **options) - save_and_decode(
        tmp_path / "clean.png", expected
    )
    assert np.abs(difference).mean() <= tolerance


def make_oversized_png():
    buffer = io.BytesIO()
    Image.new("1", (1, 1)).save(buffer, "png")
    header = b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 1, 0, 0, 0, 0)
    return buffer.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + buffer.getvalue()[33:]


def test_one_error_lists_every_unreadable_image(image_directory, tmp_path):
    corrupt_files = {
        f"{name}/1.png": (image_directory / name / "1.png").read_bytes()[:60] for name in CLASS_NAMES
    }
    corrupt_files |= {
        "class a/empty.jpg": b"",
        "class b/phone.HEIC": b"ftypheic",
        "class c/huge.png": make_oversized_png(),
    }
    for name, content in corrupt_files.items():
        (image_directory / name).write_bytes(content)
    message = get_cli_error(*TRAIN_COMMAND, "--data", image_directory, "--out", tmp_path / "run")
    assert all(name in message for name in corrupt_files) and "limit of 120,000,000 pixels" in message
    assert not (tmp_path / "run").exists()
