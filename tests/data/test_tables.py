"""Validation of the columns and cells of a table."""

import numpy as np
import pandas as pd
import pytest

import ppl_meta as pm
from ppl_meta.data.feature_files import read_features


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,a,b\ncat,1,2\n\ndog,,3", "Row 4, column 'a' is a missing value"),
        ("label,a,b\ncat,1,#N/A\ndog,2,3", "Row 2, column 'b' is a missing value"),
        ("label,a,b\ncat,1,2\ndog,2,about 3", "Row 3, column 'b' is 'about 3'"),
        ("label,a,b\ncat,1,inf\ndog,2,3", "Row 2, column 'b' is 'inf'"),
        ("label;a\ncat;1,234\ndog;2", "'1,234'.*decimal point"),
        ("label,a\n,1\ndog,2", "Row 2, column 'label' is empty"),
        ("label,a\nNA,1\ndog,2", "Row 2.*'NA' marks a missing value"),
        ("label,a\ncat,1\nCat,2", "both the labels 'cat' and 'Cat'"),
        ("label,a\ncat,1\ndog,2\nTotal,3", "row of totals"),
        ("label,a,split\ncat,1,dev", "Row 2, column 'split': 'dev'"),
        ("species,a\ncat,1", "a column named label.*'species', 'a'"),
        ("label,target,a\ncat,0,1", "More than one column could be the label"),
        ("label,a,a\ncat,1,2", "duplicate column names: 'a'"),
        ("label,a\ncat,1,5\ndog,2,5", "Row 2 has more cells"),
        ("label,a\ncat,1,5,6\ndog,2,5,6", "Row 2 has more cells"),
        ("label,a,\ncat,1,5", "Column 3 has values but no name"),
        ("label,a\n", "no data rows"),
        ("label,a\ncafé,1", "not UTF-8"),
        ("file,label,a\nabsent.png,cat,1", "rename the column of file names to id"),
    ],
)
def test_invalid_csv_raises(text, message, tmp_path):
    (tmp_path / "bad.csv").write_text(text, encoding="latin1")
    with pytest.raises(pm.InputError, match=message):
        pm.load_dataset(path=tmp_path / "bad.csv")


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.array([1, None], "Int64"), "Row 1, column 'a' is a missing value"),
        (pd.to_datetime(["2020-01-01", "2020-01-02"]), "Row 0, column 'a' is '2020-01-01"),
        ([[1.0, 2.0], [3.0]], "Row 1, column 'a' is not a vector of 2"),
    ],
)
def test_invalid_parquet_raises(column, message, tmp_path):
    pd.DataFrame({"label": ["cat", "dog"], "a": column}).to_parquet(tmp_path / "bad.parquet")
    with pytest.raises(pm.InputError, match=message):
        pm.load_dataset(path=tmp_path / "bad.parquet")


def test_query_csv_without_header_raises(tmp_path):
    features = np.random.default_rng(0).normal(size=(72, 3))
    np.savetxt(tmp_path / "queries.csv", features, delimiter=",")
    with pytest.raises(pm.InputError, match="header holds only numbers"):
        read_features(tmp_path / "queries.csv", labelled=False)
    pd.DataFrame(features).to_csv(tmp_path / "queries.csv")
    assert np.array_equal(read_features(tmp_path / "queries.csv", labelled=False).features, features)
