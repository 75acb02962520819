"""The tables of experiments. A result is a dictionary with the keys in `COLUMNS`."""

import csv
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ppl_meta.evaluation.reporting.table import Bold, Code, Table, write_csv
from ppl_meta.evaluation.reporting.table import escape_latex as latex_escaped
from ppl_meta.evaluation.reporting.table import escape_markdown as escaped
from ppl_meta.evaluation.reporting.table import format_marks as marks

__all__ = [
    "COLUMNS",
    "Bold",
    "Table",
    "accuracy",
    "accuracy_and_ece",
    "distinct",
    "escaped",
    "latex_escaped",
    "marks",
    "methods",
    "ours",
    "percent",
    "read_csv",
    "side_by_side",
    "write_csv",
    "write_results",
]

FLOAT_COLUMNS = ("accuracy", "ci95", "episode_ci95", "seed_sd", "nll", "brier", "ece", "mce", "seconds")
INTEGER_COLUMNS = ("ways", "shots", "seeds", "episodes", "updates", "parameters", "trained_parameters")
METADATA_COLUMNS = (
    "transductive",
    "mirror_average",
    "shift_average",
    "split",
    "budget",
    "batch",
    "data_copy",
    "hardware",
    "command",
    "not_run",
)
COLUMNS = (
    "label",
    "column",
    "method",
    "dataset",
    "published",
    *FLOAT_COLUMNS,
    *INTEGER_COLUMNS,
    *METADATA_COLUMNS,
)


def get_result_columns(results: Sequence[dict]) -> list[str]:
    """Return `COLUMNS`, followed by the keys of the paired differences ("over_*") in `results`."""
    return [*COLUMNS, *dict.fromkeys(key for result in results for key in result if key.startswith("over_"))]


def write_results(path: Path, results: Sequence[dict]) -> None:
    """Write `results` to the CSV file `path`."""
    write_csv(path, results, get_result_columns(results))


def read_csv(path: Path) -> list[dict]:
    """Read the records that `write_csv` wrote to `path`.

    Numbers and booleans are parsed, and empty cells become None. The column "published" stays a string.
    """

    def parse_cell(text: str) -> object:
        if re.fullmatch(r"-?\d+(\.\d+)?(e-?\d+)?", text):
            return int(text) if text.isdigit() else float(text)
        return {"": None, "True": True, "False": False}.get(text, text)

    with path.open(newline="", encoding="utf-8") as file:
        return [
            {key: text if key == "published" else parse_cell(text) for key, text in row.items()}
            for row in csv.DictReader(file)
        ]


def percent(value: float | None, ci95: float | None, sign: str = "") -> str:
    """Format a fraction and its interval as percentages, such as "98.46 ± 0.22".

    Args:
        value: The fraction.
        ci95: The half-width of its 95% interval.
        sign: The sign option of the format spec. Use "+" for a difference.

    Returns:
        The text, which is empty if `value` or `ci95` is None.
    """
    return "" if value is None or ci95 is None else f"{100 * value:{sign}.2f} ± {100 * ci95:.2f}"


def accuracy(result: dict) -> str:
    """Format the accuracy of `result` and its 95% interval as percentages."""
    return percent(result["accuracy"], result["ci95"])


def accuracy_and_ece(result: dict) -> str:
    """Format the accuracy and the expected calibration error of `result`."""
    return f"{accuracy(result)}, ECE {result['ece']:.3f}"


def distinct(results: list[dict], key: str) -> list:
    """Return the unique values of `key` in `results`, in order of first occurrence."""
    return list(dict.fromkeys(result[key] for result in results))


def ours(result: dict, measured: Callable[[dict], str] = accuracy) -> str | Bold:
    """Build the table cell of `result`.

    Args:
        result: The result of one row.
        measured: Formats the measured value.

    Returns:
        The measured value in bold with its `marks`, or "not run"; then the published value in parentheses.
    """
    published = f" ({result['published']})" if result["published"] else ""
    if result.get("not_run"):
        return "not run" + published
    return Bold(measured(result), marks(result) + published)


def side_by_side(results: list[dict], measured: Callable[[dict], str] = accuracy) -> Table:
    """Pivot `results` into a table with a row per label and a column per data set and episode shape.

    Args:
        results: The results. The table is transposed if they have many more columns than labels.
        measured: Formats a measured value.
    """
    cells = {(str(result["label"]), result["column"]): ours(result, measured) for result in results}
    labels, columns = list(map(str, distinct(results, "label"))), distinct(results, "column")
    if len(columns) > len(labels) + 2:
        cells, labels, columns = {key[::-1]: cell for key, cell in cells.items()}, columns, labels
    rows = [[label, *(cells.get((label, column), "") for column in columns)] for label in labels]
    return Table(["", *columns], rows)


def build_methods_table(measured: list[dict]) -> Table:
    """Build the table of the commands, budgets, data and hardware of the `measured` results."""
    groups: dict[tuple, list[dict]] = {}
    for result in measured:
        groups.setdefault((result["command"], result["data_copy"], result["hardware"]), []).append(result)
    rows = []
    for (command, data_copy, hardware), group in groups.items():
        budgets = dict.fromkeys(f"{result['updates']:,} updates of {result['batch']}" for result in group)
        first = group[0]
        evaluation = "{episodes} {split} episodes, {seeds} seed".format(**first) + "s" * (first["seeds"] > 1)
        rows.append(
            [Code(command), "; ".join(budgets), evaluation, f"{first['dataset']} {data_copy}", hardware]
        )
    return Table(["Command", "Budget", "Test", "Data copy", "Hardware"], rows, 5)


def methods(measured: list[dict]) -> str:
    """Return `build_methods_table(measured)` as Markdown, or "" if `measured` is empty."""
    return build_methods_table(measured).markdown() if measured else ""
