"""Options that several commands share."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import ppl_meta

PATH_TYPE = click.Path(path_type=Path)


def combine_options(*options: Callable[..., Any]) -> Callable[..., Any]:
    """Return one decorator that applies the click `options` in order."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


device_option = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
trust_code_option = click.option("--trust-code", is_flag=True, help="Import the code that the run names.")
data_options = combine_options(
    click.option("--dataset", metavar="NAME", help="A data set from `ppl-meta list`."),
    click.option(
        "--data",
        type=PATH_TYPE,
        help="The data set's path. Without --dataset: class directories, a CSV list or a feature file.",
    ),
)
_ways_option = click.option("--ways", type=int, help="Classes per episode.")
_shots_option = click.option("--shots", type=int, help="Labelled images per class.")
_queries_option = click.option("--queries", type=int, help="Images to classify per class.")
episode_shape_options = combine_options(_ways_option, _shots_option, _queries_option)
raw_option = click.option("--raw", is_flag=True, help="Evaluate the uncalibrated probabilities.")


def create_evaluation_options(
    episodes: int, shots_option: Callable[..., Any] = _shots_option
) -> Callable[..., Any]:
    """Return a decorator that adds the evaluation options, with `episodes` as the default count."""
    return combine_options(
        click.option("--split", default="test", show_default=True, help="train, val or test."),
        _ways_option,
        shots_option,
        _queries_option,
        click.option("--episodes", default=episodes, show_default=True, help="Number of episodes."),
        click.option("--seed", default=0, show_default=True, help="Seed of the episodes."),
    )


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def print_verdict(verdict: list[dict[str, str]]) -> None:
    for item in verdict:
        click.echo(f"{item['question']}\n  {item['answer']}")


encoder_option = click.option(
    "--encoder",
    metavar="NAME",
    help="In place of RUN, a pretrained encoder such as timm:resnet18.a1_in1k, or `features` for embeddings.",
)


def create_untrained_learner(encoder: str, device: str) -> Any:
    """Return an `EmpiricalBayes` learner on `device` for the `--encoder` value `encoder`."""
    from ppl_meta.acceleration.devices import resolve_device

    target_device = resolve_device(device)
    return ppl_meta.EmpiricalBayes(
        ppl_meta.Features() if encoder == "features" else ppl_meta.Pretrained(encoder)
    ).to(target_device)
