"""The learning rates and ensemble votes that a hyperprior assigns to fixed episodes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_meta.acceleration.execution import Execution
from ppl_meta.component.settings import EpisodeCount, Seed, validate_setting
from ppl_meta.data import EpisodeSampler, Split
from ppl_meta.errors import InputError
from ppl_meta.evaluation.episodes import (
    create_evaluation_sampler,
    map_adapted_episodes,
    resolve_evaluation_shape,
)
from ppl_meta.learners.base.learner import Learner
from ppl_meta.structures.episode import Episode


class Schedules(NamedTuple):
    """Tensors of shape [episode, step]. A stochastic hyperprior has one row per draw and episode."""

    rates: Tensor
    votes: Tensor


def collect_schedules(learner: Learner, sampler: EpisodeSampler, episodes: int, seed: int) -> Schedules:
    """Return the schedules of `learner` for the first `episodes` of `seed` from `sampler`."""

    def predict_schedule(episode: Episode, state: Any, keys: Tensor) -> tuple[Any, Any]:
        prediction = learner.explain(state, episode.query, Execution())
        return prediction.rates, prediction.votes

    batches = map_adapted_episodes(learner, sampler, episodes, seed, predict_schedule)
    return Schedules(*(torch.cat(parts, 1).flatten(0, 1).cpu() for parts in zip(*batches, strict=True)))


@torch.inference_mode(False)
def schedules(
    learner: Learner,
    source: Split,
    episodes: int = 100,
    *,
    ways: int | None = None,
    shots: int | None = None,
    label_noise: float = 0.0,
    seed: int = 0,
) -> Schedules:
    """Return the rate α and the vote v of each inner step, on fixed episodes.

    Args:
        learner: A learner with a hyperprior.
        source: The split to sample episodes from.
        episodes: The number of episodes.
        ways: The number of classes per episode. Defaults to the learner's.
        shots: The number of support images per class. Defaults to the learner's.
        label_noise: The fraction of wrong support labels, as for `evaluate`.
        seed: The seed of the episodes.

    Returns:
        `rates` and `votes`, each of shape [episode, step].
    """
    if getattr(learner, "hyperprior", None) is None:
        raise InputError("This learner has no hyperprior, so every task has the same schedule.")
    episodes, seed = (
        validate_setting("episodes", EpisodeCount, episodes),
        validate_setting("seed", Seed, seed),
    )
    shape = resolve_evaluation_shape(learner, source, ways, shots, None)
    sampler = create_evaluation_sampler(learner, source, shape, seed, label_noise)
    return collect_schedules(learner, sampler, episodes, seed)
