"""Compile the Triton kernels of self-test cases for an H100, with no GPU.

With no CASE, it compiles them all. The exit status is 1 if any kernel fails to compile.
"""

import click
from timing.triton_build import build_cases

from ppl_meta.studies import Script


@click.command(cls=Script, help=__doc__)
@click.argument("case_names", metavar="[CASE]...", nargs=-1)
@click.option("--reductions-only", is_flag=True, help="Skip the pointwise kernels.")
def main(case_names: tuple[str, ...], reductions_only: bool) -> None:
    failure_count = 0
    for case_name, builds in build_cases(case_names, reductions_only):
        failures = [f"  {stage}: {build.name}: {build.error}" for stage, build in builds if build.error]
        failure_count += len(failures)
        click.echo("\n".join([f"{case_name}: {len(builds)} kernels, {len(failures)} failed", *failures]))
    if failure_count:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
