"""The user-facing base class, which converts and validates inputs and adapts a method to them."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from ppl_meta.data.inputs import concatenate_batches, convert_to_inputs, validate_pixel_range
from ppl_meta.data.labels import encode_labels
from ppl_meta.errors import InputError
from ppl_meta.learners.base.core import LearnerCore
from ppl_meta.learners.base.input_imputation import (
    impute_support,
)
from ppl_meta.learners.base.posterior import Posterior, fit_predictor
from ppl_meta.structures.episode import (
    ImageShape,
    InputKind,
)
from ppl_meta.utils.parameters import get_weights
from ppl_meta.utils.random import fork_seeded_rng
from ppl_meta.utils.threads import LEARNER_LOCK


class Learner[State](LearnerCore[State]):
    """The base class of all meta-learners.

    A subclass implements `create_weights`, `meta_loss`, `fit`, `log_probs` and `transductive`. Users call
    `adapt`. The type parameter `State` is the result of `fit` for a batch of tasks.
    """

    def build(self, shape: tuple[int, ...], seed: int = 0, ways: int | None = None) -> Self:
        """Create the weights, unless they exist. Training and the first `adapt` call this.

        Args:
            shape: The input shape `(channel, height, width)`.
            seed: The seed of the initial weights.
            ways: The number of classes, for a classifier of fixed size.

        Returns:
            This learner.

        Raises:
            InputError: If the learner is already built for another `shape`.
        """
        shape = ImageShape(*shape)
        with LEARNER_LOCK:
            if self.image_shape is None:
                self.episode_shape = self.episode_shape._replace(ways=ways or self.episode_shape.ways)
                if shape.is_feature_vector:
                    self.take_features()
                device, dtype = self.updates.device, self.updates.dtype
                with fork_seeded_rng(seed, torch.device("cpu")), torch.inference_mode(False):
                    self.cpu().create_weights(shape)
                    self.to(device, dtype)
                self.image_shape = shape
        if shape != self.image_shape:
            raise InputError(f"This learner takes {self.image_shape.description}, not {shape.description}.")
        return self

    @torch.inference_mode(False)  # the inner loop needs gradients
    def adapt(
        self, images: Any, labels: Any, mask: Any = None, seed: int = 0, side: Any = None
    ) -> Posterior[State]:
        """Fit one support set, or a batch of them, without modifying the learner's weights.

        Args:
            images: A list of paths, Pillow images or arrays; or one array of them all, as uint8 or from 0 to
                1, with channels first or last. Each is resized and cropped as on the command line, except
                that an array `[image, channel, height, width]` of exactly the learner's shape is used
                unchanged. A learner of feature vectors takes `[row, feature]`, and matches a data frame's
                columns by name. For a batch, add a leading task axis.
            labels: An integer or a string for each image. Classes may differ in size, and exact duplicates
                within a class count once. The label -1 marks an unlabelled image, for a semi-supervised
                model.
            mask: For a batch, a boolean array `[task, image]` that is False at padding.
            seed: The seed of any random draws.
            side: For a model that reads side information, a mapping from each class to its vector. A class
                that appears only here has no image, and is defined by its vector alone.

        Returns:
            The posterior, whose `predict` classifies queries.
        """
        inputs = convert_to_inputs(images, self.image_shape, self.framing)
        indices, classes = encode_labels(
            labels, mask, inputs.batch_shape, _get_side_information_classes(side)
        )
        inputs = impute_support(inputs, indices)
        self.build(inputs.image_shape, seed, len(classes))
        chunks = (chunk.to(self.updates) for chunk in inputs.chunks)
        is_single_image_task = len(inputs.batch_shape) == 1 and not inputs.image_shape.is_feature_vector
        if is_single_image_task and self.frozen_encoder is not None:
            # Encode chunk by chunk, so that the pixels are never all in memory.
            chunks = (self.features(validate_pixel_range(chunk)[0])[None] for chunk in chunks)
        posterior = self._adapt_to_tensors(concatenate_batches(chunks), indices, classes, seed, side)
        return replace(posterior, feature_names=inputs.feature_names)

    @torch.inference_mode(False)
    def adapt_to_features(
        self, features: Tensor, labels: Any, seed: int = 0, side: Any = None
    ) -> Posterior[State]:
        """Return the posterior given the frozen encoder's `features` `[image, feature]` of one support set.

        `labels`, `seed` and `side` are as in `adapt`.
        """
        indices, classes = encode_labels(
            labels, None, features.shape[:1], _get_side_information_classes(side)
        )
        return self._adapt_to_tensors(features[None], indices, classes, seed, side)

    def _adapt_to_tensors(
        self, inputs: Tensor, indices: Tensor, classes: tuple[Hashable, ...], seed: int, side: Any
    ) -> Posterior[State]:
        task_count = len(inputs) if indices.dim() == 2 else None
        # The posterior stores a single task's inputs, which the caller may later modify.
        inputs = inputs.to(self.updates, copy=task_count is None or inputs.is_inference())
        indices = indices.to(inputs.device).view(inputs.shape[:2])
        support = self.support_from(inputs, indices, classes, side).drop_duplicates()
        if support.kind is not InputKind.ENCODED:
            validate_pixel_range(support.images)
        with LEARNER_LOCK:  # another thread may have swapped the parameters
            snapshot = {name: value.detach().clone() for name, value in get_weights(self).items()}
        predictor, support = fit_predictor(self, snapshot, self.calibration, support, seed)
        posterior: Posterior[State] = Posterior(
            predictor, classes, task_count, seed, inputs.new_empty(0), None if task_count else support
        )
        if task_count and support.images.shape[3:] == (1, 1):
            return replace(posterior, batch_support=support._replace(images=support.images.clone()))
        return posterior


def _get_side_information_classes(side: Any) -> Iterable[Hashable]:
    return side.keys() if isinstance(side, Mapping) else ()
