"""Checks of predicted probabilities. All intervals come from resampling whole episodes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_meta.calibration.conformal import (
    compute_conformity_scores,
    count_required_images,
    fit_thresholds,
    select_sets,
)
from ppl_meta.diagnostics.findings import Finding, create_skipped_finding
from ppl_meta.diagnostics.predictions import Predictions
from ppl_meta.diagnostics.recalibration import Recalibration
from ppl_meta.evaluation.intervals import (
    bootstrap_mean,
    bootstrap_statistic,
    estimate_calibration_error,
    pool_reliability_bins,
)
from ppl_meta.utils import metrics

ECE_TOLERANCE = 0.02
"""An ECE up to this value counts as calibrated, even if it is statistically significant."""


def simulate_null_ece(log_probs: Tensor) -> float:
    """Return the 95th percentile of the ECE under the null hypothesis that `log_probs` are calibrated."""
    flat, generator = log_probs.flatten(0, 1), torch.Generator().manual_seed(0)
    confidence, predicted = flat.exp().max(-1)

    def sample_ece() -> Tensor:
        is_wrong = torch.rand(confidence.shape, generator=generator) > confidence
        return metrics.compute_reliability_bins(flat, predicted.where(~is_wrong, -1)).ece

    return float(torch.stack([sample_ece() for _ in range(100)]).quantile(0.95))


def calibration_check(log_probs: Tensor, labels: Tensor) -> Finding:
    """Compute accuracy, proper scoring rules and calibration errors, and judge the calibration.

    Args:
        log_probs: The predictions, of shape [episode, query, class].
        labels: The true class indices, of shape [episode, query].

    Returns:
        A finding with "accuracy", "confidence", "nll", "brier", "ece", "ece_equal_mass" and "mce", each with
        a 95% interval, and a "verdict": "calibrated", "overconfident" or "underconfident".
    """
    log_probs = log_probs.double()
    confidence, correctness = log_probs.amax(-1).exp(), metrics.compute_correctness(log_probs, labels)
    ranks = (
        torch.arange(1, metrics.RELIABILITY_BIN_COUNT) * confidence.numel() // metrics.RELIABILITY_BIN_COUNT
    )
    equal_mass = metrics.compute_reliability_bins(
        log_probs, labels, confidence.flatten().sort().values[ranks]
    )
    bins = metrics.compute_reliability_bins(log_probs, labels)
    numbers: dict[str, Any] = {
        "accuracy": bootstrap_mean(correctness),
        "confidence": bootstrap_mean(confidence),
        "nll": bootstrap_mean(metrics.compute_log_loss(log_probs, labels)),
        "brier": bootstrap_mean(metrics.compute_brier_score(log_probs, labels)),
        "ece": estimate_calibration_error(bins),
        "ece_equal_mass": estimate_calibration_error(equal_mass),
        "mce": estimate_calibration_error(bins, use_max_norm=True),
        "ece_by_chance": simulate_null_ece(log_probs),
    }
    numbers["verdict"] = "overconfident" if confidence.mean() > correctness.mean() else "underconfident"
    if numbers["ece"]["value"] <= max(ECE_TOLERANCE, numbers["ece_by_chance"]):
        numbers["verdict"] = "calibrated"
    return Finding(numbers, pool_reliability_bins(*bins)._asdict())


def risk_coverage(log_probs: Tensor, labels: Tensor) -> Finding:
    """Compute the error rate among the k most confident predictions, for every k.

    Args:
        log_probs: The predictions, of shape [episode, query, class].
        labels: The true class indices, of shape [episode, query].

    Returns:
        A finding with the "area" under the curve and "risk_at_80", the error rate at 80% coverage.
    """

    def compute_risks(confidence: Tensor, correctness: Tensor) -> Tensor:
        errors = 1 - correctness.flatten()[confidence.flatten().argsort(descending=True, stable=True)]
        return errors.cumsum(0) / torch.arange(1, len(errors) + 1)

    columns = log_probs.amax(-1), metrics.compute_correctness(log_probs, labels)
    numbers = {
        "area": bootstrap_statistic(lambda *values: compute_risks(*values).mean(), *columns),
        "risk_at_80": bootstrap_statistic(
            lambda *values: compute_risks(*values)[int(0.8 * labels.numel()) - 1], *columns
        ),
    }
    return Finding(numbers, {"risk": compute_risks(*columns)})


def uncertainty_split(predictions: Predictions) -> Finding:
    """Decompose the entropy of `predictions`, a value of `collect_predictions`, into "data" and "model".

    Model (epistemic) uncertainty is the mutual information between a label and the latents.
    """
    data, total = predictions.data_entropy, predictions.total_entropy
    if data is None or total is None:
        return create_skipped_finding(
            "The prediction does not use draws, so its entropy is not split between data and model."
        )
    model, stride = (total - data).clamp(min=0), predictions.labels.shape[1] // data.shape[1]
    correctness = metrics.compute_correctness(predictions.log_probs, predictions.labels)[:, ::stride]
    numbers = {"total": bootstrap_mean(total), "data": bootstrap_mean(data), "model": bootstrap_mean(model)}
    return Finding(numbers, {"data": data, "model": model, "correct": correctness.bool()})


def compute_auroc(in_distribution: Tensor, out_of_distribution: Tensor) -> float:
    """Return P(an `out_of_distribution` score > an `in_distribution` score), counting ties as one half."""
    # `scipy.stats.mannwhitneyu` is ten times slower, which matters inside a bootstrap.
    reference, scores = (np.sort(values.numpy(), None) for values in (in_distribution, out_of_distribution))
    rank_sum = reference.searchsorted(scores, "left").sum() + reference.searchsorted(scores, "right").sum()
    return float(rank_sum) / (2 * len(reference) * len(scores))


def stranger_check(predictions: Predictions) -> Finding:
    """Compute the AUROC of low confidence, and of any novelty score, for out-of-distribution queries.

    `predictions` is a value of `collect_predictions`.
    """
    if predictions.stranger_log_probs is None:
        return create_skipped_finding("The split has no additional class for out-of-distribution queries.")
    ood_scores = (-values.amax(-1) for values in (predictions.log_probs, predictions.stranger_log_probs))
    numbers: dict[str, Any] = {
        "auroc_confidence": bootstrap_statistic(compute_auroc, *ood_scores),
        "auroc_novelty": None,
    }
    if predictions.novelty is not None and predictions.stranger_novelty is not None:
        numbers["auroc_novelty"] = bootstrap_statistic(
            compute_auroc, predictions.novelty, predictions.stranger_novelty
        )
    return Finding(numbers)


def conformal_check(log_probs: Tensor, labels: Tensor, fitted: Recalibration) -> Finding:
    """Compute the coverage and the mean size of the prediction sets of a `Recalibration`.

    Args:
        log_probs: The predictions, of shape [episode, query, class].
        labels: The true class indices, of shape [episode, query].
        fitted: The temperature and threshold that define the sets, fitted on other episodes.
    """
    sets = fitted.sets(log_probs.exp())
    return Finding(_summarize_sets(sets, fitted.log_probs(log_probs), labels, fitted.coverage))


def _summarize_sets(sets: Tensor, log_probs: Tensor, labels: Tensor, coverage: float) -> dict[str, Any]:
    """Return the coverage and size of `sets`, and the size at the oracle threshold on `log_probs`.

    The oracle is the highest single threshold that reaches `coverage` on these very `labels`.
    """
    covered = sets.gather(-1, labels[..., None])[..., 0]
    scores = compute_conformity_scores(log_probs).gather(-1, labels[..., None]).flatten()
    oracle_threshold = scores.kthvalue(1 + int((1 - coverage) * len(scores) + 1e-9)).values
    return {
        "oracle_set_size": float(select_sets(log_probs, oracle_threshold).sum(-1).double().mean()),
        "nominal": coverage,
        "coverage": bootstrap_mean(covered),
        "set_size": bootstrap_mean(sets.sum(-1)),
    }


def measure_error_rate_sets(predictions: Predictions, held_out: Predictions, coverage: float) -> Finding:
    """Return the coverage and size of the sets of `at_error_rate`, at an error rate of 1 - `coverage`.

    In each episode, the first queries of each class are the held-out images, and the others are scored.

    Args:
        predictions: The predictions to score, whose queries are ordered by class.
        held_out: The unshifted predictions on the same episodes, which set the thresholds.
        coverage: The nominal fraction of sets that contain the true class.
    """
    rate, (query_count, ways) = 1 - coverage, predictions.log_probs.shape[1:]
    per_class, required = query_count // ways, count_required_images(rate, ways)
    if per_class <= required:
        return create_skipped_finding(
            f"Prediction sets with a coverage of {100 * coverage:g}% need {required} held-out images of each "
            f"class and one to score, but there are {per_class} queries of each."
        )
    count = max(required, per_class // 2)
    is_held_out = torch.arange(query_count) % per_class < count
    episodes = zip(held_out.log_probs[:, is_held_out], held_out.labels[:, is_held_out], strict=True)
    thresholds = torch.stack([fit_thresholds(*episode, rate) for episode in episodes])
    log_probs, labels = predictions.log_probs[:, ~is_held_out], predictions.labels[:, ~is_held_out]
    sets = select_sets(log_probs, thresholds[:, None])
    numbers = _summarize_sets(sets, log_probs, labels, coverage)
    return Finding(numbers | {"abstention": bootstrap_mean(sets.sum(-1) > 1), "held_out_per_class": count})


def summarize_schedules(predictions: Predictions) -> Finding:
    """Return the mean and standard deviation over episodes of the rates and votes in `predictions`."""
    if predictions.rates is None or predictions.votes is None:
        return create_skipped_finding("The learner has no hyperprior.")
    arrays = {"rates": predictions.rates, "votes": predictions.votes}
    numbers = {
        name: {"mean": values.mean(0).tolist(), "sd": values.std(0).tolist()}
        for name, values in arrays.items()
    }
    return Finding(numbers, arrays)


def run_calibration_checks(
    predictions: Predictions, held_out: Predictions | None, recalibration: Recalibration
) -> dict[str, Finding]:
    """Run every check on `predictions`. `held_out` is None for a transductive learner."""
    log_probs, labels = predictions.log_probs, predictions.labels
    return {
        "raw": calibration_check(log_probs, labels),
        "tempered": calibration_check(recalibration.log_probs(log_probs), labels),
        "conformal": create_skipped_finding(
            "A transductive learner has no prediction sets at a stated error rate."
        )
        if held_out is None
        else measure_error_rate_sets(predictions, held_out, recalibration.coverage),
        "recalibration_sets": conformal_check(log_probs, labels, recalibration),
        "risk_coverage": risk_coverage(log_probs, labels),
        "uncertainty": uncertainty_split(predictions),
        "strangers": stranger_check(predictions),
        "schedule": summarize_schedules(predictions),
    }
