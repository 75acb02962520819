"""Content-aware resizing."""

import pytest
from PIL import Image, ImageDraw

import ppl_meta as pm
from ppl_meta.data.files import create_image_source
from ppl_meta.data.images.decode import decode_images


@pytest.mark.parametrize(("size", "corner"), [((360, 120), (0, 0)), ((120, 600), (0, 480))])
def test_keep_aspect_preserves_subject_aspect_ratio(size, corner, tmp_path):
    canvas, subject = Image.new("RGB", size, "white"), Image.new("RGB", (120, 120), "white")
    ImageDraw.Draw(subject).ellipse((10, 10, 109, 109), "black")
    canvas.paste(subject, corner)
    canvas.save(tmp_path / "long.png")
    foreground = (
        decode_images([create_image_source(str(tmp_path / "long.png"))], pm.Framing(1, 60, 60, True))[0, 0]
        < 128
    )
    assert [foreground.any(0).sum(), foreground.any(1).sum()] == pytest.approx([50, 50], abs=5)
