"""Time ppl-meta and baseline implementations on random images, after checking that their results agree.

Both run at the same precision. The baselines require the `benchmark` extra.
"""

import json

import click
from timing.comparison import Benchmark, format_result

from ppl_meta.studies import Script


@click.command(cls=Script, help=__doc__)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--quick", is_flag=True, help="Use 2 tasks, 2 queries, 2 inner steps and no compiled baseline.")
@click.option("--wide", is_flag=True, help="Use other shapes than the paper's, and 10 times the episodes.")
@click.option(
    "--workload",
    "workload_numbers",
    type=click.IntRange(1),
    multiple=True,
    help="Time only this training step.",
)
@click.option("--variants", is_flag=True, help="Also time ppl-meta with other Gaussian priors and guides.")
@click.option(
    "--compiled-peer/--no-compiled-peer",
    "compile_baseline",
    default=None,
    help="Also time a torch.compile baseline, which takes minutes to compile.  [default: on a GPU]",
)
@click.option(
    "--launches", "count_launches", is_flag=True, help="Count an H100's launches and bytes instead of timing."
)
@click.option("--device", default="auto")
@click.option(
    "--execution", "mode", type=click.Choice(["auto", "eager", "traced", "compiled"]), default="auto"
)
@click.option("--repeats", type=click.IntRange(1), help="[default: 20 on a GPU, 3 on a CPU]")
def main(as_json: bool, **options) -> None:
    results = Benchmark(**options).run()
    click.echo(json.dumps(results, indent=2) if as_json else "\n".join(map(format_result, results)))


if __name__ == "__main__":
    main()
