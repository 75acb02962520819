"""Unpickling of arrays with no code execution."""

import os
import pickle

import numpy as np
import pytest

from ppl_meta import InputError, load_dataset
from ppl_meta.data.restricted_pickle import load_restricted_pickle
from tests.data.benchmark_files import write_file


@pytest.mark.parametrize("protocol", range(2, 6))
def test_arrays_and_scalars_round_trip(protocol):
    array = np.arange(24, dtype=">i4").reshape(2, 3, 4)
    loaded = load_restricted_pickle(
        pickle.dumps({"c": array, "f": [np.asfortranarray(array)], "n": np.float32(2)}, protocol), "file"
    )
    assert (loaded["c"] == array).all() and (loaded["f"][0] == array).all() and loaded["n"] == 2


def test_python_2_pickle_loads():
    content = (
        b"\x80\x02cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x02\x85"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\x01\xfetb."
    )
    assert load_restricted_pickle(content, "file").tolist() == [1, 254]


def test_pickle_cannot_execute_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in ({"labels": Payload()}, {"labels": np.array([Payload()])}):
        write_file(tmp_path / "train.pickle", content)
        with pytest.raises(InputError, match="plain arrays"):
            load_dataset("fc100", tmp_path)
    assert not (tmp_path / "ran").exists()
