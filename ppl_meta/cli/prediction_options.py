"""The options and steps that `predict` and `suggest` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ppl_meta
from ppl_meta.cli import options
from ppl_meta.errors import InputError

if TYPE_CHECKING:
    from ppl_meta.evaluation.file_prediction import Queries

source_options = options.combine_options(
    click.argument("paths", nargs=-1, type=options.PATH_TYPE, metavar="[RUN] IMAGE..."),
    click.option(
        "--support", type=options.PATH_TYPE, help="Class directories, a zip of them, a CSV list or features."
    ),
    click.option(
        "--unlabelled", type=options.PATH_TYPE, help="More support images, for a semi-supervised model."
    ),
    click.option(
        "--side",
        type=options.PATH_TYPE,
        help="An .npz with a vector for each class, for a prior that reads it.",
    ),
    options.encoder_option,
    click.option(
        "--posterior",
        "posterior_path",
        type=options.PATH_TYPE,
        metavar="FILE",
        help="In place of RUN, a saved posterior. Any --support is added to it.",
    ),
    options.device_option,
    options.trust_code_option,
)
format_options = options.combine_options(
    options.json_option, click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
)


@dataclass(frozen=True)
class PosteriorSource:
    """The validated values of `source_options`, which define a posterior and its queries."""

    paths: tuple[Path, ...]
    support: Path | None
    unlabelled: Path | None
    side: Path | None
    encoder: str | None
    posterior_path: Path | None
    device: str
    trust_code: bool

    def __post_init__(self) -> None:
        if not (self.posterior_path or self.support) or (self.posterior_path and self.encoder):
            raise InputError("Give either --support with a run or an --encoder, or a saved --posterior.")
        if self.has_run == bool(self.encoder or self.posterior_path):
            negation = "" if self.has_run else "not "
            cause = f"{self.paths[0]} is {negation}a run directory" if self.paths else "no run was given"
            raise InputError(f"Give exactly one of RUN, --encoder or --posterior; {cause}.")

    @property
    def has_run(self) -> bool:
        return bool(self.paths) and (self.paths[0] / "config.json").exists()

    @property
    def query_paths(self) -> tuple[Path, ...]:
        return self.paths[self.has_run :]

    def _create_posterior(self) -> "ppl_meta.Posterior":
        device, trust_code = self.device, self.trust_code
        if self.posterior_path or self.support is None:
            posterior = ppl_meta.load_posterior(
                str(self.posterior_path), device=device, trust_code=trust_code
            )
            return ppl_meta.update_with_files(posterior, self.support, self.unlabelled, self.side)
        if self.encoder:
            learner = options.create_untrained_learner(self.encoder, device)
        else:
            learner = ppl_meta.load_run(self.paths[0], device=device, trust_code=trust_code).learner
        return ppl_meta.adapt_to_files(learner, self.support, unlabelled=self.unlabelled, side=self.side)

    def load_posterior_and_queries(self) -> tuple["ppl_meta.Posterior", "Queries"]:
        """Load or adapt the posterior, and list the images or read the rows in `query_paths`."""
        from ppl_meta.data.feature_files import is_feature_file
        from ppl_meta.evaluation.file_prediction import list_query_images, read_queries

        # Report missing images before adaptation, which is slow. A table's columns depend on the posterior.
        paths = self.query_paths
        image_files = None if any(map(is_feature_file, paths)) else list_query_images(paths)
        posterior = self._create_posterior()
        has_features = bool(posterior.learner.image_shape and posterior.learner.image_shape.is_feature_vector)
        return posterior, read_queries(
            paths, posterior
        ) if image_files is None or has_features else image_files


def require_one_format(as_json: bool, as_csv: bool) -> None:
    """Raise `InputError` if both `format_options` are set."""
    if as_json and as_csv:
        raise InputError("Choose either --json or --csv.")


def print_predictions(rows: list[dict[str, Any]], as_json: bool, as_csv: bool) -> None:
    """Print the `rows` of `predict_files` as JSON, as CSV or as a table."""
    from ppl_meta.evaluation import prediction_output

    if as_json:
        options.print_json(rows)
    elif as_csv:
        click.echo(prediction_output.format_predictions_csv(rows), nl=False)
    else:
        click.echo(prediction_output.format_predictions_table(rows))
