"""Validation of a benchmark's files against its standard split."""

import shutil

import pytest

from ppl_meta import InputError, load_dataset
from tests.data.benchmark_files import make_file_writer, write_file


def test_missing_or_incomplete_benchmark_raises(tmp_path):
    with pytest.raises(InputError, match="holds no copy of fc100"):
        load_dataset("fc100", tmp_path)
    make_file_writer("{label}/{index}.png")(tmp_path, "fc100")
    shutil.rmtree(tmp_path / "beaver")
    with pytest.raises(InputError, match="lacks 1 of fc100's 100 classes, such as beaver"):
        load_dataset("fc100", tmp_path)
    write_file(tmp_path / "train.pickle", {"unexpected": []})
    with pytest.raises(InputError, match="does not have the expected layout"):
        load_dataset("fc100", tmp_path)
