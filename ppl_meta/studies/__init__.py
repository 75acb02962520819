"""Multi-run studies: the runner, tables and figures that the scripts in experiments/ use."""

from ppl_meta.evaluation.schedules import schedules
from ppl_meta.evaluation.seed_intervals import Mean, difference, mean_over_seeds
from ppl_meta.studies import plots, tables
from ppl_meta.studies.combination_trials import combinations, trial
from ppl_meta.studies.experiment import Experiment, budget_option, experiment_options, resolve_dataset_path
from ppl_meta.studies.jobs import settings_from
from ppl_meta.studies.rows import Row, published, with_control, with_query_statistics
from ppl_meta.utils.command_line import Script

__all__ = [
    "Experiment",
    "Mean",
    "Row",
    "Script",
    "budget_option",
    "combinations",
    "difference",
    "experiment_options",
    "mean_over_seeds",
    "plots",
    "published",
    "resolve_dataset_path",
    "schedules",
    "settings_from",
    "tables",
    "trial",
    "with_control",
    "with_query_statistics",
]
