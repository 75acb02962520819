"""Renders a diagnosis as one self-contained HTML page."""

import base64
import io
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import jinja2
from matplotlib.axes import Axes
from PIL import Image
from torch import Tensor

from ppl_meta.diagnostics import plots
from ppl_meta.diagnostics.findings import Finding
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from ppl_meta.diagnostics.predictions import CLEAN_CONDITION
from ppl_meta.learners.base.posterior import Posterior
from ppl_meta.training.run import Run
from ppl_meta.training.run_directory import RunConfig

Findings = Mapping[str, Finding]


def _encode_png_data_url(save: Any) -> str:
    buffer = io.BytesIO()
    save(buffer, format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _encode_figure_url(ax: Axes) -> str:
    with warnings.catch_warnings():  # the page also lists the class names as text
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return _encode_png_data_url(partial(ax.figure.savefig, dpi=150))  # type: ignore[union-attr]


def _encode_image_url(image: Tensor) -> str:
    pixels = (255 * image.expand(3, -1, -1)).round().byte().permute(1, 2, 0).contiguous()
    return _encode_png_data_url(Image.fromarray(pixels.numpy()).save)


def _format_interval(estimate: dict[str, float] | None, format_spec: str = ".3f") -> tuple[str, str]:
    if estimate is None:
        return "none", ""
    return format(
        estimate["value"], format_spec
    ), f"{estimate['low']:{format_spec}} to {estimate['high']:{format_spec}}"


def _format_p_value(p: float) -> str:
    return "< 0.001" if p < 0.001 else f"= {p:.2g}"


def describe_model(config: RunConfig) -> str:
    """Return the name of the Pyro model in `config`, or else of its method and the parts of its model."""

    def get_name(spec: Any) -> str:
        """Return the name of a part or function, without the path of its source file."""
        return (spec if isinstance(spec, str) else spec["name"]).rpartition(":")[2]

    learner = config.learner
    if program := learner.get("program"):
        return get_name(program.get("model") or program)
    parts = [f"{get_name(learner[kind])} {kind}" for kind in ("prior", "likelihood") if learner.get(kind)]
    if len(parts) == 2 and learner["prior"]["name"] == learner["likelihood"]["name"]:
        parts = [f"{get_name(learner['prior'])} model"]
    if not parts:
        return config.method or get_name(learner)
    return f"{config.method} ({', '.join(parts)})" if config.method else ", ".join(parts)


def _create_figures(
    run: Run, conditions: Mapping[str, Findings], checks: Findings, posterior: Posterior | None
) -> dict[str, Axes]:
    clean = conditions[CLEAN_CONDITION]
    figures = {
        metric: plots.plot_training(run.history, metric) for metric in ("accuracy", "loss") if run.history
    }
    figures["reliability"] = plots.plot_reliability(
        {"predict": clean["raw"], "Recalibrated": clean["tempered"]}
    )
    figures["shifted"] = plots.plot_reliability(
        {name: findings["raw"] for name, findings in conditions.items()}
    )
    figures["risk"] = plots.plot_risk_coverage(
        {name: findings["risk_coverage"] for name, findings in conditions.items()}
    )
    if clean["uncertainty"]:
        figures["uncertainty"] = plots.plot_uncertainty(clean["uncertainty"])
    for name in ("rates", "votes") if clean["schedule"] else ():
        figures[name] = plots.plot_schedule(clean["schedule"], name)
        figures[f"{name}_history"] = plots.plot_schedule_history(run.history, name)
    if checks["unequal_shots"]:
        figures["unequal_shots"] = plots.plot_unequal_shots(checks["unequal_shots"])
    if posterior is not None:
        figures["prototypes"] = plots.plot_prototypes(FrozenTasks.of(posterior), posterior.classes)
        plot_functions = {
            "importance": plots.plot_pareto_k,
            "inner_objective": plots.plot_inner_objective,
            "contraction": plots.plot_contraction,
            "sbc": plots.plot_ranks,
            "nuts": plots.plot_nuts,
            "sensitivity": plots.plot_sensitivity,
            "predictive": plots.plot_predictive,
        }
        figures |= {
            name: plot(checks[name])
            for name, plot in plot_functions.items()
            if checks[name] and not checks[name].numbers.get("exact")
        }
    return figures


def render_report(
    run: Run,
    summary: Mapping[str, Any],
    conditions: Mapping[str, Findings],
    checks: Findings,
    posterior: Posterior | None,
    galleries: Mapping[str, Any],
) -> str:
    """Return the report's HTML, with all figures and images embedded as data URLs."""
    loader = jinja2.PackageLoader("ppl_meta.diagnostics", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "interval": _format_interval,
        "image_url": _encode_image_url,
        "as": format,
        "p_value": _format_p_value,
    }
    return environment.get_template("report.html").render(
        summary=summary,
        config=run.config,
        figures={
            name: _encode_figure_url(ax)
            for name, ax in _create_figures(run, conditions, checks, posterior).items()
        },
        galleries=galleries,
        classes=posterior.classes[: plots.MAX_PLOTTED_CLASSES] if posterior else (),
    )
