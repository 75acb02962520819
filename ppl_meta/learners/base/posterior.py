"""The result of adapting a learner to a support set, which predicts queries and accepts more examples."""

import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.outputs import Prediction
from ppl_meta.calibration.predictor import Predictor, summarize_support
from ppl_meta.calibration.temperature import Calibration
from ppl_meta.data.columns import FeatureNames
from ppl_meta.data.inputs import Inputs, concatenate_batches, convert_to_inputs, validate_pixel_range
from ppl_meta.data.labels import encode_labels, match_labels_to_classes
from ppl_meta.errors import DivergenceError, InputError
from ppl_meta.learners.base.core import LearnerCore
from ppl_meta.learners.base.input_imputation import (
    impute_queries,
    impute_updated_support,
    mark_imputed_rows_novel,
)
from ppl_meta.structures.episode import (
    UNLABELED_INDEX,
    InputKind,
    SupportImages,
)
from ppl_meta.utils.duplicates import compute_duplicate_mask
from ppl_meta.utils.memory import MAX_QUERY_PIXELS
from ppl_meta.utils.parameters import Weights
from ppl_meta.utils.random import create_root_key, fork_seeded_rng

log = logging.getLogger("ppl_meta")


_MAX_SCORES_PER_CHUNK = 2**17
_MIN_NUMEL_FOR_KERNELS = 2**21  # smaller inputs finish in less time than the kernels take to load


def _create_execution(images: Tensor) -> Execution:
    return Execution(kernels=images.numel() >= _MIN_NUMEL_FOR_KERNELS)


def fit_predictor(
    learner: LearnerCore, weights: Weights, calibration: Calibration | None, support: SupportImages, seed: int
) -> tuple[Predictor, SupportImages]:
    """Adapt `learner` to `support` under `weights`.

    Returns:
        The predictor, and the support set to store for refitting. Images are stored as features if those are
        independent of the task.
    """
    device, execution = support.images.device, _create_execution(support.images)
    # All tasks share one key, so that a task's result does not depend on its index in the batch.
    keys = create_root_key(seed, "adapt", device).expand(len(support.images))
    with torch.no_grad(), fork_seeded_rng(seed, device):
        summary, encoded = summarize_support(learner, calibration, weights, support, execution)
        if encoded.kind is InputKind.PIXELS and learner.encodes_images_alone:
            _, encoded = learner.view(weights, encoded, execution) or (None, encoded)
        state = learner.fit(weights, encoded, keys, execution)
    stored_support = encoded if support.kind is InputKind.PIXELS else support
    return Predictor(learner, weights, state, calibration, summary), stored_support


@dataclass(frozen=True, eq=False)
class Posterior[State]:
    """An immutable learner state adapted to one task or a batch, with its own copy of the weights."""

    predictor: Predictor = field(repr=False)
    """The adapted state, with the weights and the calibration that map it to probabilities."""
    classes: tuple[Hashable, ...]
    """The sorted labels, in the order of the class axis."""
    tasks: int | None
    """The batch size, or None for a single task, whose outputs have no task axis."""
    seed: int
    """The `seed` that was passed to `adapt`."""
    like: Tensor = field(repr=False)
    """An empty tensor with the state's device and dtype."""
    support: SupportImages | None = field(default=None, repr=False)
    """A single task's support set, for `update`. It holds features if those are independent of the task."""
    feature_names: FeatureNames = field(default=(), repr=False)
    """The column names of the training data or the support set, by which later tables are matched."""
    batch_support: SupportImages | None = field(default=None, repr=False)
    """A batch's feature vectors, which are the reference for imputing extreme values in queries."""

    @property
    def learner(self) -> LearnerCore[State]:
        """The learner that was adapted."""
        return self.predictor.learner

    @property
    def state(self) -> State:
        """The result of the learner's `fit`."""
        return self.predictor.state

    @property
    def classifier(self) -> str:
        """The source of the probabilities: "method" or "two-covariance".

        It is "two-covariance" if, in any task, that model replaces a published method's classifier because
        the classes have unequal sizes.
        """
        return "method" if self.predictor.two_covariance_mask is None else "two-covariance"

    def raw(self) -> "Posterior[State]":
        """Return this posterior without calibration, so that it gives the method's raw predictions."""
        return replace(self, predictor=replace(self.predictor, calibration=None, summary=None))

    def examples(self, advice: str = "") -> tuple[Tensor, Tensor]:
        """Return the labelled support examples `[image, ...]` and their class indices `[image]`.

        Raises:
            InputError: If the posterior stores no examples. The message ends with `advice`.
        """
        if self.tasks is not None:
            raise InputError(f"This posterior is of a batch of tasks, so it stores no examples. {advice}")
        if self.support is None:
            reason = (
                "it was stored by a release that kept no features"
                if self.learner.encodes_images_alone
                else f"{type(self.learner).__name__}'s features depend on the whole support set, "
                "and a posterior's file holds no images"
            )
            raise InputError(f"This posterior needs its old images: {reason}. {advice}")
        indices = self.support.get_labels()[0]
        return self.support.images[0, indices >= 0], indices[indices >= 0]

    def like_support(self, images: Tensor) -> Tensor:
        """Encode `images` `[1, image, ...]` if the support set is stored as features, or return them."""
        if self.support is None or self.support.kind is not InputKind.ENCODED:
            return images
        with torch.no_grad(), fork_seeded_rng(self.seed, images.device):
            single_class = SupportImages.from_class_major(images[:, None])
            encoded = self.learner.view(self.predictor.weights, single_class, _create_execution(images))
        assert encoded is not None
        return encoded[1].images

    @torch.inference_mode(False)
    def refitted(
        self, examples: Tensor, indices: Tensor, classes: tuple[Hashable, ...], side: Any = None
    ) -> Self:
        """Return the posterior for other labelled examples, under the same weights and calibration.

        The unlabelled images and the side information of this posterior are retained.

        Args:
            examples: The examples `[image, ...]`, in the representation that `like_support` returns.
            indices: The index `[image]` of each example's class in `classes`.
            classes: The sorted labels.
            side: Side information to add, as a mapping from class to vector.
        """
        previous, stored = self.predictor, self.support
        if stored is not None and stored.unlabelled is not None:
            unlabelled = stored.images[0, stored.unlabelled[0]]
            examples = torch.cat([unlabelled, examples])
            indices = torch.cat([indices.new_full([len(unlabelled)], UNLABELED_INDEX), indices])
        if stored is not None and stored.side is not None:
            side = dict(zip(self.classes, stored.side[0].cpu(), strict=True)) | dict(side or {})
        support = self.learner.support_from(examples[None], indices[None], classes, side).drop_duplicates()
        predictor, support = fit_predictor(
            self.learner, previous.weights, previous.calibration, support, self.seed
        )
        return replace(self, predictor=predictor, classes=classes, support=support)

    @torch.inference_mode(False)
    def update(self, images: Any, labels: Any, side: Mapping[Any, Any] | None = None) -> Self:
        """Add examples to the support set, without modifying this posterior.

        Args:
            images: The new examples, in any form that `adapt` takes.
            labels: One label for each image, or one for all. They may name existing or new classes.
            side: The side information of any new class, for a model that reads it.

        Returns:
            The posterior that `adapt` would give for the existing and the new examples together.
        """
        old_examples, indices = self.examples("Adapt to the old and the new images together.")
        inputs = self._convert_inputs(images)
        new_labels = match_labels_to_classes(self.classes, labels, inputs.batch_shape[0])
        labels = [self.classes[index] for index in indices.tolist()] + new_labels
        side_classes = [*self.classes, *(side or ())] if self.learner.side_size else ()
        indices, classes = encode_labels(labels, None, [len(labels)], side_classes, self.classes)
        indices = indices.to(self.like.device)
        new_examples = self.like_support(concatenate_batches(self._iter_validated_chunks(inputs)))[0]
        examples = impute_updated_support(torch.cat([old_examples, new_examples]), indices, inputs)
        is_unique = ~compute_duplicate_mask(examples, indices)
        is_conflicting = compute_duplicate_mask(examples, torch.zeros_like(indices)) & is_unique
        if conflict_count := int(is_conflicting[len(old_examples) :].sum()):
            log.warning("%d of the new examples are identical to ones with another label.", conflict_count)
        updated = self.refitted(examples[is_unique], indices[is_unique], classes, side)
        return replace(updated, feature_names=inputs.feature_names)

    def _convert_inputs(self, images: Any) -> Inputs:
        inputs = convert_to_inputs(images, self.learner.image_shape, self.learner.framing, self.feature_names)
        if (inputs.batch_shape[0] if len(inputs.batch_shape) == 2 else None) != self.tasks:
            expected = "no task axis" if self.tasks is None else f"a task axis of {self.tasks}"
            shape = [*inputs.batch_shape, *inputs.image_shape]
            raise InputError(f"Like the support set, the queries need {expected}; got {shape}.")
        return inputs

    def _impute_queries(self, images: Any) -> tuple[Inputs, Tensor | None]:
        return impute_queries(self._convert_inputs(images), self.support or self.batch_support)

    def _iter_validated_chunks(self, inputs: Inputs) -> Iterator[Tensor]:
        return (validate_pixel_range(chunk).to(self.like) for chunk in inputs.chunks)

    def iter_batches(self, images: Any) -> Iterator[Tensor]:
        """Return an iterator over chunks of `batched(images)`, which decodes one chunk at a time."""
        return self._iter_validated_chunks(self._impute_queries(images)[0])

    def batched(self, images: Any) -> Tensor:
        """Return validated `images` as a tensor `[task, image, ...]` on the posterior's device."""
        return concatenate_batches(self.iter_batches(images))

    def _predict_in_chunks(self, batches: Iterable[Tensor], novelty: bool) -> tuple[Tensor, Tensor | None]:
        """Return the log-probabilities of `batches`, and their novelty log-odds if `novelty` is set."""
        predictions, is_transductive = [], self.learner.transductive
        for batch in [concatenate_batches(batches)] if is_transductive else batches:
            # The second term bounds feature vectors, which have one pixel and many channels.
            pixel_count = max(batch[:, 0, 0].numel(), batch[:, 0].numel() // 16)
            chunk_size = min(MAX_QUERY_PIXELS // pixel_count, _MAX_SCORES_PER_CHUNK // len(self.classes))
            for chunk in [batch] if is_transductive else batch.split(max(1, chunk_size), dim=1):
                with torch.no_grad(), fork_seeded_rng(self.seed, batch.device):
                    predictions.append(self.predictor(chunk, _create_execution(batch), novelty))
        log_probs = self._concatenate_outputs([prediction.log_probs for prediction in predictions])
        if not novelty or predictions[0].novelty is None:
            return log_probs, None
        return log_probs, self._concatenate_outputs([prediction.novelty for prediction in predictions])

    def _concatenate_outputs(self, chunks: list[Any]) -> Tensor:
        outputs = require_no_nan(concatenate_batches(chunks))
        return outputs if self.tasks else outputs[0]

    def log_predict(self, images: Any) -> Tensor:
        """Return the logarithm of `predict(images)`, of shape `[image, class]` or `[task, image, class]`."""
        return self._predict_in_chunks(self.iter_batches(images), novelty=False)[0]

    def log_predict_examples(self, examples: Tensor) -> Tensor:
        """Return log-probabilities `[image, class]` of `examples` `[image, ...]` from `like_support`."""
        return self._predict_in_chunks([examples[None]], novelty=False)[0]

    def explain(self, images: Any) -> Prediction:
        """Return the log-probabilities of `images`, with any per-draw predictions, novelty, rates and votes.

        The outputs always have a task axis. All images are processed at once, so pass only a few.
        """
        with torch.no_grad(), fork_seeded_rng(self.seed, self.like.device):
            return self.predictor(self.batched(images), Execution(kernels=False), novelty=True, draws=True)

    def log_predict_with_novelty(self, images: Any) -> tuple[Tensor, Tensor | None]:
        """Return `log_predict(images)`, and the novelty probabilities as in `predict_with_novelty`."""
        inputs, imputed_rows = self._impute_queries(images)
        log_probs, log_odds = self._predict_in_chunks(self._iter_validated_chunks(inputs), novelty=True)
        if log_odds is None:
            return log_probs, None
        return log_probs, mark_imputed_rows_novel(log_odds.sigmoid(), imputed_rows)

    def predict_with_novelty(self, images: Any) -> tuple[Tensor, Tensor | None]:
        """Classify `images`, and estimate whether each belongs to none of the classes.

        Returns:
            The result of `predict`, and the novelty probabilities `[image]`, or `[task, image]` for a batch.
            The latter are None unless the learner `has_novelty`.
        """
        log_probs, novelty = self.log_predict_with_novelty(images)
        return log_probs.exp(), novelty

    def predict(self, images: Any) -> Tensor:
        """Classify `images`, which may have any form that `adapt` takes.

        Returns:
            The probabilities `[image, class]`, or `[task, image, class]` for a batch, in the order of
            `classes`.
        """
        return self.log_predict(images).exp()


def require_no_nan(log_probs: Tensor) -> Tensor:
    """Return `log_probs`, or raise `DivergenceError` if any element is NaN."""
    if log_probs.isnan().any():
        raise DivergenceError("Adaptation diverged and the predictions are NaN. Lower inner.rate.")
    return log_probs
