"""Short training runs that check whether combinations of parts learn with a method's preset."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from ppl_meta.data import Dataset
from ppl_meta.errors import IncompatibleError
from ppl_meta.evaluation.episodes import Evaluation, evaluate
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.registry import available
from ppl_meta.studies.jobs import Settings, resolve_method_settings
from ppl_meta.training.config import Training
from ppl_meta.training.meta_training import meta_train
from ppl_meta.training.methods import create_learner_from_settings
from ppl_meta.training.run import Run
from ppl_meta.training.specs import merge_settings

PART_KINDS = "prior", "guide", "likelihood", "objective"
MAX_INITIAL_LOSS_RATIO = 5
"""The upper limit on `initial_loss / chance_loss`."""
_NEGLIGIBLE_LEARNING_RATES = {"learning_rate": 1e-30, "hyperprior_rate": 1e-30}


class TrialResult(NamedTuple):
    """The result of `trial`.

    Attributes:
        initial_loss: The training loss of the untrained learner.
        chance_loss: The loss of a uniform prediction.
        skipped_update_count: The number of updates that the optimizer skipped.
        untrained: The validation scores before training, or None if there were no updates.
        trained: The validation scores after training, or None if there were no updates.
    """

    initial_loss: float
    chance_loss: float
    skipped_update_count: int = 0
    untrained: Evaluation | None = None
    trained: Evaluation | None = None

    @property
    def fault(self) -> str | None:
        """The first check that failed, or None if all passed."""
        if not self.initial_loss < MAX_INITIAL_LOSS_RATIO * self.chance_loss:
            return "starts far off"
        if self.skipped_update_count:
            return "skips updates"
        # Compare accuracies, because the loss also falls if only the scale of the logits is learned.
        if self.trained and self.untrained and self.trained.accuracy <= self.untrained.accuracy:
            return "does not improve"
        return None

    def __str__(self) -> str:
        text = f"initial loss {self.initial_loss:.3g}"
        if self.trained and self.untrained:
            text += f", accuracy {self.untrained.accuracy:.1%} → {self.trained.accuracy:.1%}"
        return f"{text}: {self.fault or 'passed'}"


def trial(method: str, data: Dataset, changes: dict, updates: int, episodes: int) -> TrialResult:
    """Train `method` briefly, and evaluate it on the validation split before and after.

    The untrained baseline has processed a batch, because batch-norm statistics alone raise its accuracy.

    Args:
        method: The name of a built-in method.
        data: The data set.
        changes: Overrides of the method's preset.
        updates: The number of updates. With 0, only the initial loss is measured.
        episodes: The number of episodes in each evaluation.

    Returns:
        The losses and scores. Its `fault` describes the first check that failed, or is None.
    """

    def train_learner(iterations: int, validate_every: int, **learning_rates: float) -> Run:
        budget: Settings = {
            "iterations": iterations,
            "validate_every": validate_every,
            "warm_up": 0,
            "validation_episodes": 2,
            "validation_queries": 1,
        }
        settings = resolve_method_settings(method, data, changes | budget | learning_rates)
        learner, training = create_learner_from_settings(settings)
        return meta_train(learner, data, progress=False, **training)

    untrained_run = train_learner(1, 1, **_NEGLIGIBLE_LEARNING_RATES)
    if getattr(untrained_run.learner, "standardise", False):  # the first batch initializes the scale
        untrained_run = train_learner(2, 1, **_NEGLIGIBLE_LEARNING_RATES)
    class_counts = untrained_run.config.training["ways"], untrained_run.config.learner.get("classes") or 1
    losses = untrained_run.history[-1]["loss"], sum(map(math.log, class_counts))
    if not updates:
        return TrialResult(*losses)
    trained_run = train_learner(updates, updates)
    return TrialResult(
        *losses,
        sum(record["skipped"] for record in trained_run.history),
        *(
            evaluate(run.learner, run.dataset.val, episodes, queries=5)
            for run in (untrained_run, trained_run)
        ),
    )


def _is_compatible(method: str, dataset: Dataset, overrides: Settings) -> bool:
    """Return whether `method` with `overrides` passes the checks that precede training."""
    try:
        learner, training = create_learner_from_settings(resolve_method_settings(method, dataset, overrides))
        learner.build(dataset.train.image_shape).check_trainable(Training.checked(training).episode_shape)
    except IncompatibleError:
        return False
    return True


def combinations(
    method: str, data: Dataset, changes: dict, shots: tuple[int, ...], cover: int
) -> Iterator[dict]:
    """Generate a greedy covering array of the compatible combinations of parts and shots.

    Args:
        method: The name of a built-in method.
        data: The data set.
        changes: Overrides that all combinations share. A part that they set is not varied.
        shots: The numbers of shots to combine with the parts.
        cover: The strength of the array. With 2, every compatible pair of choices occurs at least once.

    Yields:
        Each combination, as overrides of the method's preset.
    """
    learner, _ = create_learner_from_settings(resolve_method_settings(method, data, changes))
    axes: list[list[tuple[str, Any]]] = [
        [(kind, name) for name in available()[kind + "s"]]
        for kind in PART_KINDS
        if isinstance(learner, PrototypeLearner) and kind not in changes
    ]
    candidates = list(itertools.product(*axes, [("shots", count) for count in shots]))
    random.Random(0).shuffle(candidates)
    covered: set[tuple] = set()

    def get_uncovered_subsets(candidate: tuple) -> set[tuple]:
        return set(itertools.combinations(candidate, min(cover, len(candidate)))) - covered

    while candidates := list(filter(get_uncovered_subsets, candidates)):
        best = max(candidates, key=lambda candidate: len(get_uncovered_subsets(candidate)))
        candidates.remove(best)
        if _is_compatible(method, data, merge_settings(changes, dict(best))):
            covered |= get_uncovered_subsets(best)
            yield dict(best)
