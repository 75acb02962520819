"""The `suggest` command."""

from typing import Any

import click

from ppl_meta.cli.prediction_options import (
    PosteriorSource,
    format_options,
    print_predictions,
    require_one_format,
    source_options,
)
from ppl_meta.errors import InputError


@click.command()
@source_options
@click.option("--count", default=10, show_default=True, help="Number of images to suggest.")
@click.option("--seed", default=0, show_default=True, help="Seed of the subsample of a large pool.")
@format_options
def suggest(count: int, seed: int, as_json: bool, as_csv: bool, **source_arguments: Any) -> None:
    """List the unlabelled images to label next, best first, with their current predictions.

    Each IMAGE is an image, a directory or a file of features. Together they are the unlabelled pool.
    """
    require_one_format(as_json, as_csv)
    source = PosteriorSource(**source_arguments)
    if not source.query_paths:
        raise InputError("Name the unlabelled images to choose from.")

    from ppl_meta.evaluation.file_suggestions import suggest_queries
    from ppl_meta.evaluation.suggestions import validate_suggestion_count

    validate_suggestion_count(count)  # before adaptation, which is slow
    rows = suggest_queries(*source.load_posterior_and_queries(), count, seed)
    print_predictions(rows, as_json, as_csv)
