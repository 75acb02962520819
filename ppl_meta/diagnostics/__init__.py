"""Posterior and calibration checks, ArviZ export and the report. Importing this imports ArviZ."""

from ppl_meta.diagnostics.arviz_export import to_arviz, to_datatree
from ppl_meta.diagnostics.calibration_checks import (
    calibration_check,
    conformal_check,
    risk_coverage,
    stranger_check,
    uncertainty_split,
)
from ppl_meta.diagnostics.comparison import compare, format_comparison
from ppl_meta.diagnostics.comparison_report import create_comparison_report
from ppl_meta.diagnostics.diagnosis import Diagnosis, diagnose
from ppl_meta.diagnostics.episode_figure import plot_episode
from ppl_meta.diagnostics.findings import Finding
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from ppl_meta.diagnostics.importance import (
    amortization_gap,
    contraction,
    importance_check,
    inner_objective,
)
from ppl_meta.diagnostics.loo import psis_loo, refit_loo
from ppl_meta.diagnostics.marginal_likelihood import EvidenceEstimate, estimate_log_evidence
from ppl_meta.diagnostics.nuts import nuts_check
from ppl_meta.diagnostics.plots import (
    plot_contraction,
    plot_inner_objective,
    plot_nuts,
    plot_pareto_k,
    plot_predictive,
    plot_prototypes,
    plot_ranks,
    plot_reliability,
    plot_risk_coverage,
    plot_schedule,
    plot_schedule_history,
    plot_sensitivity,
    plot_training,
    plot_uncertainty,
    plot_unequal_shots,
)
from ppl_meta.diagnostics.predictions import collect_predictions
from ppl_meta.diagnostics.predictive_checks import predictive_check
from ppl_meta.diagnostics.recalibration import Recalibration, load_recalibration
from ppl_meta.diagnostics.sbc import simulation_based_calibration
from ppl_meta.diagnostics.sensitivity import prior_sensitivity
from ppl_meta.diagnostics.unequal_shots import unequal_shots_check

__all__ = [
    "Diagnosis",
    "EvidenceEstimate",
    "Finding",
    "FrozenTasks",
    "Recalibration",
    "amortization_gap",
    "calibration_check",
    "collect_predictions",
    "compare",
    "conformal_check",
    "contraction",
    "create_comparison_report",
    "diagnose",
    "estimate_log_evidence",
    "format_comparison",
    "importance_check",
    "inner_objective",
    "load_recalibration",
    "nuts_check",
    "plot_contraction",
    "plot_episode",
    "plot_inner_objective",
    "plot_nuts",
    "plot_pareto_k",
    "plot_predictive",
    "plot_prototypes",
    "plot_ranks",
    "plot_reliability",
    "plot_risk_coverage",
    "plot_schedule",
    "plot_schedule_history",
    "plot_sensitivity",
    "plot_training",
    "plot_uncertainty",
    "plot_unequal_shots",
    "predictive_check",
    "prior_sensitivity",
    "psis_loo",
    "refit_loo",
    "risk_coverage",
    "simulation_based_calibration",
    "stranger_check",
    "to_arviz",
    "to_datatree",
    "uncertainty_split",
    "unequal_shots_check",
]
