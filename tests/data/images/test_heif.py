"""HEIF support is optional."""

import subprocess
import sys

import pytest

from tests.data.image_files import SMOOTH_IMAGE, TRAIN_COMMAND, encode_heic
from tests.helpers import get_cli_error


@pytest.mark.parametrize("name", ["phone.HEIC", "no extension"])
def test_heic_error_names_the_missing_extra(name, image_directory, tmp_path, monkeypatch):
    (image_directory / "class a" / name).write_bytes(encode_heic(SMOOTH_IMAGE))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    message = get_cli_error(*TRAIN_COMMAND, "--data", image_directory, "--out", tmp_path / "run")
    assert name in message and "[heic] extra" in message


def test_decode_png_does_not_import_pillow_heif(image_directory):
    program = (
        "import sys, ppl_meta; ppl_meta.load_dataset(path=sys.argv[1]).fingerprint; "
        "assert 'pillow_heif' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, image_directory], check=True)
