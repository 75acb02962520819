"""HEIF files, which need the `heic` extra. It is optional because pillow-heif's wheels are under the GPL."""

from typing import IO, NoReturn

from PIL import Image

_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")


class _HeifStub(Image.Image):
    """Like Pillow's stub images, it identifies a file as an image and raises an error when it is decoded."""

    format = "HEIF"

    def load(self) -> NoReturn:
        raise ValueError("HEIC files need pillow-heif. Install ppl-meta with its [heic] extra.")


def is_heif(file: IO[bytes]) -> bool:
    """Return whether `file` starts with a HEIF header."""
    file.seek(0)
    header = file.read(12)
    return header[4:8] == b"ftyp" and header[8:] in _HEIF_BRANDS


def open_heif(file: IO[bytes]) -> Image.Image:
    """Open the HEIF `file`. Without pillow-heif, return a stub that raises an error when it is decoded."""
    try:
        from pillow_heif import HeifImageFile
    except ModuleNotFoundError:
        return _HeifStub()
    file.seek(0)
    return HeifImageFile(file)
