"""`Report`, which writes the results of a comparison, a sweep or an experiment in every format."""

import base64
import html
import io
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from ppl_meta.evaluation.reporting.figures import FIGURE_SUFFIXES, export_figure, save_figure
from ppl_meta.evaluation.reporting.table import Table, escape_markdown, normalize_text, write_csv
from ppl_meta.utils.atomic_io import write_atomically

log = logging.getLogger("ppl_meta")


class Heading(str):
    """The title of a section in `Report.details`."""


@dataclass(frozen=True, repr=False)
class Report:
    """A results table with its figure and notes. It prints as text, and displays as HTML in a notebook.

    Attributes:
        title: The title, which describes the evaluation.
        table: The main table.
        caption: The explanation of the units, intervals and marks of `table`.
        records: The rows of the CSV file.
        columns: The keys of `records` that the CSV file contains, in order.
        figure: The figure, if there is one.
        details: The paragraphs, headings and tables that follow the figure.
        verdict: Sentences that state the conclusions.
    """

    title: str
    table: Table
    caption: str
    records: Sequence[Mapping[str, Any]]
    columns: Sequence[str]
    figure: Figure | None = None
    details: Sequence[str | Table] = ()
    verdict: Sequence[str] = ()

    def _render_blocks(self, escape: Callable[[str], str], render_table: Callable[[Table], str]) -> list[str]:
        """Return the text of the title, the table, the caption, the verdict and each item of `details`."""
        title, table, caption, *details = (
            escape(block) if isinstance(block, str) else render_table(block)
            for block in (self.title, self.table, self.caption, *self.details)
        )
        verdict = "\n".join(f"- {escape(sentence)}" for sentence in self.verdict)
        return [title, table, caption, *filter(None, [verdict, *details])]

    def __str__(self) -> str:
        return "\n\n".join(self._render_blocks(normalize_text, Table.plain))

    def render_markdown(self) -> str:
        """Render the report, without its figure, as Markdown."""
        blocks = self._render_blocks(
            lambda text: "## " * isinstance(text, Heading) + escape_markdown(text), Table.markdown
        )
        return "\n\n".join(blocks) + "\n"

    def render_latex(self) -> str:
        """Render `table` as a booktabs `tabular`, preceded by the rest of the report as comments."""
        title, _, *notes = self._render_blocks(normalize_text, Table.plain)
        return self.table.latex("\n".join([title, *notes]))

    def render_html(self) -> str:
        """Render the report as a self-contained HTML page."""
        loader = jinja2.PackageLoader("ppl_meta.evaluation.reporting", ".")
        environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters["normalize"] = normalize_text
        environment.tests["heading"] = lambda block: isinstance(block, Heading)
        buffer = io.BytesIO()
        if self.figure:
            export_figure(self.figure, buffer, "png")
        png = base64.b64encode(buffer.getvalue()).decode()
        return environment.get_template("report.html").render(report=self, png=png)

    def _repr_html_(self) -> str:
        page = html.escape(self.render_html())
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 720px; border: 0"></iframe>'

    def save(
        self, output_directory: str | PathLike[str], name: str = "compare", html_name: str | None = None
    ) -> None:
        """Write the report as CSV, LaTeX, Markdown and HTML, and its figure as PDF and PNG.

        Args:
            output_directory: The directory, which is created if necessary. Each file is replaced atomically.
            name: The name of the files, without a suffix.
            html_name: The name of the HTML file, without a suffix, if it differs from `name`.
        """
        (directory := Path(output_directory).expanduser()).mkdir(parents=True, exist_ok=True)
        write_csv(directory / f"{name}.csv", self.records, self.columns)
        for file_name, text in {
            f"{name}.tex": self.render_latex(),
            f"{name}.md": self.render_markdown(),
            f"{html_name or name}.html": self.render_html(),
        }.items():
            with write_atomically(directory / file_name) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")
        if self.figure:
            save_figure(self.figure, directory / f"{name}.pdf")
        else:  # an earlier figure would contradict the tables
            for suffix in FIGURE_SUFFIXES:
                (directory / f"{name}{suffix}").unlink(missing_ok=True)
        log.info("Wrote the tables%s to %s.*", " and the figure" * bool(self.figure), directory / name)
