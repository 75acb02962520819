"""HTML representations of results, for notebooks."""

from collections.abc import Mapping
from html import escape

_LEFT_ALIGN_STYLE = 'style="text-align: left"'


def render_html_table(title: str, rows: Mapping[str, object]) -> str:
    """Return an HTML table with the caption `title` and a row for each value in `rows` that is not None.

    All text is escaped, and the CSS classes stop MathJax from parsing dollar signs as formulas.
    """
    body = "".join(
        f"<tr><th {_LEFT_ALIGN_STYLE}>{escape(name)}</th>"
        f"<td {_LEFT_ALIGN_STYLE}>{escape(str(value))}</td></tr>"
        for name, value in rows.items()
        if value is not None
    )
    return (
        '<table class="tex2jax_ignore mathjax_ignore">'
        f"<caption {_LEFT_ALIGN_STYLE}><b>{escape(title)}</b></caption>{body}</table>"
    )
