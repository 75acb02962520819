"""Fixtures for the tests of `ppl_meta.data`."""

import pytest

from tests.data.image_files import CLASS_NAMES
from tests.helpers import write_class_directories


@pytest.fixture
def image_directory(tmp_path):
    return write_class_directories(tmp_path / "images", CLASS_NAMES)
