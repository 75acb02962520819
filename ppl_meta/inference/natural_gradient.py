"""The update of the automatic guide's parameters: natural-gradient steps, adapted to each task.

The parameters are standardized, so a rate of 1 is Newton's step for an independent latent. Coupled latents
make that step too long in some directions and too short in others. Successive gradients show which, and set
each task's rate (Kesten 1958) and momentum.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ppl_meta.guides.automatic import AutomaticGuide
from ppl_meta.inference.inner_loop import scale_per_task
from ppl_meta.utils.parameters import Weights

SHIFT_SUFFIX, LOG_SCALE_SUFFIX, COV_FACTOR_KEY = "/shift", "/log_scale", "factor"
POINT_MASS_TEMPERATURE = 0.01  # a point mass is fitted as a tempered Gaussian, which estimates the curvature
_MAX_STEP_SIZE = 1.5  # in initial standard deviations; Newton's step overshoots where the loss is flat
_MIN_PRECISION_RATIO, _MAX_MOMENTUM, _CURVATURE_DAMPING = 0.4, 0.9, 0.1
_OVERSHOOT_RANGE_BY_VERSION = {1: (-0.3, None), 2: (-0.5, 0.5)}


class StepState(NamedTuple):
    """The previous step of a batch of tasks."""

    steps: Weights
    gradients: Weights
    rate_fraction: Tensor
    """[task]: the multiplier of the guide's learning rate."""


def _compute_per_task_dot(first: Weights, second: Weights) -> Tensor:
    """Return the dot product [task] of `first` and `second`, whose tensors are [task, ...]."""
    return torch.stack([(first[name] * second[name]).flatten(1).sum(1) for name in first]).sum(0)


def _compute_natural_gradient(
    guide: AutomaticGuide, version: int, gradients: Weights, offsets: Weights
) -> Weights:
    """Precondition `gradients`, which include the learning rate, at the parameters `offsets`."""
    directions, temperature = {}, POINT_MASS_TEMPERATURE if guide.family == "point-mass" else 1
    for name in (name.removesuffix(SHIFT_SUFFIX) for name in gradients if name.endswith(SHIFT_SUFFIX)):
        shift, log_scale = name + SHIFT_SUFFIX, name + LOG_SCALE_SUFFIX
        excess = gradients[log_scale] / temperature  # curvature / precision - 1
        log_precision_ratio = (
            excess.clamp(min=_MIN_PRECISION_RATIO - 1).log1p()
            if version > 1
            else excess.clamp(min=-1).asinh()
        )
        directions[log_scale] = log_precision_ratio / 2
        directions[shift] = (2 * offsets[log_scale] - log_precision_ratio).exp() * gradients[shift]
    if COV_FACTOR_KEY in gradients:  # damped, because few draws estimate many entries
        damping = guide.particles / (guide.particles + 4 * gradients[COV_FACTOR_KEY].shape[-1])
        directions[COV_FACTOR_KEY] = damping * gradients[COV_FACTOR_KEY].tanh()
    return directions


def compute_steps(
    guide: AutomaticGuide,
    version: int,
    gradients: Weights,
    previous: StepState | None,
    index: int,
    offsets: Weights,
) -> tuple[Weights, StepState]:
    """Return the steps to subtract from `offsets` given their `gradients`, and the next `previous`.

    `version` is the learner's `inference_version`. Version 1 has no momentum, and a fixed trust region.
    """
    rate_fraction, momentum = torch.ones_like(next(iter(gradients.values())).flatten(1)[:, 0]), {}
    if previous is not None:
        initial_slope = _compute_per_task_dot(previous.gradients, previous.steps)
        initial_slope = (initial_slope.abs() if version > 1 else initial_slope) + 1e-3
        slope = _compute_per_task_dot(gradients, previous.steps)
        overshoot = (-slope / initial_slope).clamp(*_OVERSHOOT_RANGE_BY_VERSION[version])
        rate_fraction = (previous.rate_fraction / (1 + overshoot)).clamp(max=1)
    scaled = scale_per_task(guide.rate * rate_fraction, gradients)
    steps = _compute_natural_gradient(guide, version, scaled, offsets)
    shifts = [name for name in steps if name.endswith(SHIFT_SUFFIX)]
    if previous is not None and version > 1:
        # The secant estimate of the best multiple of the previous step to add, as in conjugate gradients.
        differences = {name: previous.gradients[name] - gradients[name] for name in gradients}
        curvature = (initial_slope - slope).abs() + _CURVATURE_DAMPING * initial_slope
        factor = ((slope - _compute_per_task_dot(steps, differences)) / curvature).clamp(0, _MAX_MOMENTUM)
        momentum = scale_per_task(factor, {name: previous.steps[name] for name in shifts})
    for name in shifts:
        step, limit = steps[name], _MAX_STEP_SIZE
        if previous is not None and momentum:
            step, limit = step + momentum[name], limit + previous.steps[name].abs()  # type: ignore[assignment]
        steps[name] = limit * (step / limit).tanh()
    return steps, StepState(steps, gradients, rate_fraction)
