"""Formats the rows of `predict_files` as CSV, or as a table for the terminal."""

import json
from collections.abc import Sequence
from typing import Any


def escape_csv_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + cell if cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in tuple("\t\r") else cell


def _has_prediction_sets(rows: Sequence[dict[str, Any]]) -> bool:
    return any("set" in row for row in rows)


def format_predictions_csv(rows: Sequence[dict[str, Any]]) -> str:
    """Return `rows` as CSV. A `set` is a JSON list, and the `error` column exists only if a row has one."""
    import pandas as pd  # slow to import, and not needed for the other output formats

    classes = next((row["probabilities"] for row in rows if "error" not in row), ())
    columns = ["file", "label", "novelty", *["set"] * _has_prediction_sets(rows)]
    columns += [f"p({name})" for name in classes] + ["error"] * any("error" in row for row in rows)
    records = [
        {key: escape_csv_formula(row[key]) for key in ("file", "label", "error") if row.get(key)}
        | {
            "novelty": row["novelty"],
            "set": json.dumps(row["set"], ensure_ascii=False) if row.get("set") else None,
        }
        | {f"p({name})": value for name, value in (row["probabilities"] or {}).items()}
        for row in rows
    ]
    # The object dtype keeps file names that are not valid UTF-8.
    table = pd.DataFrame(records, columns=pd.Index(columns, dtype=object), dtype=object)
    return table.to_csv(index=False, lineterminator="\r\n")


def format_predictions_table(rows: Sequence[dict[str, Any]]) -> str:
    """Return `rows` as a left-aligned table, with unprintable names escaped."""

    def escape_text(text: str) -> str:
        return text if text.isprintable() else ascii(text)

    lines = [
        ("file", "label", "probability", "novelty", "set" if _has_prediction_sets(rows) else "runner-up")
    ]
    for row in rows:
        if "error" in row:
            lines.append((escape_text(row["file"]), "-", "-", "-", f"error: {escape_text(row['error'])}"))
            continue
        (_, top_probability), (runner_up, runner_up_probability) = sorted(
            row["probabilities"].items(), key=lambda item: -item[1]
        )[:2]
        novelty = "-" if row["novelty"] is None else f"{row['novelty']:.1%}"
        lines.append(
            (
                escape_text(row["file"]),
                "(abstains)" if row["label"] is None else escape_text(row["label"]),
                f"{top_probability:.1%}",
                novelty,
                escape_text(" | ".join(row["set"]))
                if "set" in row
                else f"{escape_text(runner_up)} ({runner_up_probability:.1%})",
            )
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
