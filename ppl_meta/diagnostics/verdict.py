"""The report's verdicts: questions and answers derived from the numeric summary of a diagnosis."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ppl_meta.diagnostics import predictive_checks as predictive
from ppl_meta.diagnostics.arviz_calls import get_pareto_k_limit
from ppl_meta.diagnostics.nuts import NUTS_COST_REASON, VERDICT_AGREES, VERDICT_NOT_CONVERGED
from ppl_meta.diagnostics.predictions import CLEAN_CONDITION
from ppl_meta.diagnostics.sbc import VERDICT_CALIBRATED, VERDICT_UNIFORM

JsonSummary = Mapping[str, Any]

STATUS_NONE, STATUS_GOOD, STATUS_MIXED, STATUS_BAD = _STATUSES = "none", "good", "mixed", "bad"
_ANSWER_PREFIXES = {
    STATUS_NONE: "Not assessed.",
    STATUS_GOOD: "Yes.",
    STATUS_MIXED: "Partially.",
    STATUS_BAD: "No.",
}

# Thresholds of the "mixed" (warning) and "bad" (failure) statuses. Keep docs/diagnostics.md in sync.
_WARNING_ESS_FRACTION, _FAILURE_ESS_FRACTION = 0.1, 0.01
_FAILURE_KS_DISTANCE, _FAILURE_JOINT_KS_DISTANCE = 0.05, 0.25
_FAILURE_MEAN_ERROR, _FAILURE_RATIO = 0.5, 1.5
_WARNING_ACCURACY_DROP, _FAILURE_ACCURACY_DROP = 0.2, 0.5
_RECALL_MARGIN = 0.05
_WARNING_SET_SIZE_RATIO, _FAILURE_SET_SIZE_RATIO, _MAX_OTHER_CLASS_FRACTION = 1.25, 2.0, 0.5
_INCONCLUSIVE_PREFIX = "Yes, within sampling error."


class _Assessment(NamedTuple):
    status: str
    text: str


def _combine_assessments(question: str, assessments: Iterable[_Assessment]) -> dict[str, str]:
    """Answer `question` with the worst status, and list failures first. No pass outweighs a failure."""
    ordered = sorted(assessments, key=lambda assessment: -_STATUSES.index(assessment.status))
    return _create_verdict_entry(
        question,
        ordered[0].status,
        _ANSWER_PREFIXES[ordered[0].status],
        *(assessment.text for assessment in ordered),
    )


def _exceeds_failure_ratio(ratio: float) -> bool:
    return not 1 / _FAILURE_RATIO < ratio < _FAILURE_RATIO


def _create_verdict_entry(question: str, status: str, *sentences: str) -> dict[str, str]:
    return {"question": question, "status": status, "answer": " ".join(filter(None, sentences))}


def _build_calibration_verdict(summary: JsonSummary) -> dict[str, str]:
    raw, tempered = (summary["calibration"][CLEAN_CONDITION][name] for name in ("raw", "tempered"))
    is_calibrated = raw["verdict"] == "calibrated"
    confidence, accuracy, ece = (raw[name]["value"] for name in ("confidence", "accuracy", "ece"))
    return _create_verdict_entry(
        "Are the probabilities calibrated?",
        STATUS_GOOD if is_calibrated else STATUS_BAD,
        _INCONCLUSIVE_PREFIX if is_calibrated else f"No, they are {raw['verdict']}.",
        f"The mean confidence is {confidence:.1%}, the accuracy {accuracy:.1%} and the ECE {ece:.3f}.",
        ""
        if is_calibrated
        else f"With an additional temperature of {summary['recalibration']['temperature']:.2f}, "
        f"the ECE is {tempered['ece']['value']:.3f}.",
        "The learner is transductive: each prediction depends on the other queries."
        * summary["transductive"],
    )


def _build_shift_verdict(summary: JsonSummary) -> dict[str, str]:
    shifted = {
        name: checks["raw"] for name, checks in summary["calibration"].items() if name != CLEAN_CONDITION
    }
    failures = sum(raw["verdict"] != "calibrated" for raw in shifted.values())
    status = STATUS_GOOD if not failures else STATUS_BAD if failures == len(shifted) else STATUS_MIXED
    details = (
        f"With {name} they are {raw['verdict']} "
        f"(confidence {raw['confidence']['value']:.0%}, accuracy {raw['accuracy']['value']:.0%})."
        for name, raw in shifted.items()
    )
    question = "Are they calibrated under distribution shift?"
    return _create_verdict_entry(question, status, _ANSWER_PREFIXES[status], *details)


def _assess_prediction_sets(result: JsonSummary, ways: int, source: str, remedy: str) -> _Assessment:
    """Assess the coverage and size in `result`. `remedy` says how to make the threshold less conservative."""
    if "not_applicable" in result:
        return _Assessment(STATUS_NONE, result["not_applicable"])
    size, oracle_size, nominal = result["set_size"]["value"], result["oracle_set_size"], result["nominal"]
    text = (
        f"The {100 * nominal:g}% sets of {source} have a coverage of {result['coverage']['value']:.1%}, and "
        f"a mean size of {size:.2f} of {ways} classes (oracle threshold: {oracle_size:.2f})."
    )
    status, ratio = STATUS_GOOD, result["set_size"]["low"] / oracle_size
    if result["coverage"]["high"] < nominal:
        status = STATUS_BAD if result["coverage"]["high"] < 2 * nominal - 1 else STATUS_MIXED
        text += " The coverage is significantly below nominal."
    elif ratio > _WARNING_SET_SIZE_RATIO:
        status = STATUS_BAD if ratio > _FAILURE_SET_SIZE_RATIO else STATUS_MIXED
        text += f" The threshold is conservative: {remedy}."
    if size - 1 > _MAX_OTHER_CLASS_FRACTION * (ways - 1):
        status, text = STATUS_BAD, f"{text} They are too large to be informative."
    return _Assessment(status, text)


def build_prediction_set_verdict(checks: JsonSummary, ways: int) -> dict[str, str]:
    """Judge the summaries "conformal" and "recalibration_sets" in `checks`, for tasks of `ways` classes."""
    sources = {
        "conformal": ("at_error_rate", "hold out more images per class"),
        "recalibration_sets": ("load_recalibration", "increase --episodes"),
    }
    return _combine_assessments(
        "Are the prediction sets valid and small?",
        (_assess_prediction_sets(checks[key], ways, *texts) for key, texts in sources.items()),
    )


def _assess_importance_sampling(result: JsonSummary) -> list[_Assessment]:
    if "not_applicable" in result:
        return [_Assessment(STATUS_NONE, result["not_applicable"])]
    k, ess_fraction = result["pareto_k"], result["ess"] / result["draws"]
    k_limit = get_pareto_k_limit(result["draws"])
    failure_count = (k > k_limit) + (ess_fraction < _WARNING_ESS_FRACTION)
    status = (
        STATUS_BAD
        if failure_count == 2 or ess_fraction < _FAILURE_ESS_FRACTION
        else STATUS_MIXED
        if failure_count
        else STATUS_GOOD
    )
    text = (
        f"As an importance sampling proposal, it has an ESS of {result['ess']:.0f} in {result['draws']} "
        f"draws and a Pareto k of {k:.2f} (threshold {k_limit:.2f})."
    )
    names = ", ".join(map(repr, result["never_inferred"]))
    prior_only = (
        [_Assessment(status, f"It samples {names} from the prior, independently of the data.")]
        if names
        else []
    )
    return [*prior_only, _Assessment(status, text)]


def _assess_nuts(result: JsonSummary) -> list[_Assessment]:
    if "not_applicable" in result:
        return [_Assessment(STATUS_NONE, NUTS_COST_REASON)] * (result["not_applicable"] == NUTS_COST_REASON)
    if result["verdict"] == VERDICT_NOT_CONVERGED:
        return [_Assessment(STATUS_NONE, "NUTS did not converge, so it is not used as a reference.")]
    return [
        _Assessment(
            STATUS_BAD
            if latent["mean_error"] > _FAILURE_MEAN_ERROR or _exceeds_failure_ratio(latent["scale_ratio"])
            else STATUS_MIXED,
            f"Relative to NUTS, {name!r} has a location error of {latent['mean_error']:.2f} standard "
            f"deviations and a scale ratio of {latent['scale_ratio']:.2f}.",
        )
        for name, latent in result["latents"].items()
        if latent["verdict"] != VERDICT_AGREES
    ] or [_Assessment(STATUS_GOOD, "The location and scale of each latent agree with NUTS.")]


def _assess_sbc(result: JsonSummary) -> list[_Assessment]:
    if "not_applicable" in result:
        return []
    assessments = [
        _Assessment(
            STATUS_BAD if latent["distance"] > _FAILURE_KS_DISTANCE else STATUS_MIXED,
            f"In SBC, {name!r} is {latent['verdict']}: its 90% intervals have a coverage of "
            f"{latent['coverage_90']:.1%}.",
        )
        for name, latent in result["latents"].items()
        if latent["verdict"] != VERDICT_CALIBRATED
    ]
    if (joint := result["joint"])["verdict"] != VERDICT_UNIFORM:
        status = STATUS_BAD if joint["distance"] > _FAILURE_JOINT_KS_DISTANCE else STATUS_MIXED
        assessments.append(_Assessment(status, "The SBC ranks of the joint density are not uniform."))
    return assessments or [
        _Assessment(STATUS_GOOD, "The SBC ranks of each latent and of the joint density are uniform.")
    ]


def _assess_two_covariance_guide(checks: JsonSummary) -> list[_Assessment]:
    """Assess `checks` as usual, except that overdispersion is intended and so is at worst "mixed"."""
    importance, nuts, sbc = checks["importance"], checks["nuts"], checks["sbc"]
    if importance["exact"]:
        assessments = [
            _Assessment(
                STATUS_GOOD,
                "Conditional on the task's scales it is exact: its importance ratios are constant.",
            )
        ]
    else:
        assessments = [
            _Assessment(status, f"With the scales held fixed, a{text[1:]}")
            for status, text in _assess_importance_sampling(importance)[-1:]
        ]
    if (power := importance["likelihood_power"]) < 1:
        assessments.append(
            _Assessment(
                STATUS_MIXED,
                f"The guide of {importance['conditional_on']!r} is overdispersed by design: it tempers the "
                f"likelihood with an exponent of {power:.2g}, to match the effective dimensionality.",
            )
        )

    def is_overdispersed(latent: JsonSummary) -> bool:
        """Return whether `latent` is too wide, with a mean error within the guide's standard deviation."""
        return latent["verdict"] == "too wide" and latent.get("mean_error", 0) <= latent.get("scale_ratio", 1)

    for check, assess in ((nuts, _assess_nuts), (sbc, _assess_sbc)):
        latents = check.get("latents", {}).values()
        is_only_overdispersed = all(
            latent["verdict"] in (VERDICT_AGREES, VERDICT_CALIBRATED) or is_overdispersed(latent)
            for latent in latents
        )
        assessments += [
            assessment._replace(status=STATUS_MIXED)
            if is_only_overdispersed and assessment.status == STATUS_BAD
            else assessment
            for assessment in assess(check)
        ]
    return assessments


def build_guide_verdict(checks: JsonSummary) -> dict[str, str]:
    """Judge the guide from the summaries "importance", "nuts" and "sbc" in `checks`."""
    question = "Is the guide close to the true posterior?"
    if "conditional_on" in checks["importance"]:
        return _combine_assessments(question, _assess_two_covariance_guide(checks))
    if checks["importance"].get("exact"):
        return _create_verdict_entry(
            question, STATUS_GOOD, "Yes, it is exact: its importance ratios are constant."
        )
    return _combine_assessments(
        question,
        [
            *_assess_importance_sampling(checks["importance"]),
            *_assess_nuts(checks["nuts"]),
            *_assess_sbc(checks["sbc"]),
        ],
    )


def _assess_predictive_check(result: JsonSummary) -> list[_Assessment]:
    """Assess each statistic. Only a wrong scale is "bad", since tempering compensates for a wrong shape."""
    if "not_applicable" in result:
        return [_Assessment(STATUS_NONE, result["not_applicable"])]
    scale_statistics = (
        predictive.WITHIN_CLASS_STATISTIC,
        predictive.BETWEEN_CLASS_STATISTIC,
        predictive.LABEL_AGREEMENT_STATISTIC,
    )
    return [
        _Assessment(
            STATUS_BAD
            if name in scale_statistics and _exceeds_failure_ratio(statistic["ratio"])
            else STATUS_MIXED,
            f"The observed {name} is {statistic['ratio']:.2g} times the replicates' median.",
        )
        for name, statistic in result["statistics"].items()
        if statistic["verdict"] not in (predictive.VERDICT_AS_EXPECTED, predictive.VERDICT_CLOSE)
    ] or [_Assessment(STATUS_GOOD, f"The replicated {result['of']} match the observed statistics.")]


def _assess_refit_loo(result: JsonSummary) -> list[_Assessment]:
    if "not_applicable" in result:
        return []
    accuracy, query_accuracy, chance = result["accuracy"], result["query_accuracy"], result["chance"]
    is_significant = query_accuracy > chance and accuracy + result["accuracy_ci95"] < query_accuracy
    drop = (query_accuracy - accuracy) / (query_accuracy - chance) if is_significant else 0
    status = (
        STATUS_BAD
        if drop > _FAILURE_ACCURACY_DROP
        else STATUS_MIXED
        if drop > _WARNING_ACCURACY_DROP
        else STATUS_GOOD
    )
    text = f"The leave-one-out accuracy is {accuracy:.0%}, against a query accuracy of {query_accuracy:.0%}."
    cause = f" Chance is {chance:.0%}. The model is biased toward larger classes." * (status != STATUS_GOOD)
    return [_Assessment(status, text + cause)]


def build_model_verdict(checks: JsonSummary) -> dict[str, str]:
    """Judge the model from the summaries "predictive" and "loo_refit" in `checks`."""
    assessments = [*_assess_predictive_check(checks["predictive"]), *_assess_refit_loo(checks["loo_refit"])]
    return _combine_assessments("Does the model fit the data?", assessments)


def _get_recall_drop_status(drop: JsonSummary) -> str:
    return (
        STATUS_BAD
        if drop["low"] > _RECALL_MARGIN
        else STATUS_MIXED
        if drop["value"] > _RECALL_MARGIN and drop["low"] > 0
        else STATUS_GOOD
    )


def build_imbalance_verdict(result: JsonSummary) -> dict[str, str]:
    """Judge the recall of small classes from `result`, the summary of `unequal_shots_check`."""
    question = "Is recall robust to class imbalance?"
    if "not_applicable" in result:
        return _combine_assessments(question, [_Assessment(STATUS_NONE, result["not_applicable"])])
    rows = result["by_shots"]
    row = max(rows, key=lambda entry: _STATUSES.index(_get_recall_drop_status(entry["lost"])))
    status, images = (
        _get_recall_drop_status(row["lost"]),
        "one image" if row["shots"] == 1 else f"{row['shots']} images",
    )
    imbalanced_recall, balanced_recall, raw_recall = (
        row[key]["value"] for key in ("beside_large", "among_equals", "beside_large_raw")
    )
    is_conclusive = status != STATUS_GOOD or all(entry["lost"]["high"] <= _RECALL_MARGIN for entry in rows)
    return _create_verdict_entry(
        question,
        status,
        _ANSWER_PREFIXES[status] if is_conclusive else _INCONCLUSIVE_PREFIX,
        f"A class of {images} has a recall of {imbalanced_recall:.0%} if the other classes have "
        f"{result['large']}, and {balanced_recall:.0%} if the classes are balanced.",
        "On imbalanced classes, the two-covariance model replaces the method's classifier."
        * (result.get("classifier") == "two-covariance"),
        f"The method's classifier has a recall of {raw_recall:.0%}."
        * (raw_recall < imbalanced_recall and _get_recall_drop_status(row["lost_raw"]) != STATUS_GOOD),
    )


def build_verdicts(summary: JsonSummary) -> list[dict[str, str]]:
    """Return a "question", "status" and "answer" for each verdict that `summary` supports."""
    checks = summary["posterior"]
    verdicts = [
        _build_calibration_verdict(summary),
        _build_shift_verdict(summary),
        build_imbalance_verdict(summary["unequal_shots"]),
        build_prediction_set_verdict(summary["calibration"][CLEAN_CONDITION], summary["ways"]),
    ]
    return [build_guide_verdict(checks), build_model_verdict(checks), *verdicts] if checks else verdicts
