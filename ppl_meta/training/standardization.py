"""Re-estimate a trained learner's within-class variance on unaugmented embeddings.

The running statistics of training come from augmented images and lag behind the weights. They can double the
within-class variance, which shrinks a small class so far towards the center that it loses recall.
"""

import torch
from torch import Tensor

from ppl_meta.data import EpisodeSampler
from ppl_meta.evaluation.episode_runner import EpisodeRunner
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.structures.episode import Episode, EpisodeShape
from ppl_meta.utils.parameters import select_by_prefix

_SEED, _MAX_EPISODE_COUNT, _MAX_SHOT_COUNT = 5, 64, 10


@torch.no_grad()
def measure_standardization(learner: PrototypeLearner, validation: EpisodeSampler, episodes: int) -> None:
    """Set the standardization's `tempering` in `learner` from at most `episodes` episodes of `validation`."""
    shape = EpisodeShape(validation.shape.ways, min(_MAX_SHOT_COUNT, min(validation.source.counts) - 1), 1)
    runner = EpisodeRunner(learner, validation, shape, min(episodes, _MAX_EPISODE_COUNT), _SEED)

    def measure_batch(episode: Episode) -> Tensor:
        _, encoded = learner.view(runner.weights, episode.merge_support_and_queries(), runner.execution)
        stats = learner.estimate_standardization(select_by_prefix("head", runner.weights), *encoded[:2])
        return len(episode.keys) * stats["tempering"]

    batches = runner.map_batches([shape.shots] * shape.ways, measure_batch)
    # The center and the prototypes' scale stay, as they define the coordinates of the learned prior.
    learner.head.get_buffer("standardisation.tempering").copy_(torch.stack(batches).sum() / len(runner.keys))
