"""The recall of a small class under class imbalance."""

import math

from torch import Tensor

from ppl_meta.calibration.outputs import Prediction
from ppl_meta.data import Split
from ppl_meta.diagnostics.findings import Finding, create_skipped_finding
from ppl_meta.evaluation.episode_runner import EpisodeRunner, concatenate_predictions
from ppl_meta.evaluation.features import create_episode_sampler
from ppl_meta.evaluation.intervals import bootstrap_mean
from ppl_meta.learners.base.learner import Learner
from ppl_meta.structures.episode import Episode, EpisodeShape

LARGE_CLASS_SHOTS, SMALL_CLASS_SHOTS, _MAX_QUERY_COUNT = 10, (1, 2, 5), 10


def unequal_shots_check(
    learner: Learner, source: Split, ways: int = 5, episodes: int = 150, seed: int = 0
) -> Finding:
    """Compare the recall of a class of 1, 2 or 5 images when the other classes have as many, or 10.

    The queries are the same in both conditions.

    Args:
        learner: The learner. Keys that end in "raw" are for its uncalibrated rule, and the others for
            `predict`.
        source: The split to sample episodes from. If its classes are small, the shots are reduced.
        ways: The number of classes per episode.
        episodes: The number of episodes.
        seed: The seed of the episodes.

    Returns:
        A finding with one row of recalls and accuracies per small class size, in "by_shots".
    """
    min_count = min(source.counts)
    queries = min(_MAX_QUERY_COUNT, math.ceil(min_count / 4))
    if (large_shots := min(LARGE_CLASS_SHOTS, min_count - queries)) < 2:
        return create_skipped_finding("The classes have too few images to differ in size.")
    shape = EpisodeShape(ways, large_shots, queries)
    runner = EpisodeRunner(learner, create_episode_sampler(learner, source, shape), shape, episodes, seed)

    classifier = "method"

    def compute_recalls(sizes: list[int]) -> list[Tensor]:
        """Return the calibrated and the raw recall [episode, class], for classes of these `sizes`."""

        def predict_calibrated_and_raw(episode: Episode) -> tuple[Prediction, Prediction]:
            nonlocal classifier
            raw_predictor = runner.fit_raw_predictor(episode)
            raw = runner.predict_queries(raw_predictor, episode)
            if min(sizes) == max(sizes):  # calibration does not change the argmax of a balanced task
                return raw, raw
            calibrated = runner.create_calibrated_predictor(episode, raw_predictor)
            if calibrated.two_covariance_mask is None:  # a temperature does not change the argmax
                return raw, raw
            classifier = "two-covariance"
            return runner.predict_queries(calibrated, episode), raw

        return [
            runner.compute_recall(concatenate_predictions(parts))
            for parts in zip(*runner.map_batches(sizes, predict_calibrated_and_raw), strict=True)
        ]

    rows = []
    for shots in (count for count in SMALL_CLASS_SHOTS if count < large_shots):
        (balanced, _), (imbalanced, raw) = (
            compute_recalls([shots] * ways),
            compute_recalls([shots] + [large_shots] * (ways - 1)),
        )
        scores = {
            "among_equals": balanced[:, :1],
            "beside_large": imbalanced[:, :1],
            "beside_large_raw": raw[:, :1],
            "lost": (balanced - imbalanced)[:, :1],
            "lost_raw": (balanced - raw)[:, :1],
            "accuracy_among_equals": balanced,
            "accuracy_beside_large": imbalanced,
        }
        rows.append({"shots": shots} | {name: bootstrap_mean(values) for name, values in scores.items()})
    return Finding({"large": large_shots, "episodes": episodes, "classifier": classifier, "by_shots": rows})
