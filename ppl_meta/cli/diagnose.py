"""The `diagnose` command."""

from pathlib import Path
from typing import Any

import click

import ppl_meta
from ppl_meta.cli import options
from ppl_meta.errors import InputError


@click.command()
@click.argument("run", type=options.PATH_TYPE, required=False)
@options.encoder_option
@click.option(
    "--out", type=click.Path(path_type=Path, file_okay=False), help="The output directory.  [default: RUN]"
)
@options.data_options
@options.create_evaluation_options(150)
@click.option("--coverage", default=0.95, show_default=True, help="The conformal sets' nominal coverage.")
@click.option(
    "--nuts-draws",
    type=int,
    help="Samples in each of four chains.  [default: 300, or none for a large two-covariance task]",
)
@options.device_option
@options.trust_code_option
def diagnose(
    run: Path | None,
    encoder: str | None,
    out: Path | None,
    dataset: str | None,
    data: Path | None,
    device: str,
    trust_code: bool,
    **settings: Any,
) -> None:
    """Check a run's posterior and calibration. Writes report.html, summary.json and posterior.nc.

    A data set other than the run's is checked as an additional distribution shift.
    """
    output_directory = out or run
    if output_directory is None or bool(run) == bool(encoder):
        raise InputError("Give either a run directory, or an --encoder with its data and an --out directory.")
    if run is None:
        run_or_learner: Any = options.create_untrained_learner(str(encoder), device)
        selected_dataset = ppl_meta.load_dataset(dataset, data)
    else:
        run_or_learner = ppl_meta.load_run(run, device=device, trust_code=trust_code)
        selected_dataset = run_or_learner.dataset_for(dataset, data)
    diagnosis = ppl_meta.diagnostics.diagnose(run_or_learner, selected_dataset, progress=True, **settings)
    report_path = diagnosis.write(output_directory)
    options.print_verdict(diagnosis.summary()["verdict"])
    click.echo(f"The report is {report_path}.")
