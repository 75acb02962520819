"""The typed structure of a preset, which matches a configuration file. The parts validate the values."""

from typing import Literal, TypedDict

TWO_COVARIANCE = "two-covariance"
ALL_CLASSES: Literal["all"] = "all"
"""The value of `classes` that is replaced by the number of training classes once the data are loaded."""


class EncoderSettings(TypedDict, total=False):
    name: str
    dropout: float
    drop_before_pooling: bool
    filter_scale: float
    last_relu: bool


class EmbeddingSettings(TypedDict, total=False):
    name: str
    spread: float
    length: float
    blur: float
    running_centre: bool


class HyperpriorSettings(TypedDict, total=False):
    name: str
    rate_scale: float
    vote_scale: float


class InnerLoopSettings(TypedDict, total=False):
    steps: int
    rate: float
    order: Literal[1, 2]
    test_steps: int | None
    damping: float | Literal["auto"]


class OuterObjectiveSettings(TypedDict, total=False):
    support_elbo: float
    particles: int


class RegularizerSettings(TypedDict, total=False):
    rotation: float
    rotation_classes: bool
    rotation_prediction: float


class PresetSettings(TypedDict, total=False):
    """A learner's name, with arguments of its constructor and fields of `Training`."""

    name: str

    encoder: str | EncoderSettings
    embedding: str | EmbeddingSettings
    prior: str
    guide: str
    likelihood: str
    hyperprior: str | HyperpriorSettings
    inner: InnerLoopSettings
    outer: OuterObjectiveSettings
    regulariser: RegularizerSettings
    normalisation: str
    classes: Literal["all"]
    pooled_classification: float
    neighbourhood: float
    mirror_average: bool
    shift_average: int
    classifier: str
    concentration: float
    variance: float
    kl_weight: float
    scale_decay: float

    ways: int
    training_shots: int
    most_shots: int
    most_label_noise: float
    queries: int
    tasks: int
    iterations: int
    learning_rate: float
    hyperprior_rate: float
    optimiser: Literal["adam", "sgd"]
    schedule: Literal["constant", "cosine", "step"]
    warm_up: int
    decay_every: int
    decay: float
    weight_decay: float
    validate_every: int
    validation_episodes: int
    validation_ways: int
    validation_queries: int
    image_size: int
    image_resize: int
    augment: bool
    jitter: float
    smallest_crop: float
    crop_padding: int
    shift: int
    distort: bool
