"""The `list` command."""

import click

from ppl_meta.cli import options
from ppl_meta.registry import available


@click.command("list")
@options.json_option
def list_builtins(as_json: bool) -> None:
    """Show the built-in methods, parts and data sets."""
    if as_json:
        return options.print_json(available())
    for kind, names in available().items():
        click.echo(f"{kind:<13}{', '.join(names) or '(none)'}")
