"""The `predict` command."""

import logging
from pathlib import Path
from typing import Any

import click

import ppl_meta
from ppl_meta.cli import options
from ppl_meta.cli.prediction_options import (
    PosteriorSource,
    format_options,
    print_predictions,
    require_one_format,
    source_options,
)
from ppl_meta.errors import InputError

log = logging.getLogger("ppl_meta")


@click.command()
@source_options
@click.option("--save", type=options.PATH_TYPE, metavar="FILE", help="Save the posterior for later queries.")
@click.option(
    "--error-rate",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="RATE",
    help="Output prediction sets and abstain, so that the error probability is at most RATE.",
)
@click.option(
    "--held-out",
    type=options.PATH_TYPE,
    help="Labelled images for conformal calibration.  [default: half of the support set]",
)
@click.option("--per-class", is_flag=True, help="Bound the error rate of each class, not only the average.")
@format_options
def predict(
    save: Path | None,
    error_rate: float | None,
    held_out: Path | None,
    per_class: bool,
    as_json: bool,
    as_csv: bool,
    **source_arguments: Any,
) -> None:
    """Classify images, given labelled examples of each class. An IMAGE may be a directory.

    For a run on features, --support and each IMAGE are CSV, Parquet, .npy or .npz files.
    """
    require_one_format(as_json, as_csv)
    if error_rate is None and (held_out or per_class):
        raise InputError("--held-out and --per-class need an --error-rate.")
    source = PosteriorSource(**source_arguments)
    if not source.query_paths and not save:
        raise InputError("Name the images to classify, or --save the posterior.")
    if error_rate is not None and not source.query_paths:
        raise InputError(
            "A saved posterior has no error rate. Give --error-rate with the images to classify."
        )

    from ppl_meta.data.images.decode import UnreadableImagesError
    from ppl_meta.evaluation import file_prediction
    from ppl_meta.training.serialization import posterior_file

    if save:
        posterior_file.require_replaceable(save)
    posterior, queries = source.load_posterior_and_queries()
    if posterior.learner.transductive:
        log.warning("This run is transductive: each prediction depends on the other images.")
    conformal = error_rate and file_prediction.fit_conformal_from_files(
        posterior, error_rate, held_out, per_class
    )
    if conformal:
        log.info("%s", conformal)
    if save:
        ppl_meta.save_posterior(posterior, save)
    if not source.query_paths:
        return
    if (conformal.posterior if conformal else posterior).classifier == "two-covariance":
        log.info(
            "The classes differ in size, so the two-covariance model classifies this run's features in place "
            "of the method's published rule. Classes of equal size use that rule."
        )
    rows = file_prediction.predict_queries(conformal or posterior, queries)
    print_predictions(rows, as_json, as_csv)
    if failures := [f"{row['file']}: {row['error']}" for row in rows if "error" in row]:
        raise UnreadableImagesError(failures)
