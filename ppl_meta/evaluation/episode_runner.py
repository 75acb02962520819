"""Runs the same episodes with different class sizes, so that comparisons between sizes are paired."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ppl_meta.acceleration.execution import Execution, Result
from ppl_meta.calibration.outputs import Prediction
from ppl_meta.calibration.predictor import Predictor
from ppl_meta.data import EpisodeSampler
from ppl_meta.evaluation.episodes import create_episode_keys, estimate_episode_batch_size, map_episode_batches
from ppl_meta.evaluation.features import precompute_features
from ppl_meta.learners.base.learner import Learner
from ppl_meta.structures.episode import Episode, EpisodeShape
from ppl_meta.utils.metrics import compute_correctness
from ppl_meta.utils.parameters import Weights, get_weights


class EpisodeRunner:
    """A fixed list of episodes whose support sets can be truncated to any class sizes.

    Args:
        learner: The learner to run.
        sampler: The source of the classes.
        shape: The episode shape, with the maximum number of shots.
        episodes: The number of episodes.
        seed: The seed of the episodes.
        has_ood_queries: Whether the queries of one out-of-distribution class follow the others.
    """

    def __init__(
        self,
        learner: Learner,
        sampler: EpisodeSampler,
        shape: EpisodeShape,
        episodes: int,
        seed: int,
        has_ood_queries: bool = False,
    ) -> None:
        self.learner, self.seed, self.has_ood_queries, self.execution = (
            learner,
            seed,
            has_ood_queries,
            Execution(),
        )
        self.ways, self.max_shots, self.queries = shape
        self.weights: Weights = {name: value.detach() for name, value in get_weights(learner).items()}
        self.labels = torch.arange(self.ways).repeat_interleave(self.queries)
        self.keys = create_episode_keys(seed, episodes, learner.updates.device)
        sampler = sampler.with_shape(shape._replace(ways=self.ways + has_ood_queries))
        self.sampler = precompute_features(
            learner, sampler, self.keys.split(estimate_episode_batch_size(learner, sampler))
        )

    def map_batches(
        self, sizes: Sequence[int], function: Callable[[Episode], Result], subset: slice = slice(None)
    ) -> list[Result]:
        """Apply `function` to each batch of the episodes in `subset`, with classes truncated to `sizes`."""
        return map_episode_batches(
            self.sampler,
            self.keys[subset],
            self.seed,
            estimate_episode_batch_size(self.learner, self.sampler),
            lambda episode, *_: function(episode._replace(support=episode.support.truncate_classes(sizes))),
        )

    def fit_raw_predictor(self, episode: Episode) -> Predictor:
        """Adapt the learner to `episode`, and return its uncalibrated predictor."""
        state = self.learner.fit(self.weights, episode.support, episode.keys, self.execution)
        return Predictor(self.learner, self.weights, state)

    def create_calibrated_predictor(self, episode: Episode, raw_predictor: Predictor) -> Predictor:
        """Return the predictor that `predict` would use, reusing the adapted state of `raw_predictor`."""
        return Predictor.from_state(
            self.learner, raw_predictor.state, episode.support, self.execution, self.has_ood_queries
        )

    def predict_queries(self, predictor: Predictor, episode: Episode) -> Prediction:
        """Apply `predictor` to the queries of `episode`, with novelty scores if there are OOD queries."""
        return predictor(episode.query, self.execution, self.has_ood_queries)

    def select_in_distribution(self, prediction: Prediction) -> Tensor:
        """Return the log-probabilities [episode, query, class] of the in-distribution queries."""
        return prediction.log_probs[:, : len(self.labels)]

    def compute_recall(self, prediction: Prediction) -> Tensor:
        """Return the recall [episode, class] of `prediction`."""
        return (
            compute_correctness(self.select_in_distribution(prediction), self.labels)
            .unflatten(1, (self.ways, -1))
            .mean(2)
        )


def concatenate_predictions(parts: Sequence[Prediction]) -> Prediction:
    """Concatenate the log-probabilities and novelty scores of `parts`, in float64 on the CPU."""
    log_probs = torch.cat([part.log_probs for part in parts]).cpu().double()
    novelty = [part.novelty for part in parts if part.novelty is not None]
    return Prediction(log_probs, novelty=torch.cat(novelty).cpu().double() if novelty else None)
