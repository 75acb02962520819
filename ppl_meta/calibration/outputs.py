"""The learner outputs that calibration takes as inputs."""

from typing import NamedTuple

from torch import Tensor

from ppl_meta.utils.parameters import Weights


class Prediction(NamedTuple):
    """A learner's output for a batch of queries."""

    log_probs: Tensor
    """The log-probabilities `[task, image, class]`."""
    draws: Tensor | None = None
    """The log-probabilities `[draw, task, image, class]` under each posterior draw, if they differ."""
    novelty: Tensor | None = None
    """The log-odds `[task, image]` that an image belongs to none of the classes, if the model defines it."""
    rates: Tensor | None = None
    """The learning rate `[draw, task, step]` of each inner step, if a hyperprior sets it."""
    votes: Tensor | None = None
    """The ensemble weight `[draw, task, step]` of each step's prediction."""


class EncoderState(NamedTuple):
    """The per-task state with which queries are encoded for the two-covariance model."""

    adapted_weights: Weights
    """Per-task weights that override the learner's."""
    batch_norm_stats: Tensor | None
