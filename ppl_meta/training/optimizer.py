"""The meta-optimizer and its learning rate schedule. Neither synchronizes with the host."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ppl_meta.training.config import Training
from ppl_meta.utils.parameters import Weights

_MOMENTUM = 0.9


def _get_cosine_frequency(training: Training) -> float:
    return math.pi / max(training.iterations - training.warm_up, 1)


def compute_learning_rate_factor(training: Training, updates: Tensor) -> Tensor:
    """Return the multiplier of the peak learning rate after `updates` updates."""
    decay_updates = (updates - training.warm_up).clamp(min=0)
    factor = ((updates + 1) / max(training.warm_up, 1)).clamp(max=1)
    if training.schedule == "cosine":
        return factor * (1 + (decay_updates * _get_cosine_frequency(training)).cos()) / 2
    return (
        factor * training.decay ** (decay_updates // training.decay_every)
        if training.schedule == "step"
        else factor
    )


class _ParameterGroup(NamedTuple):
    names: list[str]
    numel: int
    base_learning_rate: float


class OptimizerUpdate(NamedTuple):
    """The inputs of one optimizer step."""

    clipped_gradient: Tensor
    """[parameter element]: the flat gradient, clipped in each parameter group."""
    learning_rates: Tensor
    """[group]"""
    gradient_norm: Tensor
    """The norm of the base learner's gradient, before clipping."""
    found_inf: Tensor
    """1 if the step must be skipped and otherwise 0, in float32."""


def compute_optimizer_update(
    training: Training,
    groups: tuple[tuple[int, float], ...],
    gradient: Tensor,
    updates: Tensor,
    is_finite: Tensor,
) -> OptimizerUpdate:
    """Clip `gradient` and evaluate the learning rate schedule.

    Args:
        training: The training settings.
        groups: The element count and the peak learning rate of each parameter group.
        gradient: The flat gradient, in the order of `groups`.
        updates: The number of completed updates, as a scalar.
        is_finite: A Boolean scalar. The step is skipped if it is false or `gradient` is not finite.
    """
    gradients = gradient.split([size for size, _ in groups])
    factor = compute_learning_rate_factor(training, updates)
    norms = torch.stack([values.square().sum().sqrt() for values in gradients])
    scales = (training.clip_norm / (norms + 1e-6)).clamp(max=1)
    clipped = torch.cat([values * scale for values, scale in zip(gradients, scales, strict=True)])
    rates = torch.stack([rate * factor for _, rate in groups])
    return OptimizerUpdate(clipped, rates, norms[0], (~(is_finite & norms.isfinite().all())).float())


class MetaOptimizer:
    """A fused AdamW or SGD over the trainable parameters of `learner`, stepped with a flat gradient."""

    def __init__(self, learner: nn.Module, training: Training, device: torch.device) -> None:
        self.training, self.device = training, device
        trainable = {name: value for name, value in learner.named_parameters() if value.requires_grad}
        # Clip the hyperprior separately: the gradient of a small inner rate would dominate the norm.
        hyperprior_names = [name for name in trainable if name.startswith("hyperprior.")]
        base_names = [name for name in trainable if name not in hyperprior_names]
        self.weights = {name: trainable[name] for name in base_names + hyperprior_names}
        """The trainable parameters, in the order of the flat gradient."""
        rates = training.learning_rate, training.hyperprior_rate or training.learning_rate
        self.parameter_groups = [
            _ParameterGroup(names, sum(trainable[name].numel() for name in names), rate)
            for names, rate in zip((base_names, hyperprior_names), rates, strict=True)
            if names
        ] or [_ParameterGroup([], 0, training.learning_rate)]  # only running statistics are updated
        self.learning_rates = torch.tensor(
            [group.base_learning_rate for group in self.parameter_groups], device=device
        )
        groups = [
            {"params": [self.weights[name] for name in group.names], "lr": rate}
            for group, rate in zip(self.parameter_groups, self.learning_rates, strict=True)
        ]
        self.torch_optimizer: torch.optim.Optimizer
        if training.optimiser == "adam":
            capturable = device.type == "cuda"
            self.torch_optimizer = torch.optim.AdamW(
                groups, weight_decay=training.weight_decay, fused=True, capturable=capturable
            )
        else:
            self.torch_optimizer = torch.optim.SGD(
                groups, momentum=_MOMENTUM, nesterov=True, weight_decay=training.weight_decay, fused=True
            )
            for weight in self.weights.values():  # a skipped first step would leave these uninitialised
                self.torch_optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    @property
    def learning_rate(self) -> float:
        return float(self.learning_rates[0])

    @property
    def group_sizes_and_rates(self) -> tuple[tuple[int, float], ...]:
        return tuple((group.numel, group.base_learning_rate) for group in self.parameter_groups)

    @property
    def schedule_scalars(self) -> set[float]:
        """The factors in `compute_optimizer_update` that depend on the rates, the clipping and the budget."""
        rates = [group.base_learning_rate for group in self.parameter_groups]
        return {*rates, self.training.clip_norm, _get_cosine_frequency(self.training)}

    def step(self, update: OptimizerUpdate) -> None:
        """Apply `update` to the parameters, unless its `found_inf` is 1."""
        if not self.weights:
            return
        gradients = update.clipped_gradient.split([weight.numel() for weight in self.weights.values()])
        for weight, values in zip(self.weights.values(), gradients, strict=True):
            weight.grad = values.view_as(weight)
        self.learning_rates.copy_(update.learning_rates)
        # GradScaler uses this attribute to skip a fused step without host synchronization.
        self.torch_optimizer.found_inf = update.found_inf  # type: ignore[attr-defined]
        if self.device.type != "meta":  # the meta device has no fused optimizer
            self.torch_optimizer.step()

    def state_dict(self) -> Weights:
        """Return the optimizer state, with keys of the form "<parameter>.<field>"."""
        return {
            f"{name}.{field}": value
            for name, weight in self.weights.items()
            for field, value in self.torch_optimizer.state[weight].items()
        }

    def load_state_dict(self, state: Weights) -> None:
        """Copy `state`, in the format of `state_dict`, into the optimizer."""
        for key, value in state.items():
            name, _, field = key.rpartition(".")
            self.torch_optimizer.state[self.weights[name]][field] = value.to(self.device, copy=True)
