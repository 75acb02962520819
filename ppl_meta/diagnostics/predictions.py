"""Collects a learner's predictions on the evaluation episodes, for the calibration checks."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.predictor import Predictor
from ppl_meta.data import EpisodeSampler, Split
from ppl_meta.evaluation.episodes import map_adapted_episodes
from ppl_meta.learners.base.core import LearnerCore
from ppl_meta.learners.base.learner import Learner
from ppl_meta.learners.base.posterior import require_no_nan
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.structures.episode import Episode, EpisodeShape
from ppl_meta.utils.metrics import compute_entropy

ShiftFunction = Callable[[Tensor, Tensor], Tensor]

CLEAN_CONDITION = "clean"


class Predictions(NamedTuple):
    """Tensors of shape [episode, query, ...]. The `stranger_*` fields are for out-of-distribution queries."""

    log_probs: Tensor
    labels: Tensor
    data_entropy: Tensor | None = None
    """The mean entropy of the predictions under each posterior draw.

    For a model with no closed-form predictive, the entropies are of the first query of each class only.
    """
    total_entropy: Tensor | None = None
    """The entropy of the mean prediction over draws."""
    novelty: Tensor | None = None
    stranger_log_probs: Tensor | None = None
    stranger_novelty: Tensor | None = None
    rates: Tensor | None = None
    """The inner learning rates [episode, step], from one draw of the hyperprior."""
    votes: Tensor | None = None


def _has_expensive_draws(learner: LearnerCore) -> bool:
    """Return whether per-draw predictions run the model on each query, which can be done for a subset."""
    return (
        isinstance(learner, PrototypeLearner)
        and learner.head.program.structure.predictive_strategy != "closed form"
        and not (learner.transductive or learner.hyperprior)
    )


def _predict_batch(
    predictor: Predictor, query: Tensor, labels: Tensor, ood_query: Tensor | None
) -> Predictions:
    stride = labels.shape[1] // int(labels.max() + 1) if _has_expensive_draws(predictor.learner) else 1
    log_probs, draws, novelty, rates, votes = predictor(query, Execution(), novelty=True, draws=stride == 1)
    if stride > 1:
        draws = predictor(query[:, ::stride], Execution(), draws=True).draws
    result = Predictions(require_no_nan(log_probs), labels, novelty=novelty)
    if rates is not None and votes is not None:
        result = result._replace(rates=rates[0], votes=votes[0])
    if draws is not None:
        result = result._replace(
            data_entropy=compute_entropy(draws).mean(0),
            total_entropy=compute_entropy(draws.exp().mean(0).log()),
        )
    if ood_query is None:
        return result
    # A transductive learner would otherwise normalize the OOD queries by their own statistics.
    context = query if predictor.learner.transductive else query[:, :0]
    ood_prediction = predictor(torch.cat([context, ood_query], 1), Execution(), novelty=True)
    ood_slice = slice(context.shape[1], None)
    ood_novelty = None if ood_prediction.novelty is None else ood_prediction.novelty[:, ood_slice]
    return result._replace(
        stranger_log_probs=ood_prediction.log_probs[:, ood_slice], stranger_novelty=ood_novelty
    )


def collect_predictions(
    learner: Learner,
    source: Split,
    shape: EpisodeShape,
    episodes: int,
    seed: int = 0,
    shifts: Mapping[str, ShiftFunction] | None = None,
    progress: bool = False,
) -> dict[str, Predictions]:
    """Predict the queries of fixed episodes, both unchanged and under each distribution shift.

    Args:
        learner: The learner that predicts.
        source: The split to sample episodes from.
        shape: The episodes' ways, shots and queries.
        episodes: The number of episodes.
        seed: The seed of the episodes, as for `evaluate`.
        shifts: Functions of the query images and the tasks' keys, by name. Support sets are not shifted.
        progress: Whether to show a progress bar.

    Returns:
        The predictions under the key "clean" and under each shift's name.
    """
    device, dtype = learner.updates.device, learner.updates.dtype
    sampler, ood_sampler = EpisodeSampler(source.reframed(learner.framing), shape, device, dtype), None
    if len(source.classes) > shape.ways:  # one more way adds a class and leaves the others unchanged
        ood_sampler = sampler.with_shape(shape._replace(ways=shape.ways + 1))
    conditions: dict[str, ShiftFunction] = {CLEAN_CONDITION: lambda images, keys: images, **(shifts or {})}

    def predict_conditions(episode: Episode, state: Any, keys: Tensor) -> list[Predictions]:
        images, query_count = (
            (episode if ood_sampler is None else ood_sampler.sample_episode(keys)).query,
            episode.query.shape[1],
        )
        shifted = [shift(images, keys) for shift in conditions.values()]
        predictor = Predictor.from_state(learner, state, episode.support, Execution(), novelty=True)
        return [
            _predict_batch(
                predictor,
                queries[:, :query_count],
                episode.labels,
                queries[:, query_count:] if ood_sampler else None,
            )
            for queries in shifted
        ]

    def concatenate_batches(parts: tuple[Tensor | None, ...]) -> Any:
        if parts[0] is None:
            return None
        values = torch.cat([part for part in parts if part is not None]).cpu()
        return values.double() if values.is_floating_point() else values

    batches = map_adapted_episodes(learner, sampler, episodes, seed, predict_conditions, progress)
    return {
        name: Predictions(*map(concatenate_batches, zip(*parts, strict=True)))
        for name, parts in zip(conditions, zip(*batches, strict=True), strict=True)
    }
