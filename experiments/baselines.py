"""Compare every baseline with ABPML and bayes-prototypes on Omniglot."""

from dataclasses import replace

import click

import ppl_meta as pm
from ppl_meta.studies import Experiment, Row, Script, budget_option, experiment_options, tables

METHODS = pm.available()["methods"]
ROWS = [
    Row(method, method, "omniglot")
    for method in ["abpml", "bayes-prototypes", "maml", *METHODS[METHODS.index("matchingnet") :]]
]


def build_table(results: list[dict]) -> tables.Table:
    """Build a table of `results` with a column for each training budget."""

    def format_row(result: dict) -> list:
        budget = "" if result.get("not_run") else f"{result['updates']:,} of {result['batch']}"
        return [result["label"], tables.ours(result), budget]

    return tables.Table(["", "5-way 1-shot, %", "Updates"], list(map(format_row, results)))


EXPERIMENT = Experiment("baselines", __doc__, ROWS, "abpml", layout=build_table)

_SMALL_BATCHES = {"tasks": 4, "queries": 5, "iterations": 500, "validate_every": 500}
_LONG_SCHEDULE = {"learning_rate": 3e-3, "schedule": "cosine", "iterations": 3000, "validate_every": 3000}
_SINGLE_DRAW = _LONG_SCHEDULE | {
    "iterations": 2000,
    "queries": 2,
    "draws": 1,
    "inner": {"steps": 1, "test_steps": 3},
}
_AMORTIZED = _LONG_SCHEDULE | {"iterations": 1500, "queries": 2, "learning_rate": 1e-3}
CPU_BUDGET = {
    "maml": _LONG_SCHEDULE,
    "first-order-maml": _LONG_SCHEDULE,
    "baseline-plus-plus": {"queries": 1, "iterations": 25_700, "validate_every": 12_850},
    "bmaml": _LONG_SCHEDULE,
    "platipus": _SINGLE_DRAW,
    "abml": _SINGLE_DRAW,
    "vampire": _SINGLE_DRAW,
    "versa": _AMORTIZED,
    "amortized-vi": _AMORTIZED | {"tasks": 1, "queries": 15},  # the KL term dominates with fewer images
    "meta-mixture": _LONG_SCHEDULE | {"iterations": 2000, "queries": 2, "components": 2},
}
"""Overrides of `_SMALL_BATCHES` for slow or expensive methods, selected on the validation classes."""


def apply_cpu_budget(row: Row) -> Row:
    return row.changed(**_SMALL_BATCHES | CPU_BUDGET.get(row.method, {}))


@click.command(cls=Script, help=__doc__, params=experiment_options("budget"))
@budget_option("short", help="cpu uses small batches, and takes a few minutes per method.")
def main(**options) -> None:
    rows = list(map(apply_cpu_budget, ROWS)) if options["budget"] == "cpu" else ROWS
    replace(EXPERIMENT, rows=rows).conduct(**options)


if __name__ == "__main__":
    main()
