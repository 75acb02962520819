"""The interface that a meta-learning method implements, and that training and evaluation call."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppl_meta.acceleration.execution import Execution
from ppl_meta.calibration.outputs import EncoderState, Prediction
from ppl_meta.calibration.temperature import Calibration
from ppl_meta.component.base import Part
from ppl_meta.data.framing import Framing
from ppl_meta.data.labels import NO_LABEL
from ppl_meta.data.side_information import convert_side_information
from ppl_meta.errors import InputError
from ppl_meta.structures.episode import (
    Episode,
    EpisodeShape,
    ImageShape,
    SupportImages,
)
from ppl_meta.utils.parameters import Weights


class MetaLoss(NamedTuple):
    """The result of `Learner.meta_loss`."""

    loss: Tensor
    """The scalar mean loss over tasks."""
    log_probs: Tensor
    """The log-probabilities `[task, query, class]`."""
    buffers: Weights
    """New values of the learner's buffers, which the training loop stores if the gradient is finite."""
    labels: Tensor | None = None
    """The targets of `log_probs`, if they differ from the episode's labels."""


class LearnerCore[State](Part):
    """The members that a method implements or overrides. Methods subclass `Learner`, which adds `adapt`.

    Computation is functional: members take `weights`, a dictionary of parameters and buffers by name, and an
    `execution` that runs regions eagerly or compiled. Tensors have a leading task axis.
    """

    kind = "learner"
    needs_pretraining = False
    fixed_ways: int | None = None
    """The number of classes, if the weights support only that number."""
    copies = 1
    """The number of encoder passes per task at test time, which scales the estimated memory use."""
    has_novelty = False
    """Whether the learner gives the probability that an image belongs to none of the classes."""
    keeps_own_rule = False
    """Whether the learner's own classifier is also used for classes of unequal size.

    If false, a calibrated learner classifies such tasks with the two-covariance model on its features.
    """
    is_two_covariance = False
    """Whether the learner's model is the two-covariance model, from which calibrated novelty is computed."""
    mirror_average = False
    """Whether an image's features are averaged with its mirror image's at test time."""
    shift_average = 0
    """The shift in pixels, if features are averaged over two shifts at test time, or else 0."""
    reads_unlabelled = False
    side_size = 0
    """The required length of the side-information vector of each class."""
    updates: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.has_explicit_encoder = self.settings.get("encoder") is not None
        self.image_shape: ImageShape | None = None
        self.episode_shape = EpisodeShape()
        self.framing: Framing | None = None
        self.calibration: Calibration | None = None
        """The calibration that training fits. If it is None, predictions are uncalibrated."""
        # This buffer also records the device and dtype before the weights exist.
        self.register_buffer("updates", torch.zeros(()))

    @property
    def transductive(self) -> bool:
        """Whether a query's prediction depends on the other queries."""
        raise NotImplementedError

    @property
    def repeats_regions(self) -> bool:
        """Whether `meta_loss` calls a region repeatedly. If false, it is traced as one region."""
        return False

    @property
    def frozen_encoder(self) -> nn.Module | None:
        """The encoder if it is frozen, or None. Its `features` may then replace images as inputs."""
        return None

    @property
    def encodes_images_alone(self) -> bool:
        """Whether test-time `features` are independent of the task, so that evaluation can cache them."""
        return self.frozen_encoder is not None

    def features(self, images: Tensor) -> Tensor:
        """Encode `images` `[image, channel, height, width]` as features `[image, feature]`."""
        raise NotImplementedError

    def create_weights(self, shape: ImageShape) -> None:
        """Create the parameters and buffers for inputs of the given `shape`. `build` calls this once."""
        raise NotImplementedError

    def take_features(self) -> None:
        """Configure the learner for feature vectors. `build` calls this before `create_weights`."""

    def check_trainable(self, shape: EpisodeShape) -> None:
        """Raise an error if the settings are incompatible with training on episodes of this `shape`."""
        self.require_ways(shape.ways)

    def trains_on(self, shape: EpisodeShape) -> None:
        """Record the `shape` of the training episodes, which is the default for evaluation."""
        self.episode_shape = shape

    def require_ways(self, ways: int) -> None:
        """Raise `InputError` if the classifier is built for a number of classes other than `ways`."""
        if self.fixed_ways not in (None, ways):
            raise InputError(
                f"This {type(self).__name__}'s classifier is built for {self.fixed_ways} classes, not {ways}."
            )

    def check_empty_classes(self) -> None:
        """Raise `InputError` if the model cannot define a class by side information alone."""

    def project(self) -> None:
        """Project the weights onto their constraints, in place, after an optimizer step."""

    def meta_loss(self, weights: Weights, episode: Episode, execution: Execution) -> MetaLoss:
        """Compute the meta-training loss, differentiably with respect to `weights`.

        Args:
            weights: The learner's parameters and buffers by name.
            episode: A batch of tasks, with support sets, queries and random keys.
            execution: Runs regions eagerly or compiled.

        Returns:
            The scalar loss, the log-probabilities `[task, query, class]` and new buffer values.
        """
        raise NotImplementedError

    def fit(self, weights: Weights, support: SupportImages, keys: Tensor, execution: Execution) -> State:
        """Adapt to a batch of support sets in evaluation mode.

        Args:
            weights: The learner's parameters and buffers by name.
            support: The support sets, with images `[task, image, ...]`.
            keys: The random keys `[task]`.
            execution: Runs regions eagerly or compiled.

        Returns:
            The adapted state, which `log_probs` takes.
        """
        raise NotImplementedError

    def log_probs(self, state: State, images: Tensor, execution: Execution) -> Tensor:
        """Return log-probabilities `[task, image, class]` of `images` `[task, image, ...]` given `state`."""
        raise NotImplementedError

    def explain(self, state: State, images: Tensor, execution: Execution) -> Prediction:
        """Return `log_probs` of `images`, with any per-draw predictions, novelty, rates and votes."""
        return Prediction(self.log_probs(state, images, execution))

    def prepared(self, state: State) -> State:
        """Return `state` with all query-independent computation cached. It need not support draws."""
        return state

    def view(
        self, weights: Weights, support: SupportImages, execution: Execution
    ) -> tuple[EncoderState, SupportImages] | None:
        """Encode `support` under `weights`, before any adaptation.

        Returns:
            The encoder state for `viewed`, and the support set with features `[task, image, feature]` as its
            `images`. None if the learner exposes no features.
        """
        return None

    def viewed(self, weights: Weights, view: EncoderState, images: Tensor, execution: Execution) -> Tensor:
        """Encode `images` as features `[task, image, feature]`, using the encoder state `view`."""
        raise NotImplementedError

    def latent(self, weights: Weights, features: Tensor) -> Tensor:
        """Map `features` `[..., feature]` to the space `[..., latent]` in which images are compared."""
        return features

    def class_weights(self, state: State) -> Tensor | None:
        """Return the linear classifiers `[draw, task, class, feature]` of `state`, or None if it has none."""
        return None

    def support_from(
        self, inputs: Tensor, indices: Tensor, classes: tuple[Hashable, ...], side: Any
    ) -> SupportImages:
        """Build a batch of support sets, and validate that the learner can use all of their contents.

        Args:
            inputs: The images or features `[task, image, ...]`.
            indices: The index `[task, image]` of each input's class in `classes`.
            classes: The sorted labels.
            side: The side information, as in `adapt`, or None.

        Raises:
            InputError: If the learner does not support the given side information or unlabelled images.
        """
        if side is not None:
            if not self.side_size:
                raise InputError(
                    "This learner's model does not read side information. Use the side-information prior."
                )
            side = convert_side_information(side, classes).to(inputs)
            if side.dim() == 3 and len(side) != len(inputs):
                raise InputError(f"There are {len(inputs)} tasks, but side information for {len(side)}.")
            side = side.expand(len(inputs), -1, -1)
        support = SupportImages.from_labels(inputs, indices, len(classes), side)
        if support.unlabelled is not None:
            self.require_unlabelled()
        if side is not None and not support.get_class_sizes().all():
            self.check_empty_classes()
        return support

    def require_unlabelled(self) -> None:
        """Raise `InputError` unless the model supports unlabelled images."""
        if not self.reads_unlabelled:
            raise InputError(
                f"This learner's model cannot use unlabelled images, which the label {NO_LABEL} marks. "
                "Remove them, relabel that class, or train with --likelihood semi-supervised."
            )
