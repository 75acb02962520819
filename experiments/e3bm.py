"""Compare E³BM with its base learner (host) and its λ = 0 ablation (twin), with paired intervals.

All rows of a base learner share their initial weights, episodes and budget. The first λ and hyperprior
learning rate are the published ones. Select among the larger ones with --split val.
"""

from dataclasses import replace

import click

from ppl_meta.studies import Experiment, Row, Script, budget_option, experiment_options, tables

HOSTS = ["maml", "mtl", "sib", "abpml"]
SCALES = [(1e-4, 1e-6), (0.01, 1e-4), (0.1, 1e-3)]
"""Pairs of λ and the hyperprior's meta learning rate."""
ENCODERS = {"mtl": "resnet12", "sib": "wrn-28-10"}
MATCHED_STEPS = {"maml": {"inner": {"test_steps": 5}}, "e3bm-maml": {"inner": {"rate": 0.05}}}

_SMALL_IMAGES = {
    "image_size": 32,
    "image_resize": 36,
    "validation_episodes": 200,
    "validation_queries": 5,
    "queries": 5,
}
_NARROW_ENCODER = {"encoder": {"name": "resnet12", "width": 160}}
CPU_BUDGET = {
    "pretrain": _SMALL_IMAGES
    | _NARROW_ENCODER
    | {"queries": 1, "iterations": 600, "validate_every": 200, "schedule": "cosine"},
    "maml": _SMALL_IMAGES | {"image_resize": 32, "iterations": 300, "validate_every": 300, "tasks": 2},
    "mtl": _SMALL_IMAGES | _NARROW_ENCODER | {"iterations": 100, "validate_every": 100},
    "sib": _SMALL_IMAGES
    | _NARROW_ENCODER
    | {"iterations": 1000, "validate_every": 500, "queries": 15, "validation_queries": 15},
    "abpml": _SMALL_IMAGES
    | {
        "iterations": 100,
        "validate_every": 100,
        "tasks": 2,
        "augment": False,
        "encoder": "4conv",
        "normalisation": "pooled",
        "inner": {"steps": 3, "damping": 0},  # E³BM's published rule
    },
}


def create_rows(host: str, dataset: str, shots: int, is_cpu_budget: bool) -> list[Row]:
    """Create the row of the base learner `host`, then a λ = 0 row and an E³BM row for each of `SCALES`."""

    def create_row(label: str, method: str, settings: dict, **against: str) -> Row:
        settings |= MATCHED_STEPS.get(method, {}) | ({"encoder": ENCODERS[host]} if host in ENCODERS else {})
        row = Row(label, method, dataset, shots=shots, settings=settings, against=against)
        if is_cpu_budget:
            return replace(row.changed(**CPU_BUDGET[host]), pretraining=CPU_BUDGET["pretrain"])
        return row

    def create_e3bm_row(scale: float, rate: float, **against: str) -> Row:
        settings = {"hyperprior": {"rate_scale": scale, "vote_scale": scale}, "hyperprior_rate": rate}
        label = f"{host}, λ = {scale:g}, rate {rate:g}"
        return create_row(label, f"e3bm-{host}", settings, host=host, **against)

    rows = [create_row(host, host, {})]
    for scale, rate in SCALES:
        ablation = create_e3bm_row(0, rate)
        rows += [ablation, create_e3bm_row(scale, rate, twin=ablation.label)]
    return rows


def build_table(results: list[dict]) -> tables.Table:
    """Build a table of `results` with columns for the paired differences and the NLL."""

    def format_row(result: dict) -> list:
        gains = (tables.percent(result.get(key), result.get(f"{key}_ci95"), "+") for key in GAIN_COLUMNS)
        nll = "" if result.get("not_run") else f"{result['nll']:.3f}"
        return [result["label"], result["column"], tables.ours(result), *gains, nll]

    return tables.Table(
        ["", "Test", "Accuracy, %", *GAIN_COLUMNS.values(), "NLL"], list(map(format_row, results))
    )


GAIN_COLUMNS = {"over_host": "Over the host", "over_twin": "Over the twin"}
ROWS = [row for host in HOSTS for row in create_rows(host, "fc100", 1, is_cpu_budget=False)]
EXPERIMENT = Experiment("e3bm", __doc__, ROWS, ROWS[2].label, layout=build_table)


@click.command(cls=Script, help=__doc__, params=experiment_options("budget", "dataset", "shots"))
@click.option(
    "--host", "hosts", type=click.Choice(HOSTS), multiple=True, required=True, help="The base learner."
)
@click.option("--dataset", default="fc100", show_default=True)
@click.option("--shots", default=1, show_default=True)
@budget_option("paper", help="cpu uses small networks, small images and few updates.")
@click.option("--iterations", type=int, help="Override the budget's number of updates in every run.")
def main(hosts: tuple[str, ...], dataset: str, shots: int, iterations: int | None, **options) -> None:
    is_cpu_budget = options["budget"] == "cpu"
    rows = [row for host in dict.fromkeys(hosts) for row in create_rows(host, dataset, shots, is_cpu_budget)]
    options["changes"] += (f"iterations={iterations}",) * (iterations is not None)
    replace(EXPERIMENT, rows=rows, subject=rows[2].label).conduct(**options)


if __name__ == "__main__":
    main()
