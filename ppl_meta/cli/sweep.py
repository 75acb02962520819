"""The `sweep` command."""

from pathlib import Path
from typing import Any

import click

import ppl_meta
from ppl_meta.cli import options
from ppl_meta.errors import InputError
from ppl_meta.utils.command_line import parse_vary_option


@click.command()
@click.argument("run", required=False, type=options.PATH_TYPE)
@click.option(
    "--vary",
    multiple=True,
    required=True,
    metavar="KEY=A,B",
    help="A setting and its values, such as prior=gaussian,student-t. Every combination is trained.",
)
@click.option("--out", type=options.PATH_TYPE, required=True, help="The directory for runs and report.")
@click.option("--seeds", default=1, show_default=True, help="Number of seeds per variant.")
@click.option("--end-to-end", is_flag=True, help="Train a whole network for each variant.")
@options.data_options
@click.option("--encoder", metavar="NAME", help="In place of RUN, a pretrained encoder such as timm:NAME.")
@click.option("--method", metavar="NAME", help="With --end-to-end, the method to start from.")
@click.option("--iterations", type=int, help="Number of updates per variant.")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="A setting for every variant.")
@click.option("--split", default="val", show_default=True, help="The split to evaluate on.")
@click.option("--ways", type=int, help="Classes per episode.")
@click.option("--shots", type=int, help="Labelled images per class.")
@click.option("--episodes", default=600, show_default=True, help="Number of evaluation episodes.")
@click.option(
    "--device",
    multiple=True,
    help="Each device trains one run at a time.  [default: every GPU, or else the CPU]",
)
@options.trust_code_option
@options.json_option
def sweep(
    run: Path | None,
    vary: tuple[str, ...],
    dataset: str | None,
    data: Path | None,
    assignments: tuple[str, ...],
    trust_code: bool,
    as_json: bool,
    **sweep_options: Any,
) -> None:
    """Train variants on RUN's frozen encoder, and rank them by their evidence.

    Run it again to resume, or to add variants.
    """
    varied = dict(map(parse_vary_option, vary))
    if len(varied) < len(vary):
        raise InputError("A setting is varied twice. List all its values in one --vary.")
    named_settings = {key: sweep_options.pop(key) for key in ("encoder", "method", "iterations")}
    all_assignments = [f"{key}={value}" for key, value in named_settings.items() if value is not None] + list(
        assignments
    )
    loaded_run = run and ppl_meta.load_run(run, device="cpu", trust_code=trust_code)
    selected_dataset = (
        (loaded_run.dataset_for if loaded_run else ppl_meta.load_dataset)(dataset, data)
        if dataset or data
        else None
    )
    settings = ppl_meta.studies.settings_from(all_assignments)
    result = ppl_meta.sweep(loaded_run, varied, dataset=selected_dataset, settings=settings, **sweep_options)
    click.echo(f"The report is {sweep_options['out'] / 'report.html'}", err=True)
    if as_json:
        return options.print_json(result.rows)
    click.echo(result)
