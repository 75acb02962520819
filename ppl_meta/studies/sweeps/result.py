"""The result of a sweep, with its text, table, figure and HTML report."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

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
from ppl_meta.studies import tables
from ppl_meta.studies.jobs import ResultRecord
from ppl_meta.studies.sweeps.ranking import PAIRED_METRICS, SCORE_COLUMNS
from ppl_meta.utils.atomic_io import write_atomically

_EVIDENCE_LEGEND = (
    "Log evidence is in nats per image, with its Monte Carlo error in parentheses, and Δ is its paired "
    "difference from the first row. "
)
_PANELS = (  # the arrows point to the better side
    Panel("log_evidence_difference", "log_evidence_difference_ci95", 1, "Δ log evidence\nper image →"),
    Panel("accuracy", "ci95", 100, "Accuracy, % →"),
    Panel("nll", "nll_ci95", 1, "← NLL"),
    Panel("ece", "ece_ci95", 1, "← ECE"),
)
_ELPD_TARGETS = {
    "embeddings": "The model's posterior predictive density of each class's further images, given its shots. "
    "Its Monte Carlo error is in parentheses.",
    "labels": "The probability that each variant gave its queries' true labels.",
}


def _build_elpd_table(entries: list[dict[str, Any]]) -> Table:
    rows = [
        [
            entry["label"],
            format_number(entry["elpd"], ".1f") + (f" ({entry['error']:.1f})" if "error" in entry else ""),
            *(format_number(entry[key], ".1f") for key in ("se", "difference", "dse")),
            f"{entry['weight']:.2f}",
        ]
        for entry in entries
    ]
    return Table(["Variant", "elpd", "se", "Difference", "dse", "Weight"], rows)


@dataclass(frozen=True)
class Sweep:
    """The result of `sweep`. It prints as a table, and displays its HTML report in a notebook.

    Attributes:
        rows: A record for each variant, as `--json` prints them. The best is first and refused ones are last.
        comparisons: The tables of `az.compare`, on held-out "embeddings" and "labels".
        setting: The training and evaluation settings that the variants share.
        path: The output directory, or None if nothing was saved.
    """

    rows: list[ResultRecord] = field(repr=False)
    comparisons: dict[str, list[dict[str, Any]]] = field(repr=False)
    setting: dict[str, Any]
    path: Path | None

    @property
    def best(self) -> ResultRecord:
        """The row with the highest evidence, or with the lowest NLL if no row has an evidence."""
        return self.rows[0]

    @property
    def measured(self) -> list[ResultRecord]:
        """The rows of the variants that were trained and evaluated."""
        return [row for row in self.rows if row["refused"] is None]

    @property
    def legend(self) -> str:
        """The caption that explains the units and intervals of `table`."""
        seed_count = self.setting["seeds"]
        suffix = f" and {seed_count} seeds" if seed_count > 1 else ", for one seed"
        legend = f"{_EVIDENCE_LEGEND * bool(self.best['rank'])}± gives 95% intervals over episodes{suffix}."
        return legend + f" {MARKS_LEGEND}" * any(map(format_marks, self.measured))

    @property
    def verdict(self) -> list[str]:
        """Sentences that state whether the best variant is significantly better than the others."""
        best, *others = self.measured
        metric, sign = ("log_evidence", -1) if best["rank"] else ("nll", 1)
        others = [row for row in others if row[metric] is not None]
        tied_labels = [
            row["label"]
            for row in others
            if sign * row[f"{metric}_difference"] <= row[f"{metric}_difference_ci95"]
        ]
        prefix = f"{best['label']} has the {'highest evidence' if best['rank'] else 'lowest NLL'}"
        if not others:
            sentences = [f"{best['label']} is the only variant{' with an evidence' * bool(best['rank'])}."]
        elif tied_labels:
            sentences = [f"{prefix}, but it is not clearly ahead of {'; '.join(tied_labels)}."]
        else:
            caveat = " at this budget" * (not best["rank"]) + ", with one seed" * (self.setting["seeds"] == 1)
            sentences = [f"{prefix}, and is clearly ahead{caveat}."]
        min_nll_row = min(self.measured, key=lambda row: row["nll"])
        gain, ci95 = -min_nll_row["nll_difference"], min_nll_row["nll_difference_ci95"]
        if gain > ci95:
            sentences.append(
                f"{min_nll_row['label']} predicts labels better, with an NLL that is "
                f"{gain:.2g} ± {ci95:.2g} lower."
            )
        return sentences

    @property
    def notes(self) -> list[tuple[str, str]]:
        """Pairs of variant labels and a note on their added settings, missing evidence or refusal."""
        labels_by_note: dict[str, list[str]] = {}
        for row in self.rows:
            added_settings = ", ".join(
                f"{key}={value}"
                for key, value in row["settings"].items()
                if key not in self.setting["varied"]
            )
            row_notes = (
                added_settings and f"Trained with {added_settings}.",
                "no_evidence" in row and f"No evidence. {row['no_evidence']}",
                row.get("evidence_converged") is False
                and "The fit did not converge, so the evidence may be too low.",
                row["refused"] and f"Refused. {row['refused']}",
            )
            for note in filter(None, row_notes):
                labels_by_note.setdefault(str(note), []).append(row["label"])
        return [
            (
                "Every variant"
                if len(labels) == len(self.measured) > 1 and not note.startswith("Refused")
                else "; ".join(labels),
                note,
            )
            for note, labels in labels_by_note.items()
        ]

    def table(self) -> Table:
        """Build the table of the measured variants, with the best value of each score in bold."""
        rows, varied_keys, has_evidence = self.measured, self.setting["varied"], bool(self.best["rank"])

        def highlight_best(row: ResultRecord, key: str, text: str, select: Callable) -> str | Bold:
            values = [other[key] for other in rows if other[key] is not None]
            return Bold(text) if len(values) > 1 and row[key] == select(values) else text

        def format_evidence(row: ResultRecord) -> list[str | Bold]:
            if not row["rank"]:
                return ["none", ""]
            text = f"{format_number(row['log_evidence'], '.3f')} ({row['log_evidence_error']:.3f})"
            difference = format_interval(
                row["log_evidence_difference"], row["log_evidence_difference_ci95"], "+.3f"
            )
            return [highlight_best(row, "log_evidence", text, max), "" if row is self.best else difference]

        header = [*varied_keys, *["Log evidence", "Δ"] * has_evidence, "Accuracy, %", "NLL", "ECE"]
        cells = [
            [
                *(str(row["settings"][key]) for key in varied_keys),
                *(format_evidence(row) if has_evidence else ()),
                highlight_best(row, "accuracy", tables.accuracy(row) + format_marks(row), max),
                *(
                    highlight_best(row, key, format_interval(row[key], row[f"{key}_ci95"], ".3f"), min)
                    for key in ("nll", "ece")
                ),
            ]
            for row in rows
        ]
        return Table(header, cells, len(varied_keys))

    def figure(self) -> Figure:
        """Plot the scores of the measured variants with their 95% intervals."""
        labels = [
            ", ".join(
                value if isinstance(value := row["settings"][key], str) else f"{key}={value}"
                for key in self.setting["varied"]
            )
            for row in self.measured
        ]
        panels = [panel for panel in _PANELS if self.best[panel.key] is not None]
        return plot_scores(labels, {"": self.measured}, panels)

    def _build_details(self) -> list[str | Table]:
        """Return the report's paragraphs on training, and its tables of paired differences and elpd."""
        details: list[str | Table] = [
            Heading("Training"),
            (
                "Each variant was trained end to end. "
                if self.setting["end_to_end"]
                else "The variants share one frozen encoder and its embeddings. "
            )
            + "The best was trained for {updates} updates of {batch}, on {hardware}. "
            "The data copy is {data_copy}. The probabilities are not calibrated.".format(**self.setting),
        ]
        if self.best["rank"]:
            details.append(
                "For the evidence, each model's parameters were fitted separately, by maximizing the "
                "evidence of the training classes. It is the density of the embeddings of {evidence_tasks} "
                "{evidence_ways}-way {evidence_shots}-shot tasks from {evidence_classes} held-out classes. "
                "The guide's gap is the trained run's log evidence minus its ELBO, per image, which is 0 for "
                "an exact guide.".format(**self.setting)
            )
        if len(self.measured) > 1:
            rows = [
                [
                    row["label"],
                    *(
                        ""
                        if row is self.best
                        else format_interval(scale * row[key], scale * row[f"{key}_ci95"], spec)
                        for key, scale, spec in (
                            ("accuracy_difference", 100, "+.2f"),
                            ("nll_difference", 1, "+.4f"),
                        )
                    ),
                    "" if row["guide_gap"] is None else format_number(row["guide_gap"], ".3f"),
                ]
                for row in self.measured
            ]
            header = "Variant", "Δ accuracy, points", "Δ NLL", "The guide's gap"
            details += [Heading("Paired differences from the best variant"), Table(header, rows)]
        for target, entries in self.comparisons.items():
            details += [
                Heading(f"az.compare on held-out {target}"),
                f"{_ELPD_TARGETS[target]} Each task is one point, and elpd is the sum over tasks, averaged "
                "over the seeds. se and dse are the standard errors of elpd and of its difference. The "
                "weights are those of stacking.",
                _build_elpd_table(entries),
            ]
        return details

    def _build_report(self, is_brief: bool = False) -> Report:
        """Build the report. If `is_brief`, it has no figure, and `notes` are its only details."""
        columns = [
            "label",
            *dict.fromkeys(f"setting.{key}" for row in self.rows for key in row["settings"]),
            *SCORE_COLUMNS,
            *(f"{metric}_difference{suffix}" for metric in PAIRED_METRICS for suffix in ("", "_ci95")),
            *("transductive", "mirror_average", "shift_average", "seeds", "no_evidence", "refused"),
        ]
        flat_rows = [
            row | {f"setting.{key}": value for key, value in row["settings"].items()} for row in self.rows
        ]
        title = "{episodes} {ways}-way {shots}-shot episodes of {dataset}'s {split} split".format(
            **self.setting
        )
        notes = [f"{labels}: {note}" for labels, note in self.notes]
        figure, details = (None, []) if is_brief else (self.figure(), self._build_details())
        return Report(
            title, self.table(), self.legend, flat_rows, columns, figure, [*notes, *details], self.verdict
        )

    def html(self) -> str:
        """Render the report as a self-contained HTML page."""
        return self._build_report().render_html()

    def _repr_html_(self) -> str:
        return self._build_report()._repr_html_()

    def save(self, out: str | PathLike[str]) -> None:
        """Write report.html, and sweep.json, .csv, .tex, .md, .pdf and .png, to the directory `out`."""
        self._build_report().save(out, "sweep", html_name="report")
        document = {"setting": self.setting, "rows": self.rows, "comparisons": self.comparisons}
        with write_atomically(Path(out).expanduser() / "sweep.json") as temporary_path:
            temporary_path.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", "utf-8")

    def __str__(self) -> str:
        return str(self._build_report(is_brief=True))
