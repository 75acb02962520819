"""The main accuracy table, with its rows in order of importance. Run it again to resume.

Parentheses give a row's published value, or ABPML's for the Conv-4 recipe.
"""

from dataclasses import replace
from itertools import accumulate

import click

from ppl_meta.studies import Experiment, Row, Script, experiment_options, published, tables

SUBJECT = "joint-prototypes, Conv-4"
EPISODE_COUNT = 2000
COMMON_SETTINGS = {"validate_every": 5000}
CHEN_ITERATIONS = {1: 60_000, 5: 40_000}
"""The number of MAML updates in the code of Chen et al. 2019 by shots. ABPML's paper gives only a maximum."""
RUN_OVERHEAD_MINUTES = 1.0
"""An allowance for the start-up, validation and evaluation of each run."""

# Milliseconds per update on an H100 or H200. See "Speed" in docs/benchmarks.md for the measured ones.
ABPML_MS, ABPML_OMNIGLOT_MS, E3BM_MTL_MS, CONV4_BATCH_MS = {1: 4.70, 5: 8.26}, 2.96, 11.45, 1.80
RESNET_IMAGE_MS = E3BM_MTL_MS / 85  # an upper bound, because that update also has 100 inner steps
EPISODE_STATS_MS = 30.0  # not measured: ABPML_MS extrapolated to 85 or 105 images per inner step

TimedRows = list[tuple[Row, float]]
"""Rows, each with its estimated GPU minutes. A row that reuses an earlier row's run has 0."""


def get_published_rows(table: str, **filters: str) -> list[Row]:
    return [row.changed(**COMMON_SETTINGS) for row, _ in published(table, **filters)]


def add_estimate(row: Row, update_ms: float) -> tuple[Row, float]:
    """Pair `row` with the minutes that its run takes at `update_ms` per update."""
    return row, row.resolve_settings()["iterations"] * update_ms / 60_000 + RUN_OVERHEAD_MINUTES


def create_recipe_rows(label: str, rows: list[Row], update_ms: float, **overrides: object) -> TimedRows:
    """Copy the 1-shot and 5-shot `rows` for one calibrated run of joint-prototypes."""
    settings = {"shots": 1} | COMMON_SETTINGS | overrides
    one_shot, five_shot = (
        replace(row, label=label, method="joint-prototypes", settings=settings, calibrated=True)
        for row in rows
    )
    return [add_estimate(one_shot, update_ms), (five_shot, 0.0)]


def create_abpml_rows(dataset: str, policy: str, is_full_budget: bool = False) -> TimedRows:
    """Create ABPML's 1-shot and 5-shot rows on `dataset`, with the batch-norm `policy`."""
    label = "ABPML" + ", maximum budget" * is_full_budget + f", {policy} statistics" * (policy != "support")
    return [
        add_estimate(
            row.changed(
                label,
                normalisation=policy,
                **({} if is_full_budget else {"iterations": CHEN_ITERATIONS[row.shots]}),
            ),
            EPISODE_STATS_MS if policy == "episode" else ABPML_MS[row.shots],
        )
        for row in get_published_rows("2", method="ABPML", dataset=dataset)
    ]


def create_maml_rows(policy: str) -> TimedRows:
    """Create the 1-shot rows of MAML and of E³BM on it, with the batch-norm `policy`."""
    suffix = f", {policy} statistics" * (policy != "support")
    maml, e3bm = (
        get_published_rows(table, method=method, dataset="miniImageNet", shots="1")[0].changed(
            label + suffix, normalisation=policy
        )
        for table, method, label in (("S2", "MAML", "MAML"), ("S1", "MAML+E3BM", "MAML+E³BM"))
    )
    # MAML has half of ABPML's filters. E³BM encodes the queries after each of the 5 steps.
    e3bm = replace(e3bm, against={"base": maml.label})
    return [add_estimate(maml, ABPML_MS[1]), add_estimate(e3bm, 2 * ABPML_MS[1])]


def create_mtl_rows() -> TimedRows:
    """Create the rows of E³BM on MTL. The first includes the pretraining run that both share."""
    rows = get_published_rows("S1", backbone="ResNet-12", dataset="miniImageNet")
    (one_shot, minutes), five_shot = (
        add_estimate(row.changed("MTL+E³BM, ResNet-12", validate_every=500), E3BM_MTL_MS) for row in rows
    )
    pretraining = Row("", "pretrain", one_shot.dataset)
    return [(one_shot, minutes + add_estimate(pretraining, estimate_resnet_ms(pretraining))[1]), five_shot]


def estimate_resnet_ms(row: Row) -> float:
    """Return the milliseconds of one ResNet-12 update on the batch of `row`."""
    settings = row.resolve_settings()
    image_count = settings["tasks"] * settings["ways"] * (settings["training_shots"] + settings["queries"])
    return RESNET_IMAGE_MS * image_count


def create_timed_rows() -> TimedRows:
    mini, cub = (
        get_published_rows("2", method="ABPML", dataset=name) for name in ("miniImageNet", "CUB-200-2011")
    )
    omniglot = get_published_rows("1", method="ABPML", dataset="Omniglot")
    unpublished = [replace(row, published="") for row in mini]
    resnet = Row("", "joint-prototypes", "mini-imagenet", settings={"encoder": "resnet12"})
    controls = [
        row
        for name in ("miniImageNet", "CUB-200-2011")
        for row in get_published_rows("2", method="ProtoNet", dataset=name)
    ]
    return [
        *create_recipe_rows(SUBJECT, mini, CONV4_BATCH_MS),
        *create_abpml_rows("miniImageNet", "query"),
        *create_abpml_rows("miniImageNet", "support"),
        *create_recipe_rows(
            "joint-prototypes, ResNet-12", unpublished, estimate_resnet_ms(resnet), **resnet.settings
        ),
        *create_maml_rows("query"),
        *create_maml_rows("support"),
        *create_mtl_rows(),
        *create_recipe_rows(SUBJECT, cub, CONV4_BATCH_MS),
        *create_abpml_rows("CUB-200-2011", "query"),
        *create_abpml_rows("CUB-200-2011", "support"),
        *(add_estimate(row, CONV4_BATCH_MS) for row in controls),
        *create_recipe_rows(SUBJECT, omniglot, CONV4_BATCH_MS),
        *(add_estimate(row, ABPML_OMNIGLOT_MS) for row in omniglot),
        *create_abpml_rows("miniImageNet", "query", is_full_budget=True),
        *create_abpml_rows("miniImageNet", "episode"),
    ]


def format_result(result: dict) -> str:
    """Format the accuracy and ECE of `result`, and any paired gain over its base learner."""
    gain = tables.percent(result.get("over_base"), result.get("over_base_ci95"), "+")
    return tables.accuracy_and_ece(result) + (gain and f", gain {gain}")


ROWS, MINUTES = map(list, zip(*create_timed_rows(), strict=True))
EXPERIMENT = Experiment("headline", __doc__, ROWS, SUBJECT, measured=format_result, budget="paper")


@click.command(
    cls=Script,
    help=__doc__,
    params=experiment_options(),
    context_settings={"default_map": {"budget": "paper"}},
)
@click.option(
    "--minutes",
    type=click.FloatRange(MINUTES[0]),
    help="Run only the first rows, up to this total of estimated GPU minutes.  [default: all rows]",
)
@click.option("--plan", is_flag=True, help="Print each row's estimated GPU minutes, and exit. Needs no data.")
def main(minutes: float | None, plan: bool, **options) -> None:
    totals = [total for total in accumulate(MINUTES) if minutes is None or total <= minutes]
    rows = ROWS[: len(totals)]
    if plan:
        cells = [
            [row.label, row.column, f"{row_minutes:.1f}", f"{total:.1f}"]
            for row, row_minutes, total in zip(rows, MINUTES, totals, strict=False)
        ]
        return click.echo(tables.Table(["", "Test", "GPU minutes", "Total"], cells, 2).plain())
    if options["budget"] != "smoke":
        options["episodes"] = options["episodes"] or EPISODE_COUNT
    replace(EXPERIMENT, rows=rows).conduct(**options)


if __name__ == "__main__":
    main()
