"""Validation of feature vectors."""

import numpy as np
import pandas as pd
import pytest

import ppl_meta as pm


@pytest.mark.parametrize(("cell", "message"), [(np.nan, "nan"), ("wide", "'wide'")])
def test_error_locates_invalid_data_frame_cell(cell, message):
    with pytest.raises(pm.InputError, match=f"row 1, column 'b' is {message}"):
        pm.dataset_from_features(pd.DataFrame({"a": [1, 2], "b": [3, cell]}), ["cat", "dog"])
