"""A table of text, with its plain text, Markdown, LaTeX and HTML renderings, and a CSV writer."""

import html
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ppl_meta.evaluation.prediction_output import escape_csv_formula
from ppl_meta.utils.atomic_io import write_atomically

MARKS_LEGEND = "T is transductive, M is mirror-averaged and S is shift-averaged."

_LATEX_ESCAPES = {character: "\\" + character for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # a preceding line break would parse [ and * as its arguments
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "≥": r"$\geq$",
    "Δ": r"$\Delta$",
    "²": "$^2$",
    "³": "$^3$",
    "λ": r"$\lambda$",  # its Unicode name is LAMDA
}


def _escape_latex_character(character: str) -> str:
    if character not in _LATEX_ESCAPES and character in "αβγδεζηθικμνξπρστυφχψω":
        return f"$\\{unicodedata.name(character).split()[-1].lower()}$"
    return _LATEX_ESCAPES.get(character, character)


def normalize_text(text: str) -> str:
    """Collapse the whitespace of `text`, and replace its unprintable characters with Python escapes."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1]
        for character in " ".join(text.split())
    )


def escape_latex(text: str) -> str:
    """Normalize `text` and escape it for LaTeX, including the ligatures of hyphens."""
    return re.sub("-(?=-)", "-{}", "".join(map(_escape_latex_character, normalize_text(text))))


def escape_markdown(text: str) -> str:
    """Normalize `text` and escape it for Markdown."""
    return re.sub(r"([\\|<>&`*_\[\]$])", r"\\\1", normalize_text(text))


def format_number(value: float, format_spec: str) -> str:
    """Format `value` with `format_spec` and a Unicode minus sign."""
    return format(value, format_spec).replace("-", "−")


def format_interval(value: float, ci95: float, format_spec: str) -> str:
    """Format `value` and its half-width `ci95` with `format_spec`, as in "−0.12 ± 0.03"."""
    return f"{format_number(value, format_spec)} ± {ci95:{format_spec.lstrip('+')}}"


def format_marks(result: Mapping[str, Any]) -> str:
    """Return the flags of `result`: " T" if transductive, " M" if mirror-averaged, " S" if shift-averaged."""
    keys_by_flag = {"T": "transductive", "M": "mirror_average", "S": "shift_average"}
    return "".join(f" {flag}" for flag, key in keys_by_flag.items() if result.get(key))


class Bold(NamedTuple):
    """A table cell with `text` in bold, followed by `suffix` in regular weight."""

    text: str
    suffix: str = ""


class Code(str):
    """A table cell that Markdown renders as a code span."""


class Table(NamedTuple):
    """A table of unescaped text, which can be rendered for a terminal, or as Markdown, LaTeX or HTML.

    Attributes:
        header: The column titles.
        rows: The cells of each row.
        label_column_count: The number of leading columns that are left-aligned.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str | Bold]]
    label_column_count: int = 1

    def _format_cells(self, escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
        """Return the header and the rows, after applying `escape` and `bold_template` to their cells."""
        return [
            [
                escape(cell)
                if isinstance(cell, str)
                else f"{bold_template % escape(cell.text)} {escape(cell.suffix)}".rstrip()
                for cell in row
            ]
            for row in (self.header, *self.rows)
        ]

    def plain(self) -> str:
        """Render the table as aligned plain text."""
        rows = self._format_cells(normalize_text, "%s")
        format_specs = [
            f"{'<' if index < self.label_column_count else '>'}{max(map(len, column))}"
            for index, column in enumerate(zip(*rows, strict=True))
        ]
        return "\n".join("  ".join(map(format, row, format_specs)).rstrip() for row in rows)

    def markdown(self) -> str:
        """Render the table as Markdown."""
        header, *rows = self._format_cells(_format_markdown_cell, "**%s**")
        return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])

    def latex(self, note: str) -> str:
        """Render the table as a booktabs `tabular`, preceded by each line of `note` as a comment."""
        header, *rows = self._format_cells(escape_latex, r"\textbf{%s}")
        alignment = ("l" * self.label_column_count).ljust(len(header), "r")
        comments = r"Needs \usepackage{booktabs}.", *map(escape_latex, note.splitlines())
        tabular = pd.DataFrame(rows, columns=header).to_latex(
            index=False, column_format=alignment, escape=False
        )
        return "".join(f"% {comment}\n" for comment in comments) + tabular

    def html(self) -> str:
        """Render the table as an HTML `table`, whose label cells contain a `div` of the class "label"."""
        header, *rows = (
            [
                f'<div class="label">{cell}</div>' if index < self.label_column_count else cell
                for index, cell in enumerate(row)
            ]
            for row in self._format_cells(lambda text: html.escape(normalize_text(text)), "<b>%s</b>")
        )
        return pd.DataFrame(rows, columns=header).to_html(index=False, border=0, escape=False)


def _format_markdown_cell(text: str) -> str:
    if isinstance(text, Code):
        return ("`` %s ``" if "`" in text else "`%s`") % normalize_text(text).replace("|", "\\|")
    return escape_markdown(text)


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
    """Write a CSV file atomically, with floats rounded to 6 decimals and spreadsheet formulas escaped.

    Args:
        path: The output file.
        rows: The records. A missing key gives an empty cell.
        columns: The keys to write, in order.
    """

    def format_cell(value: object) -> object:
        if isinstance(value, str):
            return escape_csv_formula(value)
        return round(value, 6) if isinstance(value, float) else value

    cells = [[format_cell(row.get(key)) for key in columns] for row in rows]
    # The object dtype keeps integers beside empty cells, and file names that are not valid UTF-8.
    frame = pd.DataFrame(cells, columns=pd.Index(map(format_cell, columns), dtype=object), dtype=object)
    with write_atomically(path) as temporary_path:
        frame.to_csv(temporary_path, index=False, lineterminator="\n", errors="backslashreplace")
