"""A built-in data set of characters, rendered in the DejaVu fonts that matplotlib ships."""

import unicodedata
from pathlib import Path

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ppl_meta.data.augmentation import AFFINE_DISTORTION, RandomAffine
from ppl_meta.data.cache import get_or_create_cache_entry
from ppl_meta.data.dataset import Dataset, Split
from ppl_meta.data.framing import Framing
from ppl_meta.data.store import SplitData
from ppl_meta.errors import InputError
from ppl_meta.utils.random import create_root_key, split_keys

IMAGE_SIZE, GLYPH_SIZE, IMAGES_PER_FONT = 28, 21, 2
FONT_FILES = [
    f"DejaVu{family}{style}.ttf"
    for family, slant in (("Sans", "Oblique"), ("SansMono", "Oblique"), ("Serif", "Italic"))
    for style in ("", "-Bold", f"-{slant}", f"-Bold{slant}")
]
HOMOGLYPH_THRESHOLD = 0.9
"""Of characters whose images correlate above this, such as Latin and Greek A, only the first is kept."""
_TRAIN_AUGMENTATION = RandomAffine(degrees=4, stretch=0.05, shear=0.05, shift=0.03)


def _list_common_characters(fonts: list[Path]) -> list[str]:
    """Return the letters, digits and symbols that all `fonts` have, excluding accented forms."""
    common_code_points = set.intersection(*(set(FT2Font(str(font)).get_charmap()) for font in fonts))
    return [
        character
        for character in map(chr, sorted(common_code_points))
        if unicodedata.category(character) in ("Lu", "Ll", "Lo", "Nd", "Sm", "Sc", "So")
        and not unicodedata.decomposition(character)
        and not any(
            word in unicodedata.name(character) for word in (" WITH ", "BOX", "BLOCK", "QUADRANT", "SHADE")
        )
    ]


def _render_glyph(character: str, font: ImageFont.FreeTypeFont) -> np.ndarray:
    """Render `character` in `font`, black on white, as uint8 [IMAGE_SIZE, IMAGE_SIZE]."""
    canvas = Image.new("L", (128, 128))
    ImageDraw.Draw(canvas).text((64, 64), character, fill=255, font=font, anchor="mm")
    resized = ImageOps.pad(canvas.crop(canvas.getbbox()), (GLYPH_SIZE, GLYPH_SIZE), Image.Resampling.BILINEAR)
    padding = (IMAGE_SIZE - GLYPH_SIZE) // 2
    return 255 - np.pad(np.asarray(resized), (padding, IMAGE_SIZE - GLYPH_SIZE - padding))


def _select_distinct_glyphs(glyphs: torch.Tensor) -> list[int]:
    """Return the indices of `glyphs` [character, font, 1, size, size] that resemble no earlier selection."""
    blurred = F.avg_pool2d(glyphs.float().mean(1), 3, stride=1).flatten(1)
    is_similar = torch.corrcoef(blurred) > HOMOGLYPH_THRESHOLD
    indices: list[int] = []
    for index in range(len(glyphs)):
        if not is_similar[index, indices].any():
            indices.append(index)
    return indices


def load_glyphs(path: Path | None) -> Dataset:
    """Load the glyphs data set, in which a class is one character in 12 fonts. `path` must be None."""
    if path is not None:
        raise InputError("The glyphs are built in and take no data path.")
    font_paths = [Path(matplotlib.get_data_path(), "fonts", "ttf", name) for name in FONT_FILES]
    characters = _list_common_characters(font_paths)

    def render_all_glyphs() -> np.ndarray:
        fonts = [ImageFont.truetype(font, 48, layout_engine=ImageFont.Layout.BASIC) for font in font_paths]
        return np.array(
            [[_render_glyph(character, font)[None] for font in fonts] for character in characters]
        )

    version = IMAGE_SIZE, GLYPH_SIZE, FONT_FILES, characters
    directory = get_or_create_cache_entry(
        "images",
        "glyphs",
        version,
        lambda staging_directory: np.save(staging_directory / "glyphs.npy", render_all_glyphs()),
    )
    glyphs = torch.from_numpy(np.load(directory / "glyphs.npy"))
    key = create_root_key(0, "glyphs", torch.device("cpu"))
    indices = torch.tensor(_select_distinct_glyphs(glyphs))
    indices = indices[split_keys(key, indices.shape).argsort(stable=True)]
    held_out_count = len(indices) // 6

    def build_split(name: str, class_indices: torch.Tensor) -> Split:
        images = glyphs[class_indices].repeat(1, IMAGES_PER_FONT, 1, 1, 1).flatten(0, 1)
        keys = split_keys(create_root_key(0, name, key.device), images.shape[:1])
        distorted = AFFINE_DISTORTION(images / 255, keys, torch.ones(len(keys)), IMAGE_SIZE)
        names = tuple(characters[index] for index in class_indices.tolist())
        # The fingerprint is constant, because rasterizers differ slightly between machines.
        pixels = SplitData((255 * distorted).round().byte(), torch.ones(len(keys)), "glyphs")
        counts = (IMAGES_PER_FONT * len(FONT_FILES),) * len(class_indices)
        augmentation = _TRAIN_AUGMENTATION if name == "train" else None
        return Split(name, names, counts, Framing(1, IMAGE_SIZE, IMAGE_SIZE), lambda _: pixels, augmentation)

    test, val, train = indices.tensor_split([held_out_count, 2 * held_out_count])
    return Dataset("glyphs", build_split("train", train), build_split("val", val), build_split("test", test))
