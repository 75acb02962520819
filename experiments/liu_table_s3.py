"""Liu et al. 2020, Table S3: parameter counts, and minutes for 10,000 updates (published on a V100)."""

from matplotlib.figure import Figure

from ppl_meta.studies import Experiment, Row, plots

UPDATES = 10_000
PUBLISHED = [
    ("MTL", "mtl", "resnet25", "4,321k, 73.3 min"),
    ("MTL+E³BM", "e3bm-mtl", "resnet25", "4,351k, 77.6 min"),
    ("SIB", "sib", "wrn-28-10", "36,475k, 325.0 min"),
    ("SIB+E³BM", "e3bm-sib", "wrn-28-10", "36,490k, 331.8 min"),
    ("ProtoNet", "protonet", "resnet12", "12,424k, 35.2 min"),
    ("MatchingNet", "matchingnet", "resnet12", "12,424k, 37.3 min"),
    ("ProtoNet", "protonet", "resnet25", "36,579k, 70.5 min"),
    ("ProtoNet", "protonet", "wrn-28-10", "36,482k, 350.1 min"),
]
ROWS = [
    Row(
        f"{name}, {encoder}",
        method,
        "mini-imagenet",
        settings={"encoder": encoder, "iterations": UPDATES},
        published=value,
    )
    for name, method, encoder, value in PUBLISHED
]


def estimate_minutes(result: dict) -> float:
    """Extrapolate the training time of `result` to `UPDATES` updates."""
    return result["seconds"] / 60 * UPDATES / result["updates"]


def format_cost(result: dict) -> str:
    trained, total = (f"{result[key] / 1000:,.0f}k" for key in ("trained_parameters", "parameters"))
    return f"{trained} trained of {total}, {estimate_minutes(result):.1f} min"


def plot_training_times(figure: Figure, results: list[dict]) -> None:
    axes = figure.subplots()
    axes.barh(
        [plots.plain(result["label"]) for result in results],
        list(map(estimate_minutes, results)),
        color=plots.MEASURED_COLOR,
        label="measured",
    )
    published_results = [result for result in results if result["published"]]
    published_minutes = [float(result["published"].split()[1]) for result in published_results]
    axes.plot(
        published_minutes,
        [result["label"] for result in published_results],
        "D",
        color=plots.PUBLISHED_COLOR,
        label="published, V100",
    )
    axes.set_xlabel(f"Minutes for {UPDATES:,} updates")
    axes.invert_yaxis()
    axes.legend(frameon=False)


EXPERIMENT = Experiment("liu_table_s3", __doc__, ROWS, "MTL+E³BM, resnet25", plot_training_times, format_cost)

if __name__ == "__main__":
    EXPERIMENT.main()
