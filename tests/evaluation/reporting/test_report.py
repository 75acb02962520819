"""The files of a report keep the user's text as text."""

import html
import os
import shutil
import subprocess

import pytest

from ppl_meta.evaluation.reporting.figures import Panel, plot_scores
from ppl_meta.evaluation.reporting.report import Heading, Report
from ppl_meta.evaluation.reporting.table import Bold, Table

LABEL = r"=<i>$x_1^{$ & \input{y} 5% #~ a--b λ"
UNPRINTABLE_LABEL = "[two\nlines\x1b" + os.fsdecode(b"\xff")


def create_report(has_figure):
    records = [
        {"label": LABEL, "nll": -0.5, "ci95": 0.1, "seeds": 2},
        {"label": UNPRINTABLE_LABEL, "nll": None},
    ]
    table = Table([LABEL, "NLL"], [[LABEL, Bold("−0.5 ± 0.1", "T")], [UNPRINTABLE_LABEL, ""]])
    panels = [Panel("nll", "ci95", 1, "NLL")]
    figure = plot_scores([LABEL, UNPRINTABLE_LABEL], {"": records}, panels) if has_figure else None
    details = [Heading(LABEL), UNPRINTABLE_LABEL, table]
    return Report(
        LABEL, table, UNPRINTABLE_LABEL, records, ["label", "nll", "seeds"], figure, details, [LABEL]
    )


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    create_report(has_figure=True).save(directory := tmp_path_factory.mktemp("report"), "v1.2")
    return directory


def test_csv_escapes_formulas_and_keeps_numbers(report_directory):
    expected = f"label,nll,seeds\n'{LABEL},-0.5,2\n" + '"[two\nlines\x1b\\udcff",,\n'
    assert (report_directory / "v1.2.csv").read_text("utf-8") == expected


def test_html_escapes_every_block(report_directory):
    page = (report_directory / "v1.2.html").read_text("utf-8")
    assert "<i>" not in page and "<b>−0.5 ± 0.1</b> T" in page
    assert html.unescape(page).count(LABEL) == 8
    assert "<table" not in create_report(has_figure=False)._repr_html_()


def test_plain_text_has_one_printable_line_per_row():
    assert create_report(has_figure=False).table.plain().splitlines()[2:] == [r"[two lines\x1b\udcff"]


def test_latex_escapes_commands(report_directory):
    assert r"\input" not in (report_directory / "v1.2.tex").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="requires pdflatex")
def test_latex_compiles(report_directory, tmp_path):
    if subprocess.run(["kpsewhich", "booktabs.sty"]).returncode:
        pytest.skip("requires booktabs")
    shutil.copy(report_directory / "v1.2.tex", tmp_path / "table.tex")
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    subprocess.run(["pdflatex", "-halt-on-error", "-jobname=paper", document], cwd=tmp_path, check=True)


def test_report_without_figure_removes_earlier_figure(report_directory, tmp_path):
    shutil.copytree(report_directory, tmp_path, dirs_exist_ok=True)
    assert (tmp_path / "v1.2.pdf").read_bytes().startswith(b"%PDF")
    create_report(has_figure=False).save(tmp_path, "v1.2")
    assert {path.suffix for path in tmp_path.iterdir()} == {".csv", ".tex", ".md", ".html"}
