"""Aggregate the results of each variant over seeds, and rank and compare the variants."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ppl_meta.diagnostics import arviz_calls
from ppl_meta.evaluation.seed_intervals import Mean, compute_seed_ci95, difference, mean_over_seeds
from ppl_meta.studies.jobs import ResultRecord
from ppl_meta.studies.runner import stack_episode_metric

ResultsByVariant = Mapping[str, Sequence[ResultRecord]]
"""Maps the label of a variant to its result for each seed."""

SCORE_COLUMNS = (
    "accuracy",
    "ci95",
    "nll",
    "nll_ci95",
    "ece",
    "ece_ci95",
    "log_evidence",
    "log_evidence_error",
    "log_evidence_ci95",
    "training_elbo",
    "guide_gap",
    "elpd",
    "elpd_weight",
    "rank",
)
PAIRED_METRICS = ("log_evidence", "accuracy", "nll")


def _all_have_metric(seed_results: Sequence[ResultRecord], metric: str) -> bool:
    return all(f"episode_{metric}" in result for result in seed_results)


def _account_for_class_reuse(mean: Mean, result: ResultRecord) -> Mean:
    """Widen the interval of the evidence `mean` as if its tasks, listed in `result`, had no class twice.

    The evidence varies mostly between classes, so tasks that share classes are not independent.
    """
    reuse = len(result["episode_log_evidence"]) * result["evidence_ways"] / result["evidence_classes"]
    return mean._replace(episode_ci95=mean.episode_ci95 * math.sqrt(reuse))


def _summarize_variant(seed_results: Sequence[ResultRecord]) -> ResultRecord:
    """Return the mean scores of `seed_results`, with 95% intervals over episodes and seeds."""
    accuracy, nll = (mean_over_seeds(stack_episode_metric(seed_results, key)) for key in ("accuracy", "nll"))
    seed_eces = torch.tensor([result["ece"] for result in seed_results], dtype=torch.float64)
    ece = Mean(
        float(seed_eces.mean()),
        statistics.fmean(result["ece_ci95"] for result in seed_results),
        compute_seed_ci95(seed_eces),
    )
    row = dict.fromkeys(SCORE_COLUMNS) | {
        "accuracy": accuracy.value,
        "ci95": accuracy.ci95,
        "nll": nll.value,
        "nll_ci95": nll.ci95,
        "ece": ece.value,
        "ece_ci95": ece.ci95,
        **{key: seed_results[0][key] for key in ("transductive", "mirror_average", "shift_average")},
        "seeds": len(seed_results),
    }
    if reasons := [result["no_evidence"] for result in seed_results if "no_evidence" in result]:
        return row | {"no_evidence": reasons[0]}
    evidence = _account_for_class_reuse(
        mean_over_seeds(stack_episode_metric(seed_results, "log_evidence")), seed_results[0]
    )
    guide_gaps = [result["guide_gap"] for result in seed_results]
    return row | {
        "log_evidence": evidence.value,
        "log_evidence_ci95": evidence.ci95,
        # More seeds do not reduce this error, because their estimates share random numbers and bias.
        "log_evidence_error": statistics.fmean(result["log_evidence_error"] for result in seed_results),
        "training_elbo": statistics.fmean(result["training_elbo"] for result in seed_results),
        "evidence_converged": all(result["evidence_converged"] for result in seed_results),
        "guide_gap": None if None in guide_gaps else statistics.fmean(guide_gaps),
    }


def _compute_paired_differences(
    results: ResultsByVariant, row: ResultRecord, best_row: ResultRecord
) -> ResultRecord:
    """Return `row` minus `best_row` for each of `PAIRED_METRICS`, paired by episode and seed."""
    differences: ResultRecord = {}
    for metric in PAIRED_METRICS:
        value = ci95 = None
        if row[metric] is not None and best_row[metric] is not None:
            paired = difference(
                stack_episode_metric(results[row["label"]], metric),
                stack_episode_metric(results[best_row["label"]], metric),
            )
            value, ci95 = paired.value, paired.ci95
            if metric == "log_evidence" and row is not best_row:
                pair = results[row["label"]][0], results[best_row["label"]][0]
                errors = (
                    *(result["shrinkage_error"] for result in pair),
                    *(other["log_evidence_error"] for other in (row, best_row)),
                )
                ci95 = math.hypot(_account_for_class_reuse(paired, pair[0]).ci95, 1.96 * math.hypot(*errors))
        differences |= {f"{metric}_difference": value, f"{metric}_difference_ci95": ci95}
    return differences


def rank_variants(results: ResultsByVariant) -> list[ResultRecord]:
    """Return a row for each variant in `results`, in descending order of log evidence.

    Variants of one model have equal evidence, and are in ascending order of NLL. So are those without an
    evidence, which come last and have the rank None.
    """
    rows: list[ResultRecord] = [
        {"label": label} | _summarize_variant(seed_results) for label, seed_results in results.items()
    ]
    rows.sort(key=lambda row: (math.inf if row["log_evidence"] is None else -row["log_evidence"], row["nll"]))
    return [
        row
        | {"rank": None if row["log_evidence"] is None else rank}
        | _compute_paired_differences(results, row, rows[0])
        for rank, row in enumerate(rows, 1)
    ]


def compare_variants(results: ResultsByVariant) -> dict[str, list[dict[str, Any]]]:
    """Run `az.compare` on the held-out "embeddings" and "labels" of `results`, with one point per task."""
    log_densities = {
        "embeddings": {
            label: stack_episode_metric(seed_results, "predictive")
            for label, seed_results in results.items()
            if _all_have_metric(seed_results, "predictive")
        },
        "labels": {
            label: -stack_episode_metric(seed_results, "nll")
            * seed_results[0]["ways"]
            * seed_results[0]["queries"]
            for label, seed_results in results.items()
        },
    }
    comparisons = {
        target: arviz_calls.compare_held_out_elpd(
            {label: values.mean(0).numpy() for label, values in values_by_label.items()}
        )
        for target, values_by_label in log_densities.items()
        if len(values_by_label) > 1
    }
    for entry in comparisons.get("embeddings", ()):
        entry["error"] = statistics.fmean(result["predictive_error"] for result in results[entry["label"]])
    return comparisons
