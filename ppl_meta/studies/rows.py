"""The rows of an experiment, and the published values to compare them with."""

import csv
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ppl_meta.training.methods import get_method_settings
from ppl_meta.training.specs import merge_settings

_DATASET_NAME_MAP = {
    "Omniglot": "omniglot",
    "miniImageNet": "mini-imagenet",
    "tieredImageNet": "tiered-imagenet",
    "FC100": "fc100",
    "CUB-200-2011": "cub",
    "Stanford-dogs": "stanford-dogs",
}
_METHOD_NAME_MAP = {
    "Baseline++": "baseline-plus-plus",
    "5x MAML": "maml-ensemble",
    "MAML+E3BM": "e3bm-maml",
    "MTL+E3BM": "e3bm-mtl",
    "SIB+E3BM": "e3bm-sib",
}
_BATCH_STATS_METHODS = (
    "abpml",
    "maml",
    "first-order-maml",
    "maml-ensemble",
    "e3bm-maml",
    "bmaml",
    "platipus",
    "abml",
)
TRANSDUCTIVE_OVERRIDES: dict[str, dict[str, Any]] = {
    method: {"normalisation": "query"}
    for method in (*_BATCH_STATS_METHODS, "vampire", "versa", "amortized-vi", "meta-mixture")
} | {"relationnet": {"transductive": True}}
"""Overrides for the methods whose published runs used, or probably used, the queries' batch statistics."""


@dataclass(frozen=True)
class Row:
    """One cell of a results table. Rows with equal training settings share a run.

    Attributes:
        label: The name that the table shows.
        method: The name of a built-in method.
        dataset: The name of a built-in data set.
        ways: The number of classes in an evaluation episode, and in training unless `settings` override it.
        shots: The number of support images per class, likewise.
        settings: Overrides of the method's preset.
        published: The published accuracy in percent, followed by " ± " and its interval if there is one.
        against: The labels of reference rows. The key NAME adds the paired difference `over_NAME`.
        pretraining: Overrides of the `pretrain` preset, for a method that requires pretraining.
        calibrated: Whether to score the calibrated probabilities instead of the raw predictions.
    """

    label: str
    method: str
    dataset: str
    ways: int = 5
    shots: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    published: str = ""
    against: dict[str, str] = field(default_factory=dict)
    pretraining: dict[str, Any] = field(default_factory=dict)
    calibrated: bool = False

    @property
    def column(self) -> str:
        """The title of the table column, such as "omniglot 5-way 1-shot"."""
        return f"{self.dataset} {self.ways}-way {self.shots}-shot"

    def resolve_settings(self) -> dict[str, Any]:
        """Return the preset of `method` for `dataset` and `shots`, merged with `settings`."""
        overrides = {"shots": self.shots} | self.settings
        return merge_settings(get_method_settings(self.method, self.dataset, overrides), overrides)

    def changed(self, label: str | None = None, **settings: Any) -> "Row":
        """Return a copy with `settings` merged into its own, and with `label` unless that is None."""
        return replace(self, label=label or self.label, settings=merge_settings(self.settings, settings))


def published(table: str, **filters: str) -> list[tuple[Row, dict[str, str]]]:
    """Read the values of a paper's table or figure from the package's published.csv.

    Args:
        table: The required value of the column "table", such as "2".
        **filters: The required values of other columns, such as `method="ProtoNet"`.

    Returns:
        A `Row` and the CSV record for each matching line.
    """
    required = ({"table": table} | filters).items()
    with Path(__file__).with_name("published.csv").open(encoding="utf-8", newline="") as file:
        return [
            (_parse_published_row(record), record)
            for record in csv.DictReader(file)
            if required <= record.items()
        ]


def _parse_published_row(record: dict[str, str]) -> Row:
    name, ways, shots = record["method"], int(record["ways"]), int(record["shots"])
    return Row(
        label=name.replace("E3BM", "E³BM"),
        method=_METHOD_NAME_MAP.get(name, name.lower().replace(" ", "-")),
        dataset=_DATASET_NAME_MAP[record["dataset"]],
        ways=ways,
        shots=shots,
        settings={"ways": int(record["train_ways"] or ways), "shots": int(record["train_shots"] or shots)},
        published=" ± ".join(filter(None, (record["accuracy"], record["ci95"]))),
    )


def with_query_statistics(rows: list[Row]) -> list[Row]:
    """Return `rows`, with a transductive copy after each row whose published runs were transductive."""
    expanded = []
    for row in rows:
        expanded.append(row)
        if overrides := TRANSDUCTIVE_OVERRIDES.get(row.method):
            expanded.append(row.changed(f"{row.label}, query statistics", **overrides))
    return expanded


def with_control(rows: list[Row], **settings: Any) -> list[Row]:
    """Return `rows`, followed by a ProtoNet row for each column that has none.

    Copies of a data set differ in their preprocessing. The difference between ProtoNet's measured and
    published accuracies estimates the effect of the copy.

    Args:
        rows: The rows of the experiment.
        **settings: Overrides of ProtoNet's preset.
    """
    published_values = {row.column: row.published for row, _ in published("2", method="ProtoNet")}
    columns_with_control = {row.column for row in rows if row.method == "protonet"}
    controls = {
        row.column: Row(
            "ProtoNet",
            "protonet",
            row.dataset,
            row.ways,
            row.shots,
            {"ways": 5} | settings,
            published_values.get(row.column, ""),
            calibrated=row.calibrated,
        )
        for row in rows
        if row.column not in columns_with_control
    }
    return [*rows, *controls.values()]
