"""The `compare` command."""

from pathlib import Path
from typing import Any

import click

import ppl_meta
from ppl_meta.cli import options


def _parse_shot_counts(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> Any:
    """Return the integers in the comma-separated `values`: None for none, one integer, or a list."""
    counts = [click.INT(item, option, context) for value in values for item in value.split(",")]
    return counts if len(counts) > 1 else next(iter(counts), None)


@click.command()
@click.argument("runs", nargs=-1, required=True, type=options.PATH_TYPE)
@options.data_options
@options.create_evaluation_options(
    600,
    click.option(
        "--shots",
        multiple=True,
        metavar="N[,N...]",
        callback=_parse_shot_counts,
        help="Labelled images per class. Repeat the option or separate values with commas.",
    ),
)
@options.raw_option
@click.option("--label", "labels", multiple=True, help="A name for the table. Give one per group of runs.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    help="A directory for compare.csv, .tex, .md, .html, .pdf and .png.",
)
@options.device_option
@options.trust_code_option
@options.json_option
def compare(
    runs: tuple[Path, ...],
    dataset: str | None,
    data: Path | None,
    out: Path | None,
    device: str,
    trust_code: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compare runs with the first, on the same episodes. Runs that differ only in seed are grouped."""
    from ppl_meta.diagnostics.comparison_report import create_comparison_report

    loaded_runs = [ppl_meta.load_run(run, device=device, trust_code=trust_code) for run in runs]
    selected_dataset = loaded_runs[0].dataset_for(dataset, data) if dataset or data else None
    result = ppl_meta.diagnostics.compare(loaded_runs, selected_dataset, progress=True, **settings)
    report = create_comparison_report(result)
    if as_json:
        options.print_json(result)
    else:
        click.echo(report)
    if out:  # after printing, so that a failed write does not lose the results
        report.save(out)
