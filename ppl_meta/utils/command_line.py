"""Option parsing and error reporting for the command line and the experiment scripts.

This module does not import PyTorch, so that `--help` is fast.
"""

import logging
import tomllib
from typing import Any

import click

from ppl_meta.errors import InputError, PplMetaError


class Script(click.Command):
    """A command that logs progress to standard error, and reports user errors with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        logger, handler = logging.getLogger("ppl_meta"), logging.StreamHandler()
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (PplMetaError, OSError) as error:
            raise click.ClickException(str(error)) from error
        finally:
            logger.removeHandler(handler)


def expand_dotted_key(key: str, value: Any) -> dict[str, Any]:
    """Nest `value` under the dotted `key`: `("inner.rate", 0.1)` gives `{"inner": {"rate": 0.1}}`."""
    first, _, rest = key.partition(".")
    return {first: expand_dotted_key(rest, value) if rest else value}


def parse_toml_value(text: str) -> Any:
    """Parse `text` as a TOML value, or return it unchanged if it is not valid TOML."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def parse_set_option(text: str) -> dict[str, Any]:
    """Parse the `key=value` argument `text` of `--set` into a nested dictionary."""
    key, separator, value = (part.strip() for part in text.partition("="))
    if not separator or not key:
        raise InputError(f"--set takes key=value, such as inner.rate=0.05; got {text!r}.")
    return expand_dotted_key(key, parse_toml_value(value))


def parse_vary_option(text: str) -> tuple[str, list[Any]]:
    """Parse the `key=a,b` argument `text` of `--vary` into the key and its values.

    Commas inside brackets or braces do not separate values.
    """
    key, _, value_list = text.partition("=")
    values: list[str] = []
    for fragment in value_list.split(","):
        if values and sum(map(values[-1].count, "[{")) > sum(map(values[-1].count, "]}")):
            values[-1] += "," + fragment
        else:
            values.append(fragment)
    if not all(part.strip() for part in (key, *values)):
        raise InputError(f"--vary takes key=a,b, such as prior=gaussian,student-t; got {text!r}.")
    return key.strip(), [parse_toml_value(value.strip()) for value in values]
