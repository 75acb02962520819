"""Fit a trained learner's calibration on validation classes."""

import logging
import math
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ppl_meta.calibration.outputs import Prediction
from ppl_meta.calibration.predictor import Predictor, summarize_features, summarize_support
from ppl_meta.calibration.temperature import Calibration, CalibrationKnot, compute_imbalance
from ppl_meta.data import EpisodeSampler
from ppl_meta.evaluation.episode_runner import EpisodeRunner, concatenate_predictions
from ppl_meta.learners.base.learner import Learner
from ppl_meta.structures.episode import Episode, EpisodeShape
from ppl_meta.utils.memory import wrap_oom_errors
from ppl_meta.utils.metrics import compute_correctness

log = logging.getLogger("ppl_meta")

MIN_EPISODES = 8
_CALIBRATION_SEED = 3  # differs from the seeds of validation and of `diagnose`
_CALIBRATION_SHOTS, _MAX_QUERY_COUNT = (1, 2, 5, 10), 10
_MAX_LOG_TEMPERATURE, _MIN_SLOPE = 8.0, 0.01
_ONE_SIDED_95_Z_SCORE = 1.645

ClassSizes = tuple[int, ...]


class _EpisodeGroup(NamedTuple):
    """A `subset` of the runner's episodes, with support classes of `sizes`."""

    sizes: ClassSizes
    subset: slice


def fit_log_temperature(log_probs: Tensor, labels: Tensor, factors: Tensor | float = 1.0) -> float:
    """Return the log-temperature at which the mean top probability matches the accuracy.

    An overconfident mean is lowered to the accuracy. An underconfident one is raised only to the accuracy's
    one-sided 95% lower confidence bound, so that sampling noise does not cause overconfidence.

    Args:
        log_probs: Log-probabilities of shape [episode, query, class].
        labels: The class indices of the queries, broadcastable to [episode, query].
        factors: A multiplier of each episode's log-temperature, broadcastable to `log_probs`.
    """
    from scipy.optimize import brentq  # the import takes a third of a second, and prediction needs none

    def compute_confidence(log_temperature: float) -> float:
        temperatures = torch.as_tensor(factors * log_temperature).exp()
        return float((log_probs / temperatures).softmax(-1).amax(-1).mean())

    is_correct, ways = compute_correctness(log_probs, labels).double(), log_probs.shape[-1]
    accuracy = (float(is_correct.sum()) + 1) / (is_correct.numel() + 2)
    # Accuracy and confidence are correlated across episodes, so use the variance of their difference.
    gaps = (is_correct - log_probs.amax(-1).exp()).mean(-1)
    gap_variance = float(gaps.var()) if len(gaps) > 1 else 0.0
    variance = max(gap_variance, accuracy * (1 - accuracy) / is_correct.shape[-1])
    lower_bound = accuracy - _ONE_SIDED_95_Z_SCORE * math.sqrt(variance / len(is_correct))
    # Exactly uniform probabilities would lose the ranking of the classes.
    upper_bound = max(accuracy, 1.02 / ways)
    if lower_bound <= (confidence := compute_confidence(0.0)) <= upper_bound:
        return 0.0
    sign, target = (1, upper_bound) if confidence > upper_bound else (-1, lower_bound)
    limit = sign * _MAX_LOG_TEMPERATURE
    if sign * (compute_confidence(limit) - target) >= 0:
        return limit
    return brentq(lambda value: compute_confidence(value) - target, 0.0, limit, xtol=1e-4)


def fit_novelty(log_odds: Tensor, is_new: Tensor, ways: int) -> tuple[float, float]:
    """Return the slope and the shift that calibrate novelty scores, by logistic regression.

    The targets are smoothed as in Platt scaling, so that separable scores still give a finite fit.

    Args:
        log_odds: The uncalibrated log-odds that each query is of an unseen class.
        is_new: Whether each query is of an unseen class, broadcastable to `log_odds`.
        ways: The number of support classes.
    """
    from scipy.optimize import minimize

    evidence, is_new = log_odds.flatten() + math.log(ways), is_new.expand_as(log_odds).flatten()
    targets = torch.where(is_new, 1 - 1 / (is_new.sum() + 2), 1 / ((~is_new).sum() + 2)).to(evidence)
    std = float(evidence.std().clamp(min=1e-6))
    inputs = torch.stack([evidence / std, torch.ones_like(evidence)], 1)

    def compute_loss_and_gradient(coefficients: object) -> tuple[float, object]:
        logits = inputs @ torch.as_tensor(coefficients) - math.log(ways)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets)
        return float(loss), (inputs.T @ (logits.sigmoid() - targets) / len(targets)).numpy()

    bounds = (_MIN_SLOPE, None), (None, None)  # a positive slope keeps the ranking
    slope, shift = minimize(compute_loss_and_gradient, [_MIN_SLOPE, 0.0], jac=True, bounds=bounds).x
    return float(slope) / std, float(shift)


def _create_episode_runner(learner: Learner, validation: EpisodeSampler, episodes: int) -> EpisodeRunner:
    """Create a runner with as many shots and queries as the classes of `validation` allow."""
    class_count, min_class_size = len(validation.source.classes), min(validation.source.counts)
    has_ood_class = learner.has_novelty and class_count > 2
    queries = min(_MAX_QUERY_COUNT, math.ceil(min_class_size / 4))
    max_shots = min(max(*_CALIBRATION_SHOTS, validation.shape.shots), min_class_size - queries)
    shape = EpisodeShape(min(validation.shape.ways, class_count - has_ood_class), max_shots, queries)
    return EpisodeRunner(learner, validation, shape, episodes, _CALIBRATION_SEED, has_ood_class)


def _estimate_class_share(
    runner: EpisodeRunner, group: _EpisodeGroup, calibration: Calibration, progress_bar: tqdm
) -> float:
    """Estimate the between-class fraction of the feature variance, from the support sets of `group`."""
    learner, prior = runner.learner, (calibration.class_share, calibration.dimensions)

    def infer_log_ratios(episode: Episode) -> list[float]:
        encoded = learner.view(runner.weights, episode.support, runner.execution)
        progress_bar.update(len(episode.keys))
        if encoded is None:
            return [0.0]
        model = summarize_features(learner, runner.weights, encoded[1]).infer_predictive(*prior)
        return model.predictive.log_scales[:, 1].tolist()

    batches = runner.map_batches(group.sizes, infer_log_ratios, group.subset)
    log_ratio = torch.tensor([value for batch in batches for value in batch]).nanmean().nan_to_num()
    return float((log_ratio + torch.tensor(calibration.class_share).logit()).sigmoid().clamp(0.01, 0.99))


def _predict_with_calibration(
    runner: EpisodeRunner, group: _EpisodeGroup, calibration: Calibration, novelty: bool, progress_bar: tqdm
) -> Prediction | None:
    """Predict the queries of `group` under `calibration`. Return None if adaptation diverges."""
    learner, weights, execution = runner.learner, runner.weights, runner.execution

    def predict_batch(episode: Episode) -> Prediction:
        summary, _ = summarize_support(learner, calibration, weights, episode.support, execution, novelty)
        predictor = Predictor(learner, weights, None, calibration, summary)
        if predictor.two_covariance_mask is None:  # otherwise the learner's state is unused
            state = runner.fit_raw_predictor(episode).state
            predictor = Predictor(learner, weights, state, calibration, summary)
        prediction = predictor(episode.query, execution, novelty)
        progress_bar.update(len(episode.keys))
        return prediction

    prediction = concatenate_predictions(runner.map_batches(group.sizes, predict_batch, group.subset))
    return None if prediction.log_probs.isnan().any() else prediction


def _fit_knot(
    runner: EpisodeRunner, group: _EpisodeGroup, calibration: Calibration, progress_bar: tqdm
) -> CalibrationKnot:
    """Fit the temperature and the novelty calibration for `group`, whose classes have equal sizes."""
    shots = group.sizes[0]
    prediction = _predict_with_calibration(runner, group, calibration, runner.has_ood_queries, progress_bar)
    if prediction is None:
        return CalibrationKnot(shots=shots)
    log_temperature = fit_log_temperature(runner.select_in_distribution(prediction), runner.labels)
    slope, shift = 1.0, 0.0
    if prediction.novelty is not None:
        is_new = torch.arange(prediction.novelty.shape[1]) >= len(runner.labels)
        slope, shift = fit_novelty(prediction.novelty, is_new, runner.ways)
    return CalibrationKnot(
        shots=shots, log_temperature=log_temperature, novelty_slope=slope, novelty_shift=shift
    )


def _get_unequal_sizes(ways: int, max_shots: int) -> list[ClassSizes]:
    """Return four imbalanced settings: one small class, one large class, and two with mixed sizes."""
    fractions = (0.1, 1.0, 0.3, 0.5, 0.2), (0.5, 1.0, 0.7, 0.3, 0.9)
    mixed_sizes = [
        tuple(math.ceil(max_shots * value) for value in islice(cycle(row), ways)) for row in fractions
    ]
    return [(1, *[max_shots] * (ways - 1)), (max_shots, *[1] * (ways - 1)), *mixed_sizes]


def _fit_unequal_temperature(
    runner: EpisodeRunner,
    groups: list[_EpisodeGroup],
    calibration: Calibration,
    is_substituted: bool,
    progress_bar: tqdm,
) -> float:
    """Fit `log_unequal_temperature` on the imbalanced support sets of `groups`.

    If `is_substituted`, it is the two-covariance model's log-temperature. Otherwise it is the coefficient of
    the imbalance in the log-temperature of the raw predictions.
    """
    log_probs, factors = [], []
    for group in groups:
        if (prediction := _predict_with_calibration(runner, group, calibration, False, progress_bar)) is None:
            continue
        factor = 1.0 if is_substituted else float(compute_imbalance(torch.tensor([group.sizes]).double()))
        log_probs.append(runner.select_in_distribution(prediction))
        factors.append(torch.full((len(prediction.log_probs), 1, 1), factor))
    return fit_log_temperature(torch.cat(log_probs), runner.labels, torch.cat(factors)) if log_probs else 0.0


def _allocate_episodes(runner: EpisodeRunner, shots: int) -> tuple[list[_EpisodeGroup], list[_EpisodeGroup]]:
    """Return the episodes of each knot and of each imbalanced setting, for a run validated at `shots`.

    If every episode encodes its images again, the cost grows with the shots. A knot above `shots` then gets
    episodes in inverse proportion to the square root of its shots, which minimizes the sum of the knots'
    variances for a given cost. The imbalanced settings share one fit, so they partition the episodes.
    """
    knots = sorted({min(count, runner.max_shots) for count in (*_CALIBRATION_SHOTS, shots)})
    unequal_sizes = _get_unequal_sizes(runner.ways, runner.max_shots) if runner.max_shots > 1 else []
    if runner.learner.encodes_images_alone:
        knot_subsets, unequal_subsets = [slice(None)] * len(knots), [slice(None)] * len(unequal_sizes)
    else:
        knot_subsets = [
            slice(max(MIN_EPISODES, math.ceil(len(runner.keys) * math.sqrt(shots / count))))
            for count in knots
        ]
        unequal_subsets = [slice(start, None, len(unequal_sizes)) for start in range(len(unequal_sizes))]
    return (
        list(map(_EpisodeGroup, [(count,) * runner.ways for count in knots], knot_subsets)),
        list(map(_EpisodeGroup, unequal_sizes, unequal_subsets)),
    )


def _fit_calibration(
    runner: EpisodeRunner, shots: int, calibration: Calibration, progress_bar: tqdm
) -> Calibration:
    learner, (knot_groups, unequal_groups) = runner.learner, _allocate_episodes(runner, shots)
    is_substituted = calibration.repairs_small_classes or not learner.keeps_own_rule
    needs_class_share = runner.max_shots > 1 and (
        is_substituted or (learner.has_novelty and not learner.is_two_covariance)
    )
    groups = knot_groups + unequal_groups + knot_groups[-1:] * needs_class_share
    progress_bar.reset(sum(len(runner.keys[group.subset]) for group in groups))
    if needs_class_share:
        class_share = _estimate_class_share(runner, knot_groups[-1], calibration, progress_bar)
        calibration = calibration.model_copy(update={"class_share": class_share})
    by_shots = tuple(_fit_knot(runner, group, calibration, progress_bar) for group in knot_groups)
    calibration = calibration.model_copy(update={"by_shots": by_shots})
    coefficient = _fit_unequal_temperature(runner, unequal_groups, calibration, is_substituted, progress_bar)
    return calibration.model_copy(update={"log_unequal_temperature": coefficient})


@torch.no_grad()
def calibrate_learner(
    learner: Learner,
    validation: EpisodeSampler,
    episodes: int,
    initial_calibration: Calibration,
    progress: bool = False,
) -> Calibration:
    """Return a calibration for `learner`, which is not modified.

    Args:
        learner: The trained learner.
        validation: The sampler of the validation classes.
        episodes: The run's `validation_episodes`.
        initial_calibration: The unfitted calibration.
        progress: Whether to show a progress bar.

    Raises:
        NotEnoughMemoryError: If a single episode does not fit in memory.
    """
    if not (learner.has_novelty and learner.encodes_images_alone):  # each episode then costs an adaptation
        episodes = max(MIN_EPISODES, episodes // 4)
    log.info("Calibrating on the validation classes")
    progress_bar = tqdm(desc="Calibrating", leave=False, disable=None if progress else True)
    with progress_bar, wrap_oom_errors("Calibration", "validation_ways or image_size"):
        runner = _create_episode_runner(learner, validation, episodes)
        return _fit_calibration(runner, validation.shape.shots, initial_calibration, progress_bar)
