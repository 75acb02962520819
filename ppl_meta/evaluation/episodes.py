"""The episode loop, and `evaluate`, which scores a learner on fixed episodes."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ppl_meta.acceleration.devices import create_evaluation_execution
from ppl_meta.acceleration.execution import Execution, Result
from ppl_meta.calibration.predictor import Predictor
from ppl_meta.component.settings import EpisodeCount, Probability, Seed, validate_setting
from ppl_meta.data import EpisodeSampler, Split
from ppl_meta.data.test_time_views import describe_view_averaging
from ppl_meta.evaluation.features import create_episode_sampler, precompute_features
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.base.posterior import require_no_nan
from ppl_meta.structures.episode import Episode, EpisodeShape, PerClassCount, UnlabeledPerClassCount, WayCount
from ppl_meta.utils import metrics
from ppl_meta.utils.memory import get_max_batch_pixels, map_batches_with_oom_retry, wrap_oom_errors
from ppl_meta.utils.notebook import render_html_table
from ppl_meta.utils.parameters import get_weights
from ppl_meta.utils.random import create_root_key, fork_seeded_rng, split_keys

DEFAULT_QUERY_COUNT = 15
_KEY_CHUNK_SIZE = 64


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The predictions of `evaluate`, and the metrics derived from them."""

    log_probs: Tensor = field(repr=False)
    """The predicted log-probabilities, of shape [episode, query, class]."""
    labels: Tensor = field(repr=False)
    """The true class indices, of shape [episode, query]."""
    shape: EpisodeShape
    """The episodes' ways, labelled shots and queries."""
    transductive: bool
    """Whether a query's prediction depended on the other queries."""
    mirror_average: bool = False
    """Whether each image's features were averaged with those of its horizontal flip."""
    shift_average: int = 0
    """The translation in pixels over which features were averaged, or 0 for none."""
    label_noise: float = 0.0
    """The fraction of support labels that were wrong."""
    mixed: bool = False
    """Whether the shots and the label noise are upper limits that varied between episodes."""
    unlabelled: int = 0
    """The number of unlabelled support images per class."""

    @property
    def episode_accuracy(self) -> Tensor:
        """The accuracy of each episode, of shape [episode]."""
        return metrics.compute_correctness(self.log_probs, self.labels).mean(1)

    @property
    def episode_nll(self) -> Tensor:
        """The mean negative log-likelihood of each episode's queries, of shape [episode]."""
        return metrics.compute_log_loss(self.log_probs, self.labels).mean(1)

    @property
    def accuracy(self) -> float:
        """The mean accuracy, as a fraction."""
        return float(self.episode_accuracy.mean())

    @property
    def ci95(self) -> float:
        """The half-width of the accuracy's 95% confidence interval over episodes."""
        return metrics.compute_ci95_half_width(self.episode_accuracy)

    @property
    def nll(self) -> float:
        """The mean negative log-likelihood per query, in nats."""
        return float(self.episode_nll.mean())

    def summary(self) -> dict[str, Any]:
        """Return the metrics and the episode settings, as `ppl-meta evaluate --json` prints them."""
        bins = metrics.compute_reliability_bins(self.log_probs.flatten(0, 1), self.labels.flatten())
        return {
            "accuracy": self.accuracy,
            "ci95": self.ci95,
            "nll": self.nll,
            "brier": float(metrics.compute_brier_score(self.log_probs, self.labels).mean()),
            "ece": float(bins.ece),
            "mce": float(bins.mce),
            "episodes": len(self.labels),
            **self.shape._asdict(),
            "transductive": self.transductive,
            "mirror_average": self.mirror_average,
            "shift_average": self.shift_average,
            "label_noise": self.label_noise,
            "unlabelled": self.unlabelled,
            "mixed": self.mixed,
        }

    @property
    def _task_description(self) -> str:
        limit = "up to " * self.mixed
        noise = f" with {limit}{self.label_noise:.0%} wrong labels" if self.label_noise else ""
        noise += f" with {self.unlabelled} unlabelled images a class" if self.unlabelled else ""
        return f"{self.shape.ways}-way {limit}{self.shape.shots}-shot{noise}"

    @property
    def _mode_description(self) -> str:
        kind = "transductive" if self.transductive else "inductive"
        return ", ".join([kind, *describe_view_averaging(self.mirror_average, self.shift_average)])

    def _repr_html_(self) -> str:
        summary, kind = self.summary(), self._mode_description
        title = f"{len(self.labels)} episodes, {self._task_description}, {kind}"
        scores = {name: f"{summary[name.lower()]:.3f}" for name in ("NLL", "Brier", "ECE", "MCE")}
        return render_html_table(title, {"Accuracy": f"{self.accuracy:.2%} ± {self.ci95:.2%} (95%)"} | scores)

    def __str__(self) -> str:
        return (
            "accuracy {accuracy:.2%} ± {ci95:.2%}, NLL {nll:.3f}, Brier {brier:.3f}, ECE {ece:.3f}, "
            "MCE {mce:.3f} ({tasks}, {episodes} episodes, {kind})"
        ).format(**self.summary(), tasks=self._task_description, kind=self._mode_description)


def create_episode_keys(seed: int, episodes: int, device: torch.device) -> Tensor:
    """Return the keys [episode] of `seed`. Key i is the same for any learner, device and `episodes`."""
    return split_keys(create_root_key(seed, "evaluate", device), (episodes,))


def sample_episodes(sampler: EpisodeSampler, keys: Tensor) -> tuple[Episode, list[list[str]]]:
    """Return the batch of episodes for `keys`, and each episode's class names in label order."""
    batch = sampler.fetch_batch(keys)
    names = [[sampler.source.classes[index] for index in row] for row in batch.classes.tolist()]
    return sampler.sample_episode(keys, batch), names


def resolve_evaluation_shape(
    learner: Learner, source: Split, ways: int | None, shots: int | None, queries: int | None
) -> EpisodeShape:
    """Validate the episode shape. None means the learner's `ways` or `shots`, or up to 15 `queries`."""
    ways = validate_setting("ways", WayCount, learner.episode_shape.ways if ways is None else ways)
    shots = validate_setting("shots", PerClassCount, learner.episode_shape.shots if shots is None else shots)
    if queries is None:
        queries = max(1, min(DEFAULT_QUERY_COUNT, min(source.counts, default=0) - shots))
    return EpisodeShape(ways, shots, validate_setting("queries", PerClassCount, queries))


def create_evaluation_sampler(
    learner: Learner,
    source: Split,
    shape: EpisodeShape,
    seed: int,
    label_noise: float,
    mixed: bool = False,
    unlabelled: int = 0,
) -> EpisodeSampler:
    """Validate the user's settings, build `learner` if necessary, and return a sampler of `source`."""
    learner.build(source.reframed(learner.framing).image_shape, seed, shape.ways)
    if unlabelled := validate_setting("unlabelled", UnlabeledPerClassCount, unlabelled):
        learner.require_unlabelled()
    label_noise = validate_setting("label_noise", Probability, label_noise)
    sampler = create_episode_sampler(learner, source, shape).with_mixed_shots(shape.shots if mixed else None)
    return sampler.with_label_noise(label_noise, mixed).with_unlabelled(unlabelled)


def estimate_episode_batch_size(learner: Learner, sampler: EpisodeSampler) -> int:
    """Return the number of episodes of `sampler` that fit the memory budget of the learner's device."""
    (ways, shots, queries), budget = sampler.shape, get_max_batch_pixels(learner.updates.device)
    pixels_per_image = (
        sampler.source.framing.size**2 * learner.copies
        if sampler.has_images and not sampler.source.framing.features
        else max(48, 4 * ways, sampler.values.shape[1] // 16) * learner.copies
    )
    draw_cost = 0 if sampler.has_images else getattr(learner, "draws", 0) * sampler.values.shape[1] // 4
    return max(1, budget // (ways * max((shots + queries) * pixels_per_image, draw_cost)))


def map_episode_batches(
    sampler: EpisodeSampler,
    keys: Tensor,
    seed: int,
    batch_size: int | None,
    function: Callable[[Episode, Tensor, int], Result],
) -> list[Result]:
    """Return `function(episode, batch_keys, start_index)` for each batch of `keys`, without gradients.

    Args:
        sampler: The source of the episodes.
        keys: The episodes' keys, of shape [episode].
        seed: The global RNG is seeded with `seed + start_index` for each batch.
        batch_size: The initial batch size, which halves when memory runs out. None means a single batch.
        function: The function to apply.
    """

    def run_batch(batch_keys: Tensor, start: int) -> Result:
        with torch.no_grad(), fork_seeded_rng(seed + start, keys.device):
            episode = sampler.sample_episode(batch_keys, sampler.fetch_batch(batch_keys, traceable=False))
            return function(episode, batch_keys, start)

    return (
        list(map_batches_with_oom_retry(keys, batch_size, run_batch)) if batch_size else [run_batch(keys, 0)]
    )


def map_adapted_episodes(
    learner: Learner,
    sampler: EpisodeSampler,
    episodes: int,
    seed: int,
    function: Callable[[Episode, Any, Tensor], Result],
    progress: bool = False,
    single_batch: bool = False,
    execution: Execution | None = None,
) -> list[Result]:
    """Adapt `learner` to each batch of the `episodes` of `seed`, and apply `function(episode, state, keys)`.

    Batches are as large as the memory budget allows, unless `single_batch` is set.
    """
    execution, keys = execution or Execution(), create_episode_keys(seed, episodes, learner.updates.device)
    progress_bar = tqdm(desc="Evaluating", total=episodes, leave=False, disable=None if progress else True)

    def adapt_and_apply(episode: Episode, batch_keys: Tensor, start: int) -> Result:
        start_time = time.perf_counter()
        execution.load_compiled_stages()
        weights = {name: value.detach() for name, value in get_weights(learner).items()}
        result = function(episode, learner.fit(weights, episode.support, episode.keys, execution), batch_keys)
        if start:  # the first batch's time includes loading the kernels
            seconds = time.perf_counter() - start_time
            execution.report_remaining_time(seconds * (episodes - start) / len(batch_keys))
        progress_bar.update(len(batch_keys))
        return result

    with progress_bar:
        batch_size = None if single_batch else estimate_episode_batch_size(learner, sampler)
        return map_episode_batches(sampler, keys, seed, batch_size, adapt_and_apply)


def evaluate_episodes(
    learner: Learner,
    sampler: EpisodeSampler,
    episodes: int,
    seed: int,
    progress: bool = False,
    execution: Execution | None = None,
    raw: bool = True,
) -> Evaluation:
    """Score `learner` on the first `episodes` of `seed` from `sampler`. `raw` skips the calibration."""
    execution = execution or Execution()

    def classify_queries(episode: Episode, state: Any, keys: Tensor) -> tuple[Tensor, Tensor]:
        if raw:
            return learner.log_probs(learner.prepared(state), episode.query, execution), episode.labels
        predictor = Predictor.from_state(learner, state, episode.support, execution, novelty=False)
        return predictor(episode.query, execution).log_probs, episode.labels

    with wrap_oom_errors("Evaluation", "ways, shots or queries"):
        keys = create_episode_keys(seed, episodes, learner.updates.device)
        sampler = precompute_features(learner, sampler, keys.split(_KEY_CHUNK_SIZE))
        batches = map_adapted_episodes(
            learner, sampler, episodes, seed, classify_queries, progress, execution=execution
        )
    log_probs, labels = (torch.cat(parts).cpu() for parts in zip(*batches, strict=True))
    inference_mode = learner.transductive, learner.mirror_average, learner.shift_average
    return Evaluation(log_probs.double(), labels, sampler.labelled_shape, *inference_mode)


@torch.inference_mode(False)
def evaluate(
    learner: Learner,
    source: Split,
    episodes: int = 600,
    *,
    ways: int | None = None,
    shots: int | None = None,
    queries: int | None = None,
    seed: int = 0,
    progress: bool = False,
    raw: bool = False,
    unlabelled: int = 0,
    label_noise: float = 0.0,
    mixed: bool = False,
) -> Evaluation:
    """Adapt to each of a fixed list of episodes and score its queries, on the learner's device.

    Args:
        learner: A trained learner, or one that needs no training.
        source: The split to sample episodes from, such as `dataset.test`.
        episodes: The number of episodes.
        ways: The number of classes per episode. Defaults to the learner's validation setting.
        shots: The number of support images per class. Defaults to the learner's validation setting.
        queries: The number of queries per class. Defaults to 15, or fewer if a class is too small.
        seed: The seed of the episodes. For a given seed, episode i is the same for every learner.
        progress: Whether to show a progress bar.
        raw: Whether to score the uncalibrated probabilities instead of those of `predict`.
        unlabelled: The number of additional unlabelled support images per class, for a semi-supervised model.
        label_noise: The fraction of each class's support images, rounded down, that come from the episode's
            other classes.
        mixed: Whether episodes vary as in training, with `shots` and `label_noise` as upper limits.

    Returns:
        The predictions and their metrics.
    """
    episodes, seed = (
        validate_setting("episodes", EpisodeCount, episodes),
        validate_setting("seed", Seed, seed),
    )
    shape = resolve_evaluation_shape(learner, source, ways, shots, queries)
    sampler = create_evaluation_sampler(learner, source, shape, seed, label_noise, mixed, unlabelled)
    with closing(create_evaluation_execution(learner.updates.device)) as execution:
        evaluation = evaluate_episodes(learner, sampler, episodes, seed, progress, execution, raw)
    require_no_nan(evaluation.log_probs)
    return replace(
        evaluation, label_noise=sampler.label_noise, mixed=mixed, unlabelled=sampler.unlabeled_count
    )
