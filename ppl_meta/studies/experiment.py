"""`Experiment`, and the command-line options that the experiment scripts share."""

import logging
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from matplotlib.figure import Figure

from ppl_meta.data import load_dataset
from ppl_meta.errors import InputError, PplMetaError, create_unknown_name_error
from ppl_meta.evaluation.reporting.report import Report
from ppl_meta.evaluation.reporting.table import MARKS_LEGEND, Table
from ppl_meta.evaluation.seed_intervals import difference
from ppl_meta.studies import plots, tables
from ppl_meta.studies.budgets import create_row_job
from ppl_meta.studies.forecast import forecast_training_time
from ppl_meta.studies.jobs import DatasetHandle, EvaluationSpec, Job, ResultRecord, settings_from
from ppl_meta.studies.rows import Row
from ppl_meta.studies.runner import (
    aggregate_seed_results,
    deduplicate_jobs,
    run_pending_jobs,
    stack_episode_metric,
)
from ppl_meta.studies.workers import resolve_devices
from ppl_meta.utils.command_line import Script

log = logging.getLogger("ppl_meta")

_RESULT_INDEPENDENT_OPTIONS = ("device", "slurm", "estimate", "out", "keep")

_OutcomesByCell = dict[tuple[str, str], list[ResultRecord] | str]
"""Maps a row's label and column to its result for each seed, or to the reason why it was not run."""


def _create_option(*names: str, **attributes: Any) -> click.Option:
    return click.Option(names, show_default="default" in attributes, **attributes)


_OPTIONS = [
    _create_option(
        "--budget",
        type=click.Choice(["smoke", "short", "paper"]),
        default="short",
        help="The length of training. smoke needs no data, and short makes 1/20 of the paper's updates.",
    ),
    _create_option(
        "--data",
        type=click.Path(exists=True, path_type=Path),
        help="A data set, or a directory with a subdirectory for each.  [default: download them]",
    ),
    _create_option("--seeds", type=click.IntRange(1, 100), default=1, help="The number of training seeds."),
    _create_option(
        "--row", multiple=True, metavar="PATTERN", help="Run only the rows whose label matches this glob."
    ),
    _create_option("--dataset", multiple=True, metavar="NAME", help="Run only the rows of this data set."),
    _create_option("--shots", type=int, multiple=True, help="Run only the rows with this number of shots."),
    _create_option(
        "--variant",
        nargs=2,
        multiple=True,
        metavar="LABEL 'KEY=VALUE ...'",
        help="Add a row for the paper's method with these overrides.",
    ),
    _create_option(
        "--set", "changes", multiple=True, metavar="KEY=VALUE", help="Override a setting in every row."
    ),
    _create_option(
        "--split",
        type=click.Choice(["test", "val"]),
        default="test",
        help="The split to evaluate on. Use val to select settings.",
    ),
    _create_option(
        "--episodes", type=click.IntRange(2), help="The number of evaluation episodes.  [default: 600]"
    ),
    _create_option(
        "--device", multiple=True, help="Each device runs one job at a time.  [default: all GPUs, or the CPU]"
    ),
    _create_option(
        "--slurm", multiple=True, metavar="KEY=VALUE", help="Submit the runs with these submitit options."
    ),
    _create_option("--estimate", is_flag=True, help="List the rows, estimate the training time, and exit."),
    _create_option(
        "--out",
        type=click.Path(file_okay=False, path_type=Path),
        default="runs/experiments",
        help="The output directory.",
    ),
    _create_option(
        "--keep", is_flag=True, help="Also store the results in experiments/results, for the docs."
    ),
]


def experiment_options(*without: str) -> list[click.Parameter]:
    """Return the shared options, for the `params` of a command that adds its own.

    Args:
        *without: The names of options to exclude, such as "budget".
    """
    return [option for option in _OPTIONS if option.name not in without]


def budget_option(default: str, help: str) -> Callable[[Callable], Callable]:
    """Return a decorator that adds a `--budget` option with the extra choice "cpu".

    The runner treats "cpu" like "paper", so the script must reduce the settings of its rows.

    Args:
        default: The default budget.
        help: The help text, which should describe the "cpu" budget.
    """
    choices = click.Choice(["smoke", "cpu", "short", "paper"])
    return click.option("--budget", type=choices, default=default, show_default=True, help=help)


def resolve_dataset_path(path: Path, name: str) -> Path:
    """Return `path / name` if it exists, and otherwise `path`.

    Args:
        path: The value of `--data`: a data set, or a directory of data sets.
        name: The name of the data set.
    """
    return path / name if (path / name).exists() else path


@dataclass(frozen=True)
class Experiment:
    """The rows of a results table, with the functions that format and plot them.

    Attributes:
        name: The name of the script, and the prefix of its output files.
        description: The text of `--help`.
        rows: The cells of the table.
        subject: The label of the rows that `--variant` copies and overrides.
        figure: Plots the measured results on an empty figure.
        measured: Formats one result as the text of its cell.
        layout: Builds the table from the results. The default is `tables.side_by_side`.
        budget: The default of `--budget`. None means "short".
    """

    name: str
    description: str
    rows: list[Row]
    subject: str
    figure: Callable[[Figure, list[ResultRecord]], None] = plots.dots
    measured: Callable[[ResultRecord], str] = tables.accuracy
    layout: Callable[[list[ResultRecord]], tables.Table] | None = None
    budget: str | None = None

    @property
    def main(self) -> click.Command:
        """The command that parses the shared options and calls `conduct`."""
        context_settings = {"default_map": {"budget": self.budget}} if self.budget else {}
        return Script(self.name, context_settings, self.conduct, experiment_options(), self.description)

    def table(self, results: list[ResultRecord]) -> tables.Table:
        """Build the table of `results`, which has one record for each row."""
        return self.layout(results) if self.layout else tables.side_by_side(results, self.measured)

    def conduct(self, **options: Any) -> None:
        """Train and evaluate the rows that have no stored result, and write the tables and the figure.

        It must be called inside a click command.

        Args:
            **options: The parsed values of `experiment_options()`.
        """
        budget, output_directory = options["budget"], options["out"].resolve()
        rows = self._select_rows(options)
        if options["keep"] and budget == "smoke":
            raise InputError("--keep cannot be used with --budget smoke, whose results are not meaningful.")
        overrides, devices = settings_from(options["changes"]), resolve_devices(options["device"])
        datasets = {
            name: _try_load_dataset(name, options) for name in dict.fromkeys(row.dataset for row in rows)
        }
        episode_count = options["episodes"] or (2 if budget == "smoke" else 600)
        plans: list[tuple[Row, EvaluationSpec, list[Job]]] = []
        for row in rows:
            spec = EvaluationSpec(options["split"], row.ways, row.shots, episode_count, row.calibrated)
            row_jobs = [
                replace(
                    create_row_job(row, data, budget, overrides, seed, output_directory / "runs"),
                    evaluation_specs={spec},
                )
                for seed in range(options["seeds"])
                if isinstance(data := datasets[row.dataset], DatasetHandle)
            ]
            plans.append((row, spec, row_jobs))
        jobs = deduplicate_jobs(job for *_, row_jobs in plans for job in row_jobs)
        if options["estimate"]:
            click.echo("\n".join(f"{row.label}: {row.column}" for row in rows))
            return log.info(forecast_training_time(jobs, devices[0]))

        failures = run_pending_jobs(jobs, devices, settings_from(options["slurm"]))
        outcomes: _OutcomesByCell = {}
        for row, spec, row_jobs in plans:
            errors = [failures[job.output_directory] for job in row_jobs if not job.has_result(spec)]
            errors += [] if row_jobs else [str(datasets[row.dataset])]
            outcomes[row.label, row.column] = (
                errors[0] if errors else [job.read_result(spec) for job in row_jobs]
            )
        metadata = {"split": options["split"], "budget": budget, "command": self._format_command()}
        results = [_build_row_result(row, outcomes) | metadata for row in rows]
        report = self._build_report(results)
        report.save(output_directory, f"{self.name}-{budget}")
        if options["keep"] and (measured := [result for result in results if "not_run" not in result]):
            self._store_results_for_docs(measured)
        click.echo(report.render_markdown(), nl=False)

    def _select_rows(self, options: dict[str, Any]) -> list[Row]:
        """Apply the `options` "row", "variant", "dataset" and "shots" to `self.rows`."""
        labels = list(dict.fromkeys(row.label for row in self.rows))
        for pattern in options["row"]:
            if not any(_matches_any_pattern(label, [pattern]) for label in labels):
                raise create_unknown_name_error("row", pattern, labels)
        selected = [row for row in self.rows if _matches_any_pattern(row.label, options["row"] or ["*"])]
        for label, assignments in options["variant"]:
            if label in labels:
                raise InputError(f"The --variant label {label!r} is already used by another row.")
            labels.append(label)
            selected += [
                _create_variant_row(row, label, assignments) for row in self.rows if row.label == self.subject
            ]
        for key in ("dataset", "shots"):
            for value in (requested := options.get(key, ())):
                if value not in (available := {getattr(row, key) for row in selected}):
                    raise create_unknown_name_error(key, value, map(str, available))
            selected = [row for row in selected if getattr(row, key) in requested or not requested]
        return selected

    def _format_command(self) -> str:
        """Return the command line that reproduces the results, with a placeholder for the data path."""
        context, arguments = click.get_current_context(), ["python", f"experiments/{self.name}.py"]
        for option in context.command.params:
            name = str(option.name)
            is_default = context.get_parameter_source(name) == ParameterSource.DEFAULT
            if not is_default and name not in _RESULT_INDEPENDENT_OPTIONS:
                parsed = "DATA" if name == "data" else context.params[name]
                for value in parsed if option.multiple else [parsed]:
                    arguments += [option.opts[0], *map(str, value if option.nargs > 1 else [value])]
        return shlex.join(arguments)

    def _build_report(self, results: list[ResultRecord]) -> Report:
        """Build the tables of `results`, and the figure of those that were measured."""
        measured = [result for result in results if "not_run" not in result]
        skip_reasons = dict.fromkeys(result["not_run"] for result in results if "not_run" in result)
        is_smoke, figure = results[0]["budget"] == "smoke", None
        legend = f"Measured values are in bold and published values in parentheses. {MARKS_LEGEND}"
        legend += (
            " The smoke budget uses glyphs for every data set, so its values are not meaningful." * is_smoke
        )
        details: list[str | Table] = [f"Not run. {reason}" for reason in skip_reasons]
        if measured:
            details.insert(0, tables.build_methods_table(measured))
            self.figure(figure := Figure(layout="constrained"), measured)
            if is_smoke:
                figure.suptitle("Smoke run on glyphs: the measured values are not meaningful")
        columns = tables.get_result_columns(results)
        return Report(
            f"Experiment {self.name}", self.table(results), legend, results, columns, figure, details
        )

    def _store_results_for_docs(self, results: list[ResultRecord]) -> None:
        """Merge `results` into results/NAME.csv beside the script, replacing records of the same cells."""
        path = Path(sys.argv[0]).resolve().with_name("results") / f"{self.name}.csv"
        path.parent.mkdir(exist_ok=True)
        previous = tables.read_csv(path) if path.exists() else []
        cells = {(result["label"], result["column"]): result for result in previous + results}
        tables.write_results(path, list(cells.values()))


def _matches_any_pattern(label: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(label.lower(), pattern.lower()) for pattern in patterns)


def _create_variant_row(row: Row, label: str, assignments: str) -> Row:
    """Copy `row` with a new `label` and the space-separated KEY=VALUE `assignments`."""
    try:
        settings = settings_from(shlex.split(assignments))
    except ValueError as error:
        raise InputError(f"Cannot parse the settings of --variant {label!r}: {error}") from None
    method = settings.pop("method", row.method)
    return replace(row.changed(label, **settings), method=method, published="")


def _try_load_dataset(name: str, options: dict[str, Any]) -> DatasetHandle | str:
    """Load the data set `name`, or return the error message if that fails."""
    name, path = ("glyphs", None) if options["budget"] == "smoke" else (name, options["data"])
    load = partial(load_dataset, name, path and resolve_dataset_path(path, name))
    try:
        return DatasetHandle(load, load())
    except (PplMetaError, OSError) as error:
        log.warning("Skipping %s: %s", name, error)
        return f"No data: {error}"


def _build_row_result(row: Row, outcomes: _OutcomesByCell) -> ResultRecord:
    """Aggregate the `outcomes` of `row` over seeds, and add its paired differences from `row.against`."""
    keys = "label", "column", "method", "dataset", "ways", "shots", "published"
    result, outcome = {key: getattr(row, key) for key in keys}, outcomes[row.label, row.column]
    if isinstance(outcome, str):
        return result | {"not_run": outcome}
    for name, label in row.against.items():
        if isinstance(reference := outcomes.get((label, row.column)), list):
            gain = difference(
                stack_episode_metric(outcome, "accuracy"), stack_episode_metric(reference, "accuracy")
            )
            result |= {f"over_{name}": gain.value, f"over_{name}_ci95": gain.ci95}
    return result | aggregate_seed_results(outcome)
