"""Measure command start-up, compilation, concurrent runs, and one update and one episode of each method."""

import json
import tempfile
from pathlib import Path

import click
from timing.waits import time_commands, time_compilation, time_methods, time_streams

from ppl_meta.studies import Script

BENCHMARKS = {
    "commands": time_commands,
    "compiling": time_compilation,
    "methods": time_methods,
    "streams": time_streams,
}


@click.command(cls=Script, help=__doc__)
@click.argument("name", type=click.Choice(list(BENCHMARKS)))
@click.option("--device", default="auto")
def main(name: str, device: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        click.echo(json.dumps(BENCHMARKS[name](Path(directory), device), indent=2))


if __name__ == "__main__":
    main()
