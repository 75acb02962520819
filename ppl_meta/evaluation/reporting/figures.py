"""Figure export, and the plot of scores with their intervals."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ppl_meta.evaluation.reporting.table import normalize_text
from ppl_meta.utils.atomic_io import write_atomically

FIGURE_SUFFIXES = ".pdf", ".png"
_MARKERS = "osD^vP"
_MAX_LABEL_LENGTH = 40


class Panel(NamedTuple):
    """A subplot: the keys of a score and of its 95% half-width, a scale factor and an axis label."""

    key: str
    interval_key: str
    scale: float
    axis_label: str


def export_figure(figure: Figure, file: Path | BinaryIO, kind: str) -> None:
    """Write `figure` to `file` in the format `kind`, such as "png" or "pdf"."""
    # Embed TrueType fonts, because many publishers reject the default Type 3 fonts.
    with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables also contain the labels
        figure.savefig(file, format=kind, dpi=200)


def save_figure(figure: Figure, stem: Path) -> None:
    """Write `figure` atomically to the path `stem` with the suffixes .pdf and .png."""
    for suffix in FIGURE_SUFFIXES:
        with write_atomically(stem.with_suffix(suffix)) as temporary_path:
            export_figure(figure, temporary_path, suffix[1:])


def escape_mathtext(text: str) -> str:
    """Escape the dollar signs in `text`, so that Matplotlib does not parse it as math."""
    return text.replace("$", r"\$")


def _format_tick_label(label: str) -> str:
    text = normalize_text(label)
    return escape_mathtext(
        text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:12]}…{text[13 - _MAX_LABEL_LENGTH :]}"
    )


def plot_scores(
    labels: Sequence[str], series: Mapping[str, Sequence[Mapping[str, Any]]], panels: Sequence[Panel]
) -> Figure:
    """Plot scores with their 95% intervals, with a subplot per score and a row per label.

    Args:
        labels: The labels of the rows.
        series: Maps a legend entry to a record for each label. The legend omits the entry "".
        panels: The scores. None is not drawn, and a key that ends in "_difference" gets a line at 0.
    """
    height = 0.8 + 0.3 * any(series) + len(labels) * (0.1 + 0.12 * len(series))
    figure = Figure((7.5, height), layout="constrained")
    (subplots,) = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, (key, interval_key, scale, axis_label) in zip(subplots, panels, strict=True):
        for series_index, (name, records) in enumerate(series.items()):
            offset = 0.7 * ((series_index + 0.5) / len(series) - 0.5)
            points = [
                (scale * record[key], index + offset, scale * record[interval_key])
                for index, record in enumerate(records)
                if record[key] is not None
            ]
            x, y, ci95 = zip(*points, strict=True)
            marker = _MARKERS[series_index % len(_MARKERS)]
            axes.errorbar(x, y, xerr=ci95, fmt=marker, markersize=3.5, linewidth=1, label=name)
        if key.endswith("_difference"):
            axes.axvline(0, color="0.3", linewidth=0.8, zorder=1)
        elif key in ("nll", "ece"):
            axes.set_xlim(left=max(0, axes.get_xlim()[0]))
        axes.set_xlabel(axis_label, fontsize=8)
        axes.tick_params(labelsize=8, left=False)
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    subplots[0].set_yticks(range(len(labels)), list(map(_format_tick_label, labels)))
    subplots[0].set_ylim(len(labels) - 0.5, -0.5)
    if any(series):
        handles = subplots[0].get_legend_handles_labels()
        figure.legend(
            *handles, loc="outside lower center", ncols=min(6, len(series)), frameon=False, fontsize=8
        )
    return figure
