import pytest

from tests.stored_formats import (
    unpack_archive,
)


@pytest.fixture(scope="session")
def format_1_archive(tmp_path_factory):
    return unpack_archive(1, tmp_path_factory.mktemp("format_1"))


@pytest.fixture(scope="session")
def format_2_archive(tmp_path_factory):
    return unpack_archive(2, tmp_path_factory.mktemp("format_2"))


@pytest.fixture(scope="session")
def user_model_archive(tmp_path_factory):
    return unpack_archive(2, tmp_path_factory.mktemp("user_model"), "user-models")
