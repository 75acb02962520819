"""The `evaluate` command."""

from pathlib import Path
from typing import Any

import click

import ppl_meta
from ppl_meta.cli import options


@click.command()
@click.argument("run", type=options.PATH_TYPE)
@options.data_options
@options.create_evaluation_options(600)
@click.option("--unlabelled", type=int, default=0, help="Unlabelled support images for each class.")
@click.option("--label-noise", type=float, default=0.0, help="The fraction of support labels that are wrong.")
@click.option("--mixed", is_flag=True, help="Vary the episodes, up to --shots and --label-noise.")
@options.raw_option
@options.device_option
@options.trust_code_option
@options.json_option
def evaluate(
    run: Path,
    dataset: str | None,
    data: Path | None,
    split: str,
    device: str,
    trust_code: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Evaluate a run's best weights on fixed episodes. The data, ways and shots default to the run's."""
    loaded_run = ppl_meta.load_run(run, device=device, trust_code=trust_code)
    selected_split = loaded_run.dataset_for(dataset, data).split(split)
    loaded_run.note_seen_classes(selected_split)
    result = ppl_meta.evaluate(loaded_run.learner, selected_split, progress=True, **settings)
    if as_json:
        return options.print_json(result.summary())
    click.echo(result)
