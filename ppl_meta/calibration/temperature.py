"""The calibration parameters, which training fits on validation classes, and temperature scaling."""

from typing import Annotated

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from ppl_meta.component.settings import PositiveFloat
from ppl_meta.models.closed_form.isotropic import BETWEEN_CLASS_FRACTION, EFFECTIVE_DIMENSIONS


class CalibrationKnot(BaseModel):
    """The parameters fitted on episodes with `shots` images in every class."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    shots: Annotated[int, Field(ge=1)]
    log_temperature: float = 0.0
    novelty_slope: float = 1.0
    novelty_shift: float = 0.0


class Calibration(BaseModel):
    """The parameters that calibrate a learner's probabilities. The default temperature is 1."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    by_shots: Annotated[tuple[CalibrationKnot, ...], Field(min_length=1)] = (CalibrationKnot(shots=1),)
    """The interpolation knots, in increasing order of shots."""
    log_unequal_temperature: float = 0.0
    """The coefficient of `compute_imbalance` in the log-temperature.

    Where the two-covariance model replaces the learner's classifier, it is that model's log-temperature.
    """
    class_share: Annotated[float, Field(gt=0, lt=1)] = BETWEEN_CLASS_FRACTION
    dimensions: PositiveFloat = EFFECTIVE_DIMENSIONS
    """With `class_share`, the prior of the two-covariance model on the learner's features."""
    repairs_small_classes: bool = False
    """Whether that model classifies unequal classes even if the learner sets `keeps_own_rule`.

    Weights of format 1 need this: their variances are so large that a small class is never predicted.
    """

    def interpolate_field(self, class_sizes: Tensor, name: str) -> Tensor:
        """Interpolate the knots' field `name` `[task]` linearly in the mean of 1 / `class_sizes`."""
        knots = class_sizes.new_tensor([1 / knot.shots for knot in self.by_shots])
        values = class_sizes.new_tensor([getattr(knot, name) for knot in self.by_shots])
        fractions = (class_sizes.reciprocal().mean(1, keepdim=True) - knots[:-1]) / knots.diff()
        return values[0] + fractions.clamp(0, 1) @ values.diff()

    def compute_log_temperature(self, class_sizes: Tensor) -> Tensor:
        """Return the log-temperature `[task]` for `class_sizes` `[task, class]`."""
        unequal_term = self.log_unequal_temperature * compute_imbalance(class_sizes)
        return self.interpolate_field(class_sizes, "log_temperature") + unequal_term


def has_unequal_class_sizes(class_sizes: Tensor) -> Tensor:
    """Return a mask `[task]` of the tasks whose `class_sizes` `[task, class]` are not all equal."""
    return class_sizes.amin(1) < class_sizes.amax(1)


def compute_imbalance(class_sizes: Tensor) -> Tensor:
    """Return mean(1 / n) − 1 / max(n) `[task]` for `class_sizes` n `[task, class]`. It is 0 for equal n."""
    inverse_sizes = class_sizes.reciprocal()
    return (inverse_sizes - inverse_sizes.amin(1, keepdim=True)).mean(1)


def apply_temperature(log_probs: Tensor, log_temperature: Tensor) -> Tensor:
    """Divide `log_probs` `[..., task, image, class]` by exp(`log_temperature`) `[task]`, and normalize.

    Tasks with a temperature of 1 are returned bitwise unchanged.
    """
    per_task = log_temperature[:, None, None].to(log_probs)
    return torch.where(per_task == 0, log_probs, (log_probs * (-per_task).exp()).log_softmax(-1))
