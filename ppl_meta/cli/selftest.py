"""The `selftest` command."""

from typing import Any

import click

import ppl_meta
from ppl_meta.cli import options

_ROW_FORMAT = "{:<31}{:<8}{:<10}{:<7}{:>7}{:>9}{:>9}  {}"


def _format_row(row: dict[str, Any]) -> str:
    flags = ("yes" if row[key] else "no" for key in ("captured", "fused"))
    measurements = (
        "-" if row[key] is None else format(row[key], spec)
        for key, spec in (("error", ".0e"), ("ms", ".1f"), ("seconds", ".0f"))
    )
    result = "ok" if row["passed"] else "FAILED"
    return _ROW_FORMAT.format(row["case"], result, *flags, *measurements, row["reason"] or "").rstrip()


@click.command()
@options.device_option
@click.option(
    "--execution",
    type=click.Choice(["auto", "eager", "traced", "compiled", "background"]),
    default="auto",
    help="The execution mode to test.  [default: compiled on a GPU, eager on a CPU]",
)
@click.option(
    "--case", "only", metavar="NAME", multiple=True, help="Run only this case, such as abpml or 'guide flow'."
)
@click.option("--all", "all_cases", is_flag=True, help="Run every case.  [default: a subset on a GPU]")
@options.json_option
def selftest(device: str, execution: str, only: tuple[str, ...], all_cases: bool, as_json: bool) -> None:
    """Check that methods and parts train on this machine's accelerated path as they do in eager PyTorch."""
    if only and all_cases:
        raise click.UsageError("--all and --case are mutually exclusive.")
    header = [
        _ROW_FORMAT.format("case", "result", "captured", "fused", "error", "ms", "seconds", "").rstrip()
    ]

    def print_row(row: dict[str, Any]) -> None:
        click.echo("\n".join([*header, _format_row(row)]), err=as_json)
        header.clear()

    rows = ppl_meta.testing.selftest(
        device, execution, only, progress=True, all_cases=all_cases, on_result=print_row
    )
    passed_count = sum(row["passed"] for row in rows)
    click.echo(f"{passed_count} of {len(rows)} cases pass.", err=as_json)
    if as_json:
        options.print_json(rows)
    if passed_count < len(rows):
        raise SystemExit(1)
