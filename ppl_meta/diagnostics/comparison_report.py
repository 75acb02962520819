"""The tables and the figure of a comparison of runs."""

from collections.abc import Sequence
from typing import Any

from ppl_meta.evaluation.reporting.figures import Panel, plot_scores
from ppl_meta.evaluation.reporting.report import Heading, Report
from ppl_meta.evaluation.reporting.table import (
    MARKS_LEGEND,
    Bold,
    Table,
    format_interval,
    format_marks,
    format_number,
)

_Comparison = dict[str, Any]

CROSS_VALIDATION_FOLD_COUNT = 5
"""The refits per task for `az.compare`. With an automatic guide, leave-one-out is too slow."""

# Maps a metric to its name, its scale factor and its format spec.
_METRICS = {"accuracy": ("accuracy", 100, ".2f"), "nll": ("NLL", 1, ".4f"), "ece": ("ECE", 1, ".4f")}
_PANELS = [
    Panel(f"{metric}_difference", f"{metric}_difference_ci95", scale, axis_label)
    for (metric, (_, scale, _)), axis_label in zip(
        _METRICS.items(), ("Δ accuracy, points →", "← Δ NLL", "← Δ ECE"), strict=True
    )
]
_COLUMNS = (
    *("label", "shots", "accuracy", "ci95", "nll", "nll_ci95", "ece", "ece_ci95"),
    *(key for panel in _PANELS for key in (panel.key, panel.interval_key)),
    *("reference", "transductive", "mirror_average", "shift_average", "raw", "dataset", "split", "ways"),
    *(
        "queries",
        "episodes",
        "seed",
        "seeds",
        "updates",
        "batch",
        "init",
        "data_copy",
        "training_data_copy",
        "runs",
    ),
)


def _build_record(comparison: _Comparison, group: dict[str, Any]) -> dict[str, Any]:
    """Flatten `group` into a CSV row with the column names of a sweep. The reference differs by 0 ± 0."""
    record = group | comparison
    for metric in _METRICS:
        paired = group["difference"][metric] if group["difference"] else {"value": 0.0, "total_ci95": 0.0}
        for key, estimate in (metric, group[metric]), (f"{metric}_difference", paired):
            record |= {key: estimate["value"], f"{key}_ci95": estimate["total_ci95"]}
    return record | {
        "ci95": record["accuracy_ci95"],
        "reference": comparison["groups"][0]["label"],
        "seeds": len(group["seeds"]),
        "training_data_copy": group["data_copy"],
        "runs": ", ".join(group["runs"]),
    }


def _format_estimates(estimates: dict[str, Any], sign: str = "") -> list[str | Bold]:
    """Format each metric of `estimates`. With `sign` "+", those whose interval excludes 0 are bold."""
    return [
        Bold(text) if sign and abs(value) > ci95 else text
        for metric, (_, scale, format_spec) in _METRICS.items()
        for value, ci95 in [(estimates[metric]["value"], estimates[metric]["total_ci95"])]
        for text in [format_interval(scale * value, scale * ci95, sign + format_spec)]
    ]


def _describe_loo(comparison: _Comparison) -> list[str | Table]:
    """Return the report blocks of the `az.compare` result of `comparison`."""
    if "table" not in (loo := comparison["loo"]):
        return [f"az.compare does not apply. {loo['not_applicable']}"]
    format_specs = {"elpd": ".1f", "se": ".1f", "dse": ".1f", "weight": ".2f"}
    rows = [
        [entry["run"], *(format_number(entry[key], spec) for key, spec in format_specs.items())]
        for entry in loo["table"]
    ]
    return [
        Heading(
            f"az.compare by {CROSS_VALIDATION_FOLD_COUNT}-fold cross-validation of the "
            f"{comparison['shots']}-shot support {loo['of']}"
        ),
        Table(["Run", "elpd", "se", "dse", "Weight"], rows),
    ]


def create_comparison_report(comparison: _Comparison | Sequence[_Comparison]) -> Report:
    """Build the table of accuracy, NLL and ECE, and the figure of their paired differences.

    Args:
        comparison: The output of `compare`, for one or several numbers of shots.

    Returns:
        The report. Its `save` method writes CSV, LaTeX, Markdown, HTML, PDF and PNG files.
    """
    comparisons = [comparison] if isinstance(comparison, dict) else comparison
    first, groups = comparisons[0], comparisons[0]["groups"]
    rows: list[list[str | Bold]] = []
    verdict = []
    for item in comparisons:
        for group in item["groups"]:
            rows.append([group["label"] + format_marks(group), str(item["shots"]), *_format_estimates(group)])
            if paired := group["difference"]:
                rows.append(["Δ", "", *_format_estimates(paired, "+")])
                outcomes = (f"{name}, {paired[metric]['verdict']}" for metric, (name, *_) in _METRICS.items())
                verdict.append(f"{group['label']}, {item['shots']}-shot: {'; '.join(outcomes)}.")
    records = {
        f"{item['shots']}-shot": [_build_record(item, group) for group in item["groups"]]
        for item in comparisons
    }
    training_rows = [
        [
            group["label"],
            "{updates:,} updates of {batch}".format(**group)
            + ", from another run's encoder" * bool(group["init"]),
            group["data_copy"],
            str(len(group["seeds"])),
        ]
        for group in groups
    ]
    caption = (
        f"Δ is the paired difference of the row above from {groups[0]['label']}, and is bold if its interval "
        "excludes 0. ± gives 95% intervals over episodes, and over training seeds where there are several. "
        f"The probabilities are {'raw' if first['raw'] else 'those of predict, after any calibration'}. "
    ) + (MARKS_LEGEND if any(map(format_marks, groups)) else "All runs are inductive.")
    details: list[str | Table] = [
        Heading("Training"),
        Table(["Run", "Budget", "Data copy", "Seeds"], training_rows, 3),
    ]
    for block in (block for item in comparisons for block in _describe_loo(item)):
        details += [block] * (isinstance(block, Table) or block not in details)
    return Report(
        "{episodes} {ways}-way episodes of the {split} split of {data_copy}".format(**first),
        Table(["Run", "Shots", "Accuracy, %", "NLL", "ECE"], rows),
        caption,
        [record for shot_records in records.values() for record in shot_records],
        _COLUMNS,
        plot_scores([group["label"] + format_marks(group) for group in groups], records, _PANELS),
        details,
        verdict,
    )
