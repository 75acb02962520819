"""The `train` and `pretrain` commands."""

import logging
import tomllib
from pathlib import Path
from typing import Any

import click

import ppl_meta
from ppl_meta.cli import options
from ppl_meta.errors import InputError
from ppl_meta.utils.command_line import expand_dotted_key, parse_set_option

_PART_HELP = "A built-in name, module:Class or file.py:Class."


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from None


_training_options = options.combine_options(
    options.data_options,
    click.option("--out", type=options.PATH_TYPE, required=True, help="The run directory to create."),
    click.option("--iterations", type=int, help="Total number of updates."),
    click.option("--encoder", metavar="NAME", help=f"{_PART_HELP} Or pretrained, as timm:NAME."),
    click.option("--init", type=options.PATH_TYPE, metavar="RUN", help="Start from this run's encoder."),
    click.option("--seed", type=int, help="Random seed."),
    options.device_option,
    click.option("--resume", is_flag=True, help="Continue the run in --out."),
    options.trust_code_option,
    click.option("--tensorboard", is_flag=True, help="Also write the metrics to OUT/tensorboard."),
    click.option(
        "--config", type=options.PATH_TYPE, metavar="FILE.toml", help="Settings; options override them."
    ),
    click.option(
        "--set",
        "assignments",
        multiple=True,
        metavar="KEY=VALUE",
        help="Any setting, such as inner.rate=0.05.",
    ),
)


@click.command()
@click.option(
    "--method",
    metavar="NAME",
    help="With --dataset, selects the published settings. Optional for a custom data set.",
)
@options.episode_shape_options
@click.option("--tasks", type=int, help="Episodes per update.")
@click.option("--inner-steps", type=int, help="Inner-loop steps per episode.")
@click.option("--prior", metavar="NAME", help=_PART_HELP)
@click.option("--guide", metavar="NAME", help=_PART_HELP)
@click.option("--likelihood", metavar="NAME", help=_PART_HELP)
@click.option("--hyperprior", metavar="NAME", help=_PART_HELP)
@_training_options
def train(inner_steps: int | None, **arguments: Any) -> None:
    """Meta-train a method and store the run."""
    arguments["inner.steps"] = inner_steps
    _run_training(**arguments)


@click.command()
@_training_options
def pretrain(**arguments: Any) -> None:
    """Train an encoder as a classifier, for train --init. Few-shot validation selects the weights."""
    _run_training("pretrain", **arguments)


def _run_training(
    method: str | None,
    dataset: str | None,
    data: Path | None,
    out: Path,
    init: Path | None,
    device: str,
    resume: bool,
    trust_code: bool,
    tensorboard: bool,
    config: Path | None,
    assignments: tuple[str, ...],
    **named_settings: Any,
) -> None:
    from ppl_meta.training.specs import merge_settings
    from ppl_meta.utils.distributed import is_main_process

    if not is_main_process():
        logging.getLogger("ppl_meta").setLevel(logging.ERROR)
    settings = _read_config(config) if config else {}
    changes = [expand_dotted_key(key, value) for key, value in named_settings.items() if value is not None]
    for change in changes + [parse_set_option(text) for text in assignments]:
        settings = merge_settings(settings, change)
    run = ppl_meta.train_method(
        method,
        dataset,
        out,
        settings,
        data=data,
        resume=resume,
        trust_code=trust_code,
        device=device,
        init=init,
        tensorboard=tensorboard,
    )
    if not is_main_process():
        return
    summary = "It has the last weights, as no validation fitted in memory."
    if run.is_validated:
        summary = "Best validation accuracy: {val_accuracy:.2%} ± {val_ci95:.2%}, after {iteration} updates."
        summary = summary.format(**run.best_validation)
    click.echo(
        f"Stored {out}. {summary}"
        + (f" It ran on {execution_info}." if (execution_info := run.config.execution) else "")
    )
