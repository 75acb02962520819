"""The settings of meta-training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from ppl_meta.component.settings import (
    EpisodeCount,
    NonNegativeFloat,
    PositiveFloat,
    Probability,
    Seed,
    validate_arguments,
)
from ppl_meta.data.framing import SideLength
from ppl_meta.structures.episode import EpisodeShape, PerClassCount, UnlabeledPerClassCount, WayCount

UpdateCount = Annotated[int, Field(ge=1, le=10_000_000)]


@dataclass(frozen=True)
class Training:
    """The settings of meta-training, which `meta_train` takes as keyword arguments.

    An image setting that is None takes the data set's default.

    Args:
        ways: The number of classes in a training episode.
        shots: The number of support images per class. Validation and evaluation also use it.
        training_shots: The number of support images per class in training. Defaults to `shots`.
        most_shots: If set, each training class has between one and this many support images.
        most_label_noise: The maximum fraction of wrong support labels in training and validation tasks.
        queries: The number of queries per class.
        tasks: The number of episodes per update.
        tasks_at_once: The number of episodes per gradient accumulation chunk. Defaults to as many as fit in
            memory.
        iterations: The total number of updates.
        learning_rate: The optimizer's peak learning rate.
        hyperprior_rate: The hyperprior's peak learning rate. Defaults to `learning_rate`.
        optimiser: "adam" for AdamW, or "sgd" for SGD with Nesterov momentum 0.9.
        schedule: The learning rate schedule: "constant", "cosine" decay to zero, or "step" decay.
        warm_up: The number of updates of linear learning rate warm-up.
        decay_every: The number of updates between decays of the "step" schedule.
        decay: The factor by which each decay multiplies the learning rate.
        weight_decay: The optimizer's weight decay.
        clip_norm: The norm to which the meta-gradient is clipped.
        validate_every: The number of updates between validations. The run keeps the weights of the best one.
        validation_episodes: The number of validation episodes. Every validation uses the same ones.
        validation_ways: The number of classes in a validation episode. Defaults to `ways`.
        validation_queries: The number of queries per class in a validation episode. Defaults to `queries`.
        image_size: The side length of the encoder's input, in pixels. A pretrained encoder overrides it.
        image_resize: The side length to which evaluation resizes an image before the center crop.
        augment: Whether to augment training images. If false, they are preprocessed as in evaluation.
        jitter: The maximum relative change in brightness, contrast and saturation.
        smallest_crop: The minimum fraction of an image's area in a random resized crop.
        crop_padding: If set, crops are taken from the resized image padded with this many black pixels.
        mirror: Whether to apply random horizontal flips in training.
        distort: Whether to apply small random affine transformations instead of crops.
        seed: The seed of the initial weights and of all sampling.
        execution: How the step runs: "eager", "traced", "compiled" before training, or compiled in the
            "background". "auto" is "background" on a GPU with at least 100 updates, and otherwise "eager".
        precision: The dtype of the convolutions in training. "auto" is bfloat16 on a GPU that supports it.
        unlabelled: The number of additional unlabeled images per class in a training task, for a
            semi-supervised model.
        side_information: The path of an .npz file that maps each class name to a vector, for a model that
            uses side information.
        shift: If set, training translates the evaluation crop by up to this many pixels, instead of taking a
            random resized crop.
    """

    ways: WayCount = 5
    shots: PerClassCount = 1
    training_shots: PerClassCount | None = None
    most_shots: PerClassCount | None = None
    most_label_noise: Probability = 0.0
    queries: PerClassCount = 15
    tasks: Annotated[int, Field(ge=1, le=4096)] = 4
    tasks_at_once: Annotated[int, Field(ge=1, le=4096)] | None = None
    iterations: UpdateCount = 3000
    learning_rate: PositiveFloat = 1e-3
    hyperprior_rate: PositiveFloat | None = None
    optimiser: Literal["adam", "sgd"] = "adam"
    schedule: Literal["constant", "cosine", "step"] = "cosine"
    warm_up: Annotated[int, Field(ge=0)] = 0
    decay_every: UpdateCount = 1000
    decay: Annotated[float, Field(gt=0, le=1)] = 0.5
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat = 10.0
    validate_every: UpdateCount = 250
    validation_episodes: EpisodeCount = 200
    validation_ways: WayCount | None = None
    validation_queries: PerClassCount | None = None
    image_size: SideLength | None = None
    image_resize: SideLength | None = None
    augment: bool = True
    jitter: Probability | None = None
    smallest_crop: Annotated[float, Field(gt=0, le=1)] | None = None
    crop_padding: Annotated[int, Field(ge=0, le=256)] | None = None
    mirror: bool | None = None
    distort: bool = False
    seed: Seed = 0
    execution: Literal["auto", "eager", "traced", "compiled", "background"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    unlabelled: UnlabeledPerClassCount = 0
    side_information: str | None = None
    shift: Annotated[int, Field(ge=0, le=256)] | None = None

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        """Return the settings in `values`. Raise `InputError` for an unknown name or an invalid value."""
        return cls(**validate_arguments(cls, values))

    @property
    def episode_shape(self) -> EpisodeShape:
        """The ways, shots and queries of a training episode."""
        return EpisodeShape(self.ways, self.training_shots or self.shots, self.queries)

    @property
    def validation_shape(self) -> EpisodeShape:
        """The ways, shots and queries of a validation episode."""
        return EpisodeShape(
            self.validation_ways or self.ways, self.shots, self.validation_queries or self.queries
        )
