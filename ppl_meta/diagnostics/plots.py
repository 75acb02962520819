"""The report's figures. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy import stats

from ppl_meta.diagnostics.arviz_calls import get_pareto_k_limit
from ppl_meta.diagnostics.findings import Finding
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from ppl_meta.errors import InputError

BLUE, ORANGE, GRAY = "#2166ac", "#d6600d", "#777777"
MAX_PLOTTED_CLASSES, _MARKERS = 10, "os^vDP<>X*"
_MAX_LABEL_LENGTH, _RANK_BIN_COUNT = 60, 10
_REFERENCE_LINE_STYLE: dict[str, Any] = {"color": GRAY, "linestyle": "--", "linewidth": 1}


def _prepare_axes(ax: Axes | None, *findings: Finding, **labels: Any) -> Axes:
    for finding in findings:
        if not finding:
            raise InputError(f"There is nothing to plot. {finding.not_applicable}")
    ax = ax or Figure(figsize=(4.6, 3.4), layout="constrained").subplots()
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(**labels)
    return ax


def plot_training(
    history: Sequence[Mapping[str, Any]], metric: str = "accuracy", ax: Axes | None = None
) -> Axes:
    """Plot a training and a validation metric against the number of updates.

    Args:
        history: A run's `history`.
        metric: "accuracy" or "loss".
        ax: The axes to draw on. Defaults to a new figure.
    """
    ax = _prepare_axes(ax, xlabel="Updates", ylabel=metric.capitalize())
    validation_key = "val_accuracy" if metric == "accuracy" else "val_nll"
    names = {"accuracy": ("Training", "Validation"), "loss": ("Training objective", "Validation NLL")}[metric]
    for key, name, color, marker in zip((metric, validation_key), names, (BLUE, ORANGE), ".o", strict=True):
        records = [record for record in history if record.get(key) is not None]
        ax.plot(
            [record["iteration"] for record in records],
            [record[key] for record in records],
            marker=marker,
            color=color,
            label=name,
        )
    if metric == "accuracy":
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(frameon=False)
    return ax


_SCHEDULE_AXIS_LABELS = {"rates": "Rate α", "votes": "Vote v"}


def plot_schedule(check: Finding, name: str = "rates", ax: Axes | None = None) -> Axes:
    """Plot a hyperprior's mean rates or votes at each inner step, with their 90% range over episodes.

    Args:
        check: The finding "schedule" among a `Diagnosis`'s `conditions`.
        name: "rates" or "votes".
        ax: The axes to draw on. Defaults to a new figure.
    """
    ax = _prepare_axes(ax, check, xlabel="Inner step", ylabel=_SCHEDULE_AXIS_LABELS[name])
    values = check.arrays[name].numpy()
    steps = np.arange(1, values.shape[1] + 1)
    low, high = np.quantile(values, [0.05, 0.95], axis=0)
    ax.fill_between(steps, low, high, color=BLUE, alpha=0.25, linewidth=0, label="90% of episodes")
    ax.plot(steps, values.mean(0), color=BLUE, marker=".", label="Mean")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return ax


def plot_schedule_history(
    history: Sequence[Mapping[str, Any]], name: str = "rates", ax: Axes | None = None
) -> Axes:
    """Plot a hyperprior's rates or votes during training, for up to five steps, ± one standard deviation.

    Args:
        history: A run's `history`.
        name: "rates" or "votes".
        ax: The axes to draw on. Defaults to a new figure.
    """
    ax = _prepare_axes(ax, xlabel="Updates", ylabel=_SCHEDULE_AXIS_LABELS[name])
    records = [record for record in history if name in record]
    updates, means, stds = (
        np.array([record[key] for record in records]) for key in ("iteration", name, f"{name}_sd")
    )
    for step in np.unique(np.linspace(0, means.shape[1] - 1, 5).round().astype(int)) if records else ():
        ax.errorbar(updates, means[:, step], stds[:, step], marker=".", capsize=2, label=f"Step {step + 1}")
    ax.legend(frameon=False, fontsize=8)
    return ax


def plot_reliability(checks: Mapping[str, Finding], ax: Axes | None = None) -> Axes:
    """Plot a reliability diagram: accuracy against confidence, with marker areas that show the bin counts.

    Args:
        checks: Results of `calibration_check`, by legend label.
        ax: The axes to draw on. Defaults to a new figure.
    """
    ax = _prepare_axes(
        ax, *checks.values(), xlabel="Confidence", ylabel="Accuracy", xlim=(0, 1.04), ylim=(0, 1.04)
    )
    ax.plot([0, 1], [0, 1], **_REFERENCE_LINE_STYLE)
    for name, check in checks.items():
        count = check.arrays["count"]
        x, y = ((check.arrays[key] / count)[count > 0].numpy() for key in ("confidence", "hits"))
        is_populated = (count[count > 0] >= 10).numpy()  # smaller bins are too noisy to connect
        (line,) = ax.plot(
            x[is_populated], y[is_populated], linewidth=1, label=f"{name}: ECE {check['ece']['value']:.3f}"
        )
        ax.scatter(
            x, y, (4 + 160 * count[count > 0] / count.sum()).numpy(), color=line.get_color(), alpha=0.7
        )
    ax.legend(frameon=False, loc="upper left")
    return ax


def plot_risk_coverage(checks: Mapping[str, Finding], ax: Axes | None = None) -> Axes:
    """Plot the error rate among the most confident queries against the fraction of queries retained.

    Args:
        checks: Results of `risk_coverage`, by legend label.
        ax: The axes to draw on. Defaults to a new figure.
    """
    ax = _prepare_axes(
        ax,
        *checks.values(),
        xlabel="Fraction of queries retained, most confident first",
        ylabel="Error rate among them",
    )
    for name, check in checks.items():
        risk = check.arrays["risk"].numpy()
        coverage = np.linspace(0.02, 1, 200)  # the first few are too noisy to show
        ax.plot(coverage, risk[np.ceil(coverage * len(risk)).astype(int) - 1], label=name)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    ax.legend(frameon=False)
    return ax


def plot_uncertainty(split: Finding, ax: Axes | None = None) -> Axes:
    """Plot each query's model uncertainty against its data uncertainty, colored by correctness.

    Args:
        split: The result of `uncertainty_split`.
        ax: The axes to draw on. Defaults to a new figure.
    """
    ax = _prepare_axes(
        ax, split, xlabel="Aleatoric (data) entropy, nats", ylabel="Epistemic (model) entropy, nats"
    )
    data, model, is_correct = (
        split.arrays[key].flatten()[:4000].numpy() for key in ("data", "model", "correct")
    )
    for mask, name, color, alpha in (
        (is_correct, "Correct", BLUE, 0.25),
        (~is_correct, "Incorrect", ORANGE, 0.8),
    ):
        ax.scatter(data[mask], model[mask], 6, color=color, alpha=alpha, linewidths=0, label=name)
    ax.legend(frameon=False, markerscale=3)
    return ax


def plot_pareto_k(check: Finding, ax: Axes | None = None) -> Axes:
    """Plot the Pareto k of the importance ratios by task and by class. An exact guide has no k to plot.

    Args:
        check: The result of `importance_check`.
        ax: The axes to draw on. Defaults to a new figure.
    """
    if check and check["exact"]:
        raise InputError(
            "There is nothing to plot. The guide is exact, so its importance ratios are constant."
        )
    ax = _prepare_axes(ax, check, xlabel="Pareto k")
    rows = {"Tasks": check.arrays["pareto_k"], "Classes": check.arrays.get("class_pareto_k")}
    k_by_row = {name: values.numpy() for name, values in rows.items() if values is not None}
    for row, values in enumerate(k_by_row.values()):
        ax.scatter(values, row + np.linspace(-0.2, 0.2, len(values)), 18, color=BLUE, alpha=0.7)
    limit = get_pareto_k_limit(check["draws"])
    ax.axvline(limit, label=f"Reliable below {limit:.2f}", **_REFERENCE_LINE_STYLE)
    ax.set(yticks=range(len(k_by_row)), yticklabels=list(k_by_row), ylim=(-0.5, len(k_by_row) - 0.3))
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def plot_inner_objective(check: Finding, ax: Axes | None = None) -> Axes:
    """Plot each task's ELBO against the inner step, and the mean over tasks.

    Args:
        check: The result of `inner_objective`.
        ax: The axes to draw on. Defaults to a new figure.
    """
    ax = _prepare_axes(ax, check, xlabel="Inner steps taken", ylabel="ELBO per image, nats")
    ax.plot(check.arrays["elbo"].T.numpy(), color=GRAY, alpha=0.3, linewidth=1)
    ax.plot(check["elbo"], color=BLUE, marker="o", label="Mean over tasks")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return ax


def _add_legend(ax: Axes, handles: Sequence[Any], names: Sequence[object], **legend_options: Any) -> None:
    """Add a legend with literal `names`. Matplotlib would parse `$` as math, and hide a leading `_`."""
    legend = ax.legend(handles, ["name"] * len(handles), frameon=False, fontsize=8, **legend_options)
    for text, name in zip(legend.get_texts(), map(str, names), strict=True):
        half = _MAX_LABEL_LENGTH // 2
        text.set(
            text=name if len(name) <= _MAX_LABEL_LENGTH else f"{name[:half]}…{name[-half:]}", parse_math=False
        )


def plot_contraction(check: Finding, ax: Axes | None = None) -> Axes:
    """Plot each latent's posterior contraction against the number of shots.

    Args:
        check: The result of `contraction`.
        ax: The axes to draw on. Defaults to a new figure.
    """
    ax = _prepare_axes(ax, check, xlabel="Shots", ylabel="1 − posterior / prior variance")
    latents = check["latents"]
    _add_legend(
        ax, [ax.plot(check["shots"], values, marker="o")[0] for values in latents.values()], list(latents)
    )
    ax.set(xticks=check["shots"], ylim=(min(0, *map(min, latents.values())) - 0.02, 1.02))
    return ax


def plot_ranks(check: Finding, ax: Axes | None = None) -> Axes:
    """Plot the SBC rank histograms of each latent and of the joint density.

    Args:
        check: The result of `simulation_based_calibration`.
        ax: The axes to draw on. Defaults to a new figure.
    """
    ax = _prepare_axes(
        ax, check, xlabel="Rank of the true value among the guide's draws", ylabel="Frequency ÷ expected"
    )
    histograms = {name: check.arrays[f"histogram of {name}"] for name in check["latents"]}
    styles = [{"linewidth": 1.5}] * len(histograms) + [{"color": "black", "linewidth": 1}]
    histograms["Joint density"] = check.arrays["joint histogram"]
    simulations, edges = (
        check["simulations"],
        np.linspace(0, len(check.arrays["histogram"]), _RANK_BIN_COUNT + 1),
    )
    low, high = (
        np.array(stats.binom.interval(0.99, simulations, 1 / _RANK_BIN_COUNT)) * _RANK_BIN_COUNT / simulations
    )
    band = ax.axhspan(low, high, color=GRAY, alpha=0.15, linewidth=0)
    lines = [
        ax.stairs(
            _RANK_BIN_COUNT * values.view(_RANK_BIN_COUNT, -1).sum(1).numpy(), edges, baseline=None, **style
        )
        for values, style in zip(histograms.values(), styles, strict=True)
    ]
    ax.set_ylim(0, 1.3 * ax.get_ylim()[1])
    _add_legend(ax, [*lines, band], [*histograms, "99% band, one value"], ncols=2, loc="upper center")
    return ax


def plot_predictive(check: Finding, ax: Axes | None = None) -> Axes:
    """Plot each observed statistic and its replicates' 99% range, relative to the replicates' median.

    Args:
        check: The result of `predictive_check`.
        ax: The axes to draw on. Defaults to a new figure.
    """
    ax = _prepare_axes(ax, check, xlabel="Ratio to the replicates' median")
    statistics = check["statistics"]
    for row, statistic in enumerate(statistics.values()):
        low, high, observed = (
            max(statistic[key], 1e-9) / max(statistic["expected"], 1e-9)
            for key in ("low", "high", "observed")
        )
        (range_line,) = ax.plot([low, high], [row, row], color=GRAY, linewidth=7, alpha=0.5)
        (observed_marker,) = ax.plot(observed, row, "o", color=BLUE)
    ax.axvline(1, **_REFERENCE_LINE_STYLE)
    ax.set(
        yticks=range(len(statistics)), yticklabels=[name.capitalize() for name in statistics], xscale="log"
    )
    max_ratio = max(2.0, *(limit**sign for limit, sign in zip(ax.get_xlim(), (-1, 1), strict=True)))
    ticks = round(max_ratio) ** np.array([-1.0, 0, 1])
    ax.set(xlim=(1 / (1.3 * max_ratio), 1.3 * max_ratio), ylim=(len(statistics) - 0.5, -0.5))
    ax.set_xticks(ticks, [f"1/{ticks[2]:g}", "1", f"{ticks[2]:g}"])
    ax.minorticks_off()
    _add_legend(
        ax,
        [observed_marker, range_line],
        ["Observed", "99% of replicates"],
        ncols=2,
        loc="lower right",
        bbox_to_anchor=(1, 1),
    )
    return ax


def plot_unequal_shots(check: Finding, ax: Axes | None = None) -> Axes:
    """Plot a small class's recall in balanced and in imbalanced episodes.

    Args:
        check: The result of `unequal_shots_check`.
        ax: The axes to draw on. Defaults to a new figure.
    """
    ax = _prepare_axes(ax, check, xlabel="Images of the small class", ylabel="Recall of the small class")
    rows, imbalanced_label = check["by_shots"], f"Other classes have {check['large']}"
    lines = {
        "among_equals": ("Balanced classes", GRAY, "-"),
        "beside_large": (imbalanced_label, BLUE, "-"),
        "beside_large_raw": (f"{imbalanced_label}, published rule", ORANGE, ":"),
    }
    if all(row["beside_large_raw"] == row["beside_large"] for row in rows):
        del lines["beside_large_raw"]
    for key, (name, color, style) in lines.items():
        value, low, high = (np.array([row[key][end] for row in rows]) for end in ("value", "low", "high"))
        errors = np.abs([value - low, high - value])
        ax.errorbar(
            [row["shots"] for row in rows], value, errors, fmt="o" + style, color=color, capsize=2, label=name
        )
    ax.set(xticks=[row["shots"] for row in rows])
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(frameon=False, fontsize=8)
    return ax


def plot_nuts(check: Finding, ax: Axes | None = None) -> Axes:
    """Plot the guide's scale ratio against its mean error, relative to NUTS. An exact guide is at (0, 1).

    Args:
        check: The result of `nuts_check`.
        ax: The axes to draw on. Defaults to a new figure.
    """
    ax = _prepare_axes(
        ax, check, xlabel="Guide median − NUTS median, in posterior sd", ylabel="Guide scale ÷ NUTS scale"
    )
    points = []
    for name in check["latents"]:
        errors, ratios = (check.arrays[f"{key} of {name}"].numpy() for key in ("errors", "ratios"))
        size, alpha = (8, 0.5) if len(errors) > 20 else (36, 1.0)
        points.append(ax.scatter(errors, ratios, size, alpha=alpha, linewidths=0))
    _add_legend(ax, points, list(check["latents"]))
    ax.axhline(1, **_REFERENCE_LINE_STYLE)
    ax.axvline(0, **_REFERENCE_LINE_STYLE)
    ax.update_datalim([(-1, 0.5), (1, 1.5)])
    ax.autoscale_view()
    ax.xaxis.set_major_locator(MaxNLocator(5))
    return ax


def plot_sensitivity(check: Finding, ax: Axes | None = None) -> Axes:
    """Plot each latent's power-scaling sensitivity to the prior and the likelihood, with its noise level.

    Args:
        check: The result of `prior_sensitivity`.
        ax: The axes to draw on. Defaults to a new figure.
    """
    ax = _prepare_axes(ax, check, xlabel="Power-scaling sensitivity")
    latents, prior_names, bars = check["latents"], check["scaled_priors"], []
    components = zip(
        *([*latent["priors"].values(), latent["likelihood"]] for latent in latents.values()), strict=True
    )
    colors = [*matplotlib.colormaps["Oranges"](np.linspace(0.75, 0.35, len(prior_names))), BLUE]
    for index, (estimates, color) in enumerate(zip(components, colors, strict=True)):
        height = 0.7 / len(colors)
        rows = np.arange(len(latents)) - 0.35 + (index + 0.5) * height
        bars.append(ax.barh(rows, [estimate["value"] for estimate in estimates], height, color=color))
        noise = [estimate["noise"] for estimate in estimates]
        noise_markers = ax.scatter(noise, rows, 60, "black", marker="|", zorder=3)
    threshold_line = ax.axvline(check["threshold"], **_REFERENCE_LINE_STYLE)
    ax.set_yticks(range(len(latents)), list(latents), parse_math=False)
    ax.set(ylim=(len(latents) - 0.4, -0.6), xlim=(0, 1.05 * ax.get_xlim()[1]))
    names = [*(f"Prior of {name}" for name in prior_names), "Likelihood", "Monte Carlo noise", "Threshold"]
    _add_legend(
        ax, [*bars, noise_markers, threshold_line], names, ncols=2, loc="lower right", bbox_to_anchor=(1, 1)
    )
    return ax


def plot_prototypes(
    tasks: FrozenTasks, classes: Sequence[object], task: int = 0, ax: Axes | None = None
) -> Axes:
    """Plot support embeddings and any prototypes' 95% ellipses, in the class means' first two PCA axes.

    Args:
        tasks: A batch of adapted tasks.
        classes: The class names. The first ten are drawn.
        task: The index of the task to draw.
        ax: The axes to draw on. Defaults to a new figure.
    """
    ax = _prepare_axes(ax, xlabel="First principal direction", ylabel="Second principal direction")
    tasks, names = tasks.only(torch.tensor([task])), classes[:MAX_PLOTTED_CLASSES]
    draws, support = tasks.prototypes(500), tasks.support
    centers = (support.class_mean(support.loc) if draws is None else draws.mean(0))[0, :MAX_PLOTTED_CLASSES]
    origin = centers.mean(0)
    directions = torch.linalg.svd(centers - origin, full_matrices=False).Vh[:2].T
    projection, handles = torch.nn.functional.pad(directions, (0, 2 - directions.shape[1])), []
    for index in range(len(names)):
        color = matplotlib.colormaps["tab10"](index)
        images = ((support.loc[0, index, support.mask[0, index]] - origin) @ projection).numpy()
        handles.append(ax.scatter(images[:, 0], images[:, 1], 18, color=color, marker=_MARKERS[index]))
        if draws is not None:
            ax.add_patch(
                _create_credible_ellipse(((draws[:, 0, index] - origin) @ projection).numpy(), color)
            )
    ax.set_aspect("equal", adjustable="datalim")
    ax.margins(0.1)
    # Below the axes, because labels next to overlapping classes would overlap too.
    column_count = max(1, min(5, _MAX_LABEL_LENGTH // (6 + max(len(str(name)) for name in names))))
    _add_legend(
        ax, handles, names, ncols=column_count, loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4.5
    )
    return ax


def _create_credible_ellipse(points: np.ndarray, color: tuple[float, ...]) -> Ellipse:
    variances, axes = np.linalg.eigh(np.cov(points.T))
    height, width = 2 * np.sqrt(stats.chi2.ppf(0.95, 2) * variances.clip(0))
    angle = np.degrees(np.arctan2(axes[1, 1], axes[0, 1]))
    return Ellipse(
        tuple(points.mean(0)), width, height, angle=angle, facecolor=(*color[:3], 0.15), edgecolor=color
    )
