"""Active learning: which images of an unlabelled pool to label next."""

import logging
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_meta.acceleration.execution import Execution
from ppl_meta.errors import IncompatibleError, InputError
from ppl_meta.evaluation.acquisition import ConjugateModel, find_near_duplicates, select_batch
from ppl_meta.learners.base.posterior import Posterior
from ppl_meta.learners.empirical_bayes import EmpiricalBayes
from ppl_meta.learners.prototype import PrototypeLearner
from ppl_meta.models.closed_form.isotropic import FeatureSummary
from ppl_meta.models.closed_form.statistics import ClassStatistics
from ppl_meta.structures.episode import SupportImages
from ppl_meta.utils.random import create_root_key, derive_keys, fork_seeded_rng

log = logging.getLogger("ppl_meta")

MAX_SUGGESTION_COUNT = 2000
_MIN_CANDIDATE_COUNT, _MAX_CANDIDATE_COUNT = 2048, 8192
_CANDIDATES_PER_SUGGESTION, _CANDIDATES_PER_CLASS = 4, 8
_CHUNK_SIZE = 2048

Embedding = Callable[[Tensor], Tensor]
"""Maps examples `[1, image, ...]` from `Posterior.like_support` to embeddings `[1, image, latent]`."""


def _fit_isotropic_model(
    embed: Embedding, embedded_support: SupportImages, is_network: bool
) -> tuple[ConjugateModel, Embedding, Tensor]:
    """Fit the isotropic model to `embedded_support`. Return it, `embed` with its scaling, and the inputs."""
    summary = FeatureSummary.from_support(embedded_support, is_network)
    model = ConjugateModel.from_statistics(summary.statistics, summary.get_hyperparameters())
    support_points = summary.scaling(embedded_support.images)[embedded_support.get_labels() >= 0]
    return model, lambda examples: summary.scaling(embed(examples)), support_points


def _fit_conjugate_model(posterior: Posterior) -> tuple[ConjugateModel, Embedding, Tensor]:
    """Return the conjugate model, the map to its embeddings, and the labelled images' `[image, latent]`."""
    learner, weights, execution = posterior.learner, posterior.predictor.weights, Execution(kernels=False)
    is_network = not (learner.image_shape and learner.image_shape.is_feature_vector)
    if isinstance(learner, PrototypeLearner | EmpiricalBayes):
        head, (head_weights, encoded, *_) = learner.head, learner.get_inference_state(posterior.state)
        support = head.embed_support(head_weights, encoded)

        def embed(examples: Tensor) -> Tensor:
            return head.embed_features(head_weights, learner.encode_queries(posterior.state, examples)).loc

        if learner.is_two_covariance:
            with head.enter_program_context(head_weights, training=False):
                prior = head.program.get_submodule("prior").get_hyperparameters(support)  # type: ignore[operator]
            model = ConjugateModel.from_statistics(ClassStatistics.from_support(support), prior)
            return model, embed, support.loc[support.mask]
        std = support.task_mean(support.var).sqrt()
        embedded = SupportImages(head.embed_features(head_weights, encoded.features).loc / std, encoded.slots)
        return _fit_isotropic_model(lambda examples: embed(examples) / std, embedded, is_network=True)
    posterior.examples("Adapt to the support set again.")
    assert posterior.support is not None
    if (view := learner.view(weights, posterior.support, execution)) is None:
        raise IncompatibleError(f"{type(learner).__name__} exposes no features, so it cannot suggest labels.")
    encoder_state, features = view
    return _fit_isotropic_model(
        lambda examples: learner.latent(weights, learner.viewed(weights, encoder_state, examples, execution)),
        features._replace(images=learner.latent(weights, features.images)),
        is_network,
    )


class _Candidates(NamedTuple):
    """A subset of the pool. The first axis of each field is the image."""

    indices: Tensor
    points: Tensor
    log_probs: Tensor

    def select(self, rows: Tensor) -> "_Candidates":
        return _Candidates(*(values[rows] for values in self))

    def sample_stratified(self, max_count: int, key: Tensor) -> "_Candidates":
        """Return up to `max_count` random images, taking each predicted class in turn."""
        order = derive_keys(key, self.indices).argsort()
        classes, by_class = self.log_probs.argmax(1)[order].sort(stable=True)
        ranks = torch.arange(len(order), device=order.device) - torch.searchsorted(classes, classes)
        return self.select(order[by_class[ranks.argsort(stable=True)[:max_count]]])


def validate_suggestion_count(count: int) -> None:
    """Raise `InputError` unless `count` is an integer from 1 to `MAX_SUGGESTION_COUNT`."""
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= count <= MAX_SUGGESTION_COUNT:
        raise InputError(f"count must be an integer from 1 to {MAX_SUGGESTION_COUNT:,}; got {count!r}.")


def _require_inductive_single_task(posterior: Posterior) -> None:
    if posterior.tasks is not None:
        raise InputError(f"This posterior is of a batch of {posterior.tasks} tasks. Adapt to a single task.")
    if len(posterior.classes) < 2:
        raise InputError(f"Suggestions need at least 2 classes; the posterior has only {posterior.classes}.")
    if posterior.learner.transductive:
        raise IncompatibleError(
            "This posterior is transductive: each prediction depends on the other queries, so the effect of "
            "one label is undefined."
        )


@torch.no_grad()
def suggest_from_batches(posterior: Posterior, batches: Iterable[Tensor], count: int, seed: int) -> list[int]:
    """Return `suggest_labels` for a pool in `batches` `[1, image, ...]` of validated inputs or features."""
    validate_suggestion_count(count)
    _require_inductive_single_task(posterior)
    device = posterior.like.device
    with fork_seeded_rng(posterior.seed, device):
        model, embed, support_points = _fit_conjugate_model(posterior)
    useful_count = max(_CANDIDATES_PER_SUGGESTION * count, _CANDIDATES_PER_CLASS * len(posterior.classes))
    max_count = min(max(useful_count, _MIN_CANDIDATE_COUNT), _MAX_CANDIDATE_COUNT)

    def iter_chunks() -> Iterator[_Candidates]:
        start = 0
        for chunk in (chunk for batch in batches for chunk in batch.split(_CHUNK_SIZE, 1)):
            examples = posterior.like_support(chunk)
            with fork_seeded_rng(posterior.seed, device):
                points = embed(examples)[0] / model.within_std
            indices = torch.arange(start, start := start + len(points), device=device)
            yield _Candidates(indices, points, posterior.log_predict_examples(examples[0]))

    # Subsampling after each chunk bounds the memory, whatever the size of the pool.
    candidates, key = None, create_root_key(seed, "suggest", device)
    for chunk in iter_chunks():
        merged = _Candidates(*map(torch.cat, zip(candidates, chunk, strict=True))) if candidates else chunk
        candidates = merged.sample_stratified(max_count, key)
    if candidates is None:
        return []
    is_duplicate = find_near_duplicates(model, candidates.points, support_points / model.within_std)
    indices, points, log_probs = candidates.select(~is_duplicate)
    if len(indices) < count:
        log.warning(
            "%d suggestions were requested, but only %d images are distinct from each other and from the "
            "support set.",
            count,
            len(indices),
        )
    if not len(indices):
        return []
    return indices[select_batch(model, points, log_probs, min(count, len(indices)))].tolist()


def suggest_labels(posterior: Posterior, images: Any, count: int = 10, seed: int = 0) -> list[int]:
    """Select the unlabelled images whose labels are expected to improve the predictions most.

    The criterion is the expected decrease of the Brier score on `images`. Each selection conditions on the
    earlier ones, and near-duplicates of another image or of a support image are excluded.

    Args:
        posterior: The posterior of a single task, given the images that are labelled so far.
        images: The unlabelled pool, in any form that `predict` takes.
        count: The number of images to select, at most 2,000.
        seed: The seed of the subsample from which a pool of thousands of images is selected.

    Returns:
        Indices of `images`, in the order of selection. There are fewer than `count` only if the pool has too
        few distinct images. Pass those images and their labels to `posterior.update`.
    """
    _require_inductive_single_task(posterior)  # a batch would otherwise fail on the shape of `images`
    return suggest_from_batches(posterior, posterior.iter_batches(images), count, seed)
