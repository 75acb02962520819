"""Regenerate the tables of docs/benchmarks.md from the CSV files in experiments/results."""

import importlib
import re
from pathlib import Path

from ppl_meta.studies import tables

EXPERIMENTS_DIRECTORY = Path(__file__).parent
RESULTS_DIRECTORY = EXPERIMENTS_DIRECTORY / "results"
PAGE = EXPERIMENTS_DIRECTORY.parent / "docs" / "benchmarks.md"
SCRIPTS = [
    path.stem
    for path in sorted(EXPERIMENTS_DIRECTORY.glob("*.py"))
    if "\nEXPERIMENT = " in path.read_text("utf-8")
]
_LAST_HEADING = "## What has not been run"


def find_scripts_without_table(text: str) -> list[str]:
    return [name for name in SCRIPTS if f"<!-- {name} -->" not in text]


def render_block(name: str, text: str) -> str:
    """Return the tables of script `name`, or for "unmeasured" the scripts that have none in `text`."""
    if name == "unmeasured":
        scripts = ", ".join(f"`{script}`" for script in find_scripts_without_table(text))
        return f"- These scripts have no current results: {scripts}."
    results = tables.read_csv(RESULTS_DIRECTORY / f"{name}.csv")
    table = importlib.import_module(name).EXPERIMENT.table(results)
    return f"{table.markdown()}\n\n{tables.methods(results)}"


def add_missing_sections(text: str) -> str:
    """Return `text` with an empty section for each script that has a CSV file but no table."""
    for name in find_scripts_without_table(text):
        if (RESULTS_DIRECTORY / f"{name}.csv").exists():
            summary = importlib.import_module(name).__doc__.splitlines()[0]
            section = f"## `{name}.py`\n\n{summary}\n\n<!-- {name} -->\n<!-- end -->"
            text = text.replace(_LAST_HEADING, f"{section}\n\n{_LAST_HEADING}")
    return text


def fill_tables(text: str) -> str:
    """Return `text` with each block between `<!-- SCRIPT_NAME -->` and `<!-- end -->` regenerated."""
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n\n{render_block(match[1], text)}\n\n<!-- end -->",
        text,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    PAGE.write_text(fill_tables(add_missing_sections(PAGE.read_text(encoding="utf-8"))), encoding="utf-8")
