"""The `demo` command."""

from typing import Any

import click

import ppl_meta
from ppl_meta.cli import options


@click.command()
@click.option(
    "--out", type=options.PATH_TYPE, help="The run directory to create.  [default: a new one in runs/]"
)
@click.option("--iterations", type=int, help="Total number of updates.")
@click.option("--episodes", default=600, show_default=True, help="Test episodes.")
@click.option("--seed", default=0, show_default=True, help="Random seed.")
@options.device_option
def demo(**settings: Any) -> None:
    """Train, test and diagnose on built-in glyphs, offline."""
    result = ppl_meta.run_demo(**settings)
    click.echo("On characters that training never saw:")
    click.echo(f"  Before training: {result.before}")
    click.echo(f"  After training:  {result.after}")
    options.print_verdict(result.verdict)
    click.echo(f"One episode's predictions are in {result.picture}. The full report is {result.report}.")
