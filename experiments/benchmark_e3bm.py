"""Time each base learner's training step with and without E³BM, and a per-task reference loop.

The settings are those published for mini-ImageNet 1-shot, on random images.
"""

import json

import click
from timing.e3bm import OVERRIDES_BY_HOST, benchmark_host

from ppl_meta.studies import Script


@click.command(cls=Script, help=__doc__)
@click.option(
    "--host",
    "hosts",
    type=click.Choice(list(OVERRIDES_BY_HOST)),
    multiple=True,
    help="Time only this base learner.",
)
@click.option("--quick", is_flag=True, help="Use small images, narrow networks and two inner steps.")
@click.option("--device", default="auto")
@click.option("--repeats", type=click.IntRange(1), default=10, show_default=True)
def main(hosts: tuple[str, ...], quick: bool, device: str, repeats: int) -> None:
    click.echo(
        json.dumps(
            [benchmark_host(host, quick, device, repeats) for host in hosts or OVERRIDES_BY_HOST], indent=2
        )
    )


if __name__ == "__main__":
    main()
