"""Figures for experiments. A result is a dictionary with the keys in `tables.COLUMNS`."""

import math
from collections.abc import Callable

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ppl_meta.evaluation.reporting.figures import escape_mathtext as plain
from ppl_meta.evaluation.reporting.figures import export_figure as export
from ppl_meta.evaluation.reporting.figures import save_figure as save
from ppl_meta.studies.tables import distinct

__all__ = ["curves", "dots", "export", "panels", "plain", "reliability_diagrams", "save", "validations"]

MEASURED_COLOR, PUBLISHED_COLOR = "#1f6fb2", "#c2571a"


def panels(
    figure: Figure, results: list[dict], key: Callable[[dict], str], height: float = 3.2
) -> list[tuple[Axes, list]]:
    """Group `results`, and add a subplot for each group in a grid of up to two columns.

    Args:
        figure: An empty figure, which is resized to fit the grid.
        results: The results to group.
        key: Returns the group of a result, which is also the title of its subplot.
        height: The height of a subplot in inches.

    Returns:
        The axes and the results of each group.
    """
    titles = list(dict.fromkeys(map(key, results)))
    column_count = min(len(titles), 2)
    row_count = math.ceil(len(titles) / column_count)
    figure.set_size_inches(1 + 5 * column_count, 0.5 + height * row_count)
    return [
        (
            figure.add_subplot(row_count, column_count, index, title=plain(title)),
            [result for result in results if key(result) == title],
        )
        for index, title in enumerate(titles, 1)
    ]


def _parse_published_values(results: list[dict], positions: list) -> list[tuple]:
    """Return the positions, accuracies and 95% half-widths of the published `results`, or [] if none is."""
    points = [
        (position, float(accuracy), float(ci95 or 0))
        for position, result in zip(positions, results, strict=True)
        for accuracy, _, ci95 in [(result["published"] or "").partition(" ± ")]
        if accuracy
    ]
    return list(zip(*points, strict=True))


def _get_percentages(results: list[dict], key: str) -> list[float]:
    return [100 * result[key] for result in results]


def dots(figure: Figure, results: list[dict]) -> None:
    """Plot the measured and published accuracies of `results` on `figure`, with a subplot per column."""
    height = 1.3 + 0.26 * len(distinct(results, "label"))
    for axes, group in panels(figure, results, lambda result: result["column"], height):
        positions = list(range(len(group)))
        axes.errorbar(
            _get_percentages(group, "accuracy"),
            positions,
            xerr=_get_percentages(group, "ci95"),
            fmt="o",
            color=MEASURED_COLOR,
            label="measured",
        )
        if published := _parse_published_values(group, positions):
            y, x, ci95 = published
            axes.errorbar(x, y, xerr=ci95, fmt="D", color=PUBLISHED_COLOR, mfc="none", label="published")
        axes.set_yticks(positions, [plain(result["label"]) for result in group])
        axes.set(xlabel="Accuracy, %", ylim=(len(group) - 0.5, -0.5))
        axes.grid(alpha=0.3)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )


def curves(axes: Axes, results: list[dict], along: str) -> None:
    """Plot an accuracy curve for each label, with a dashed curve for its published values.

    Args:
        axes: The axes to plot on.
        results: The measured results.
        along: The key on the x-axis: "ways" or "shots".
    """
    for label in distinct(results, "label"):
        group = sorted(
            (result for result in results if result["label"] == label), key=lambda result: result[along]
        )
        positions = [result[along] for result in group]
        error_bars = axes.errorbar(
            positions,
            _get_percentages(group, "accuracy"),
            _get_percentages(group, "ci95"),
            fmt="o-",
            label=plain(label),
        )
        if published := _parse_published_values(group, positions):
            axes.plot(
                *published[:2], "--", color=error_bars[0].get_color(), label=f"{plain(label)}, published"
            )
    axes.set(xlabel=f"{along.title()} at test time", ylabel="Accuracy, %")
    axes.legend(frameon=False, fontsize="small")


def reliability_diagrams(figure: Figure, results: list[dict]) -> None:
    """Plot a reliability diagram on `figure` for each of `results`."""
    # Deferred, because importing the diagnostics imports ArviZ.
    from ppl_meta.diagnostics.findings import Finding
    from ppl_meta.diagnostics.plots import plot_reliability

    for axes, (result,) in panels(figure, results, "{0[label]}, {0[column]}".format, 4):
        bins = dict(zip(("count", "confidence", "hits"), torch.tensor(result["bins"]), strict=True))
        plot_reliability({f"MCE {result['mce']:.3f}": Finding({"ece": {"value": result["ece"]}}, bins)}, axes)


def validations(result: dict) -> list[dict]:
    """Return the records in the training history of `result` that have validation scores."""
    return [record for record in result["history"] if "val_accuracy" in record]
