"""The differentiable inner loop, on `higher`, for all tasks of a batch at once."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import torch
from pydantic import Field
from torch import Tensor, nn

from ppl_meta.component.base import Part
from ppl_meta.component.settings import NonNegativeFloat, PositiveFloat
from ppl_meta.errors import InputError
from ppl_meta.inference.damping import apply_step_damping
from ppl_meta.models.hyperpriors.base import select_step_row
from ppl_meta.utils.parameters import Weights

with warnings.catch_warnings():  # its docstrings have invalid escapes
    warnings.simplefilter("ignore", SyntaxWarning)
    warnings.simplefilter("ignore", DeprecationWarning)
    import higher

# Adam's step has slope rate/ε at a zero gradient; the default of 1e-8 would dominate the meta-gradient.
ADAM_EPSILON = 1e-3
_ADAM_BETAS = 0.9, 0.999
_OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": 0, "dampening": 0, "nesterov": False},
    "adam": {"betas": _ADAM_BETAS, "eps": ADAM_EPSILON, "amsgrad": False},
}

StepLossFunction = Callable[[Weights, int], tuple[Tensor, Any]]


class GradientTransform(Protocol):
    def __call__(
        self, gradients: Weights, state: Any, index: int, auxiliary_output: Any, /
    ) -> tuple[Weights, Any]:
        """Return the gradients to apply at step `index`, and the next `state`, which starts as None.

        `auxiliary_output` is the loss function's second result.
        """


class InnerStep(NamedTuple):
    """The result of one inner step."""

    weights: Weights
    """The adapted weights after the step."""
    loss: Tensor
    """The loss [task] before the step."""
    auxiliary_output: Any
    """The loss function's second result."""
    transform_state: Any
    """The gradient transform's state after the step."""


@dataclass(frozen=True)
class FlatWeightLayout:
    """The names and shapes of the adapted tensors that are concatenated into one tensor [task, weight]."""

    shapes: tuple[tuple[str, torch.Size], ...]

    @property
    def sizes(self) -> list[int]:
        return [shape[1:].numel() for _, shape in self.shapes]

    def flatten_weights(self, weights: Weights) -> Tensor:
        parts = [weights[name].reshape(shape[0], -1) for name, shape in self.shapes]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def unflatten_weights(self, flat: Tensor) -> Weights:
        parts = flat.split(self.sizes, 1) if len(self.shapes) > 1 else [flat]
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes, parts, strict=False)}


class InnerOptimizerState(NamedTuple):
    """The optimiser's state between two steps. The weights are flat, so a step is a single operation."""

    layout: FlatWeightLayout
    flat_weights: Tensor
    step_count: Tensor
    """The number of steps taken. It is a tensor, so that one recording serves every step."""
    adam_moments: Weights
    """Adam's moving averages. Empty for SGD."""

    @property
    def weights(self) -> Weights:
        return self.layout.unflatten_weights(self.flat_weights)

    def ensure_requires_grad(self, meta_training: bool) -> "InnerOptimizerState":
        """Return this state with weights that require a gradient, as `higher` silently skips any others.

        The graph of earlier steps is kept only if `meta_training`.
        """
        keeps_graph = meta_training and self.flat_weights.requires_grad
        return (
            self if keeps_graph else self._replace(flat_weights=self.flat_weights.detach().requires_grad_())
        )


class InnerLoop(Part):
    """Gradient descent on each task's support loss, which meta-training differentiates through.

    Args:
        steps: The number of steps for each task.
        rate: The learning rate of each step.
        order: 2 differentiates through the inner gradients, and 1 treats them as constants.
        adapt: Which weights take the steps: "all" of the network, its "head", "none", or patterns such as
            `"blocks.3.*"`. "auto" is "none" if the guide has local parameters to refine, and "all" otherwise.
        optimiser: The rule for a step.
        learn_rates: Whether to meta-learn a rate for each step and weight tensor, starting from `rate`.
        test_steps: The number of steps outside meta-training, if it differs from `steps`.
        damping: Each step is divided by 1 + `damping` × the decrease in loss that its gradient predicts.
            "auto" is 0 for the published models, whose rates were tuned for them, and 1 for any other model
            of prototypes.
    """

    kind = "inner"
    auto_damping = 0.0
    """The value of `damping="auto"`. The learner sets it."""

    def __init__(
        self,
        steps: Annotated[int, Field(ge=0, le=1000)] = 1,
        rate: PositiveFloat = 0.1,
        order: Literal[1, 2] = 2,
        adapt: str | tuple[str, ...] = "auto",
        optimiser: Literal["sgd", "adam"] = "sgd",
        learn_rates: bool = False,
        test_steps: Annotated[int, Field(ge=1, le=1000)] | None = None,
        damping: NonNegativeFloat | Literal["auto"] = "auto",
    ) -> None:
        super().__init__()
        self.steps, self.rate, self.order, self.adapt = steps, rate, order, adapt
        self.optimiser, self.learn_rates, self.test_steps = optimiser, learn_rates, test_steps
        self.damping = damping
        if test_steps and (learn_rates or not steps):
            raise InputError("inner.test_steps needs inner.steps of 1 or more, and no inner.learn_rates.")

    def steps_for(self, meta_training: bool) -> int:
        """Return the number of steps: `steps` if `meta_training`, and otherwise `test_steps` if it is set."""
        return self.steps if meta_training else self.test_steps or self.steps

    def order_for(self, meta_training: bool) -> int:
        """Return how many times a step's loss is differentiated: `order` if `meta_training`, otherwise 1."""
        return self.order if meta_training else 1

    def select(self, body: Sequence[str], head: Sequence[str], has_local: bool) -> list[str]:
        """Return the names of the weights that `adapt` selects.

        Args:
            body: The names of the encoder's weights.
            head: The names of the head's weights.
            has_local: Whether the guide has local parameters.
        """
        all_names = [*body, *head]
        groups = {"all": all_names, "head": head, "none": [], "auto": [] if has_local else all_names}
        selected: set[str] = set()
        for pattern in [self.adapt] if isinstance(self.adapt, str) else self.adapt:
            matches = [name for name in all_names if fnmatchcase("." + name, "*." + pattern)]
            if not matches and pattern not in groups:
                raise InputError(
                    f"inner.adapt={pattern!r} matches no weight. Use one of {', '.join(groups)}, or a "
                    f"pattern for the end of these names: {', '.join(all_names)}."
                )
            selected.update(groups.get(pattern, matches))
        return [name for name in all_names if name in selected and self.steps]

    def build(self, adapted: int) -> None:
        """Create the learned rates for `adapted` weight tensors, if `learn_rates` is set."""
        if self.learn_rates:
            self.log_rates = nn.Parameter(torch.full((self.steps, adapted), math.log(self.rate)))

    def first_position(self, start: Weights, like: Tensor) -> InnerOptimizerState:
        """Return the initial optimiser state for the weights `start` [task, ...], on the device of `like`."""
        layout = FlatWeightLayout(tuple((name, value.shape) for name, value in start.items()))
        flat = layout.flatten_weights(start) if start else like.new_empty(0)
        names = ("exp_avg", "exp_avg_sq") if self.optimiser == "adam" else ()
        adam_moments = {name: torch.zeros_like(flat) for name in names}
        return InnerOptimizerState(layout, flat, like.new_zeros((), dtype=torch.int64), adam_moments)

    def step(
        self,
        loss: Tensor,
        position: InnerOptimizerState,
        own_weights: Weights,
        meta_training: bool,
        transform: Callable[[Weights], tuple[Weights, Any]] | None = None,
        transform_sets_rate: bool = False,
    ) -> tuple[InnerOptimizerState, Any]:
        """Take one step. Outside meta-training no graph is kept, so memory does not grow with the steps.

        Args:
            loss: The loss [task] at `position.weights`.
            position: The optimiser state, as returned by its `ensure_requires_grad`.
            own_weights: This module's parameters, which hold any learned rates.
            meta_training: Whether the step must be differentiable.
            transform: Maps the gradients to those to apply, and an auxiliary result.
            transform_sets_rate: Whether `transform` already multiplies by a learning rate.

        Returns:
            The next optimiser state, and the auxiliary result of `transform` or None.
        """
        layout, flat, gradient, result = position.layout, position.flat_weights, position.flat_weights, None

        def transform_gradients(gradients: Sequence[Tensor | None]) -> list[Tensor]:
            nonlocal gradient, result
            gradient = torch.zeros_like(flat) if gradients[0] is None else gradients[0]
            gradient = gradient.detach() if self.order == 1 else gradient
            if transform is None:
                return [gradient]
            with torch.set_grad_enabled(meta_training):
                transformed, result = transform(layout.unflatten_weights(gradient))
                return [layout.flatten_weights(transformed)]

        optimizer = self._create_optimizer(position, own_weights, meta_training, transform_sets_rate)
        with torch.enable_grad():
            # Tasks share no adapted weight, so the sum's gradient is each task's own.
            (updated,) = optimizer.step(loss.sum(), [flat], grad_callback=transform_gradients)
        if damping := self.auto_damping if self.damping == "auto" else self.damping:
            with torch.set_grad_enabled(meta_training):
                updated = apply_step_damping(flat, updated, gradient, damping)
        adam_moments = {name: optimizer.state[0][0][name] for name in position.adam_moments}
        return InnerOptimizerState(
            layout, updated if meta_training else updated.detach(), position.step_count + 1, adam_moments
        ), result

    def iterate(
        self,
        loss_at: StepLossFunction,
        start: Weights,
        own_weights: Weights,
        meta_training: bool,
        transform: GradientTransform | None = None,
        transform_sets_rate: bool = False,
    ) -> Iterator[InnerStep]:
        """Yield the result of every step.

        Args:
            loss_at: Maps the weights and the step index to the loss [task] and an auxiliary output.
            start: The initial weights, each [task, ...].
            own_weights: This module's parameters, which hold any learned rates.
            meta_training: Whether the steps must be differentiable.
            transform: Changes the gradients before each step.
            transform_sets_rate: Whether `transform` already multiplies by a learning rate.
        """
        if not start:
            return
        position, state = self.first_position(start, next(iter(start.values()))), None
        for index in range(self.steps_for(meta_training)):
            position = position.ensure_requires_grad(meta_training)
            with torch.enable_grad():
                loss, auxiliary_output = loss_at(position.weights, index)
            step_transform = (
                None
                if transform is None
                else partial(_apply_gradient_transform, transform, state, index, auxiliary_output)
            )
            position, state = self.step(
                loss, position, own_weights, meta_training, step_transform, transform_sets_rate
            )
            yield InnerStep(
                position.weights, loss if meta_training else loss.detach(), auxiliary_output, state
            )

    def final(
        self,
        loss_at: StepLossFunction,
        start: Weights,
        meta_training: bool,
        transform: GradientTransform | None = None,
    ) -> Weights:
        """Return the weights after the last step of `iterate`, for a loop that `require_plain` accepts."""
        weights = start
        for step in self.iterate(loss_at, start, {}, meta_training, transform):
            weights = step.weights
        return weights

    def require_plain(self, owner: str) -> None:
        """Raise an `InputError` that names `owner` if `learn_rates` or `adapt` is set."""
        if self.learn_rates or self.adapt != "auto":
            raise InputError(f"{owner} takes neither inner.learn_rates nor inner.adapt.")

    def _create_optimizer(
        self, position: InnerOptimizerState, own_weights: Weights, meta_training: bool, has_unit_rate: bool
    ) -> Any:
        """Return a `higher` optimiser for a single step. All state that persists is in `position`."""
        rate: Any = 1 if has_unit_rate else self.rate
        if self.learn_rates:
            rates = select_step_row(own_weights["log_rates"], position.step_count).exp()
            rate = torch.cat(
                [
                    tensor_rate.expand(size)
                    for tensor_rate, size in zip(rates, position.layout.sizes, strict=True)
                ]
            )
        if position.adam_moments:  # higher would compute Adam's bias correction on the host
            first_correction, second_correction = (
                -((position.step_count + 1).to(position.flat_weights) * math.log(beta)).expm1()
                for beta in _ADAM_BETAS
            )
            rate = rate * second_correction.sqrt() / first_correction
        # A stub with the attributes that higher reads. A torch.optim optimiser would import Dynamo.
        group = {"params": [None], "weight_decay": 0} | _OPTIMIZER_DEFAULTS[self.optimiser]
        optimizer_class = (
            higher.optim.DifferentiableAdam if position.adam_moments else higher.optim.DifferentiableSGD
        )
        reference_optimizer = SimpleNamespace(param_groups=[group], state={})
        optimizer = optimizer_class(
            reference_optimizer, [None], override={"lr": [rate]}, track_higher_grads=meta_training
        )
        optimizer.state[0][0] = {"step": math.inf, **position.adam_moments}
        return optimizer


def _apply_gradient_transform(
    transform: GradientTransform, state: Any, index: int, auxiliary_output: Any, gradients: Weights
) -> tuple[Weights, Any]:
    return transform(gradients, state, index, auxiliary_output)


def scale_per_task(factors: Tensor, values: Weights) -> Weights:
    """Multiply each tensor [task, ...] of `values` by `factors` [task]."""
    return {name: factors.view(-1, *[1] * (value.dim() - 1)) * value for name, value in values.items()}
