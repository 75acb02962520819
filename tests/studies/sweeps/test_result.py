"""The files and the report of a sweep."""

import html

import pytest

import ppl_meta as pm
from ppl_meta.studies import tables
from tests.studies.helpers import SHORT_TRAINING

pytestmark = pytest.mark.usefixtures("short_evidence_fit")


def test_saved_files_match_rows(grid_sweep):
    rows, directory = grid_sweep
    assert rows[-1]["refused"] in html.unescape((directory / "report.html").read_text("utf-8"))
    for row, record in zip(rows, tables.read_csv(directory / "sweep.csv"), strict=True):
        assert record["label"] == row["label"]
        assert record["nll"] == pytest.approx(row["nll"], abs=1e-6)
    assert (directory / "sweep.pdf").read_bytes().startswith(b"%PDF")


def test_labels_are_escaped_and_discriminative_likelihood_is_unranked(feature_dataset, tmp_path):
    label = r"=<b>$x_1$ & \input{y} 5% λ"
    vary = {"likelihood": {label: "sampled", "[b]": "generative"}}
    result = pm.sweep(None, vary, tmp_path, dataset=feature_dataset, settings=SHORT_TRAINING, episodes=2)
    assert [row["rank"] for row in result.rows] == [1, None]
    assert list(result.comparisons) == ["labels"]
    assert "labels" in result.rows[1]["no_evidence"] and result.rows[1]["no_evidence"] in str(result)
    assert "<b>$" not in result.html()
    assert "<table" not in result._repr_html_()
    assert tables.read_csv(tmp_path / "sweep.csv")[1]["setting.likelihood"] == "'" + label
    assert r"\input" not in (tmp_path / "sweep.tex").read_text("utf-8")
