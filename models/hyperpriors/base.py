"""The base class of hyperpriors, and their Pyro sites."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pydantic import Field
from pyro.nn import PyroModule
from torch import Tensor, nn

from ppl_meta.component.base import Part
from ppl_meta.component.settings import NonNegativeFloat, get_signature_parameters
from ppl_meta.errors import IncompatibleError, summarize_error
from ppl_meta.utils.random import create_root_key, sample_normal

CLAMP_EPSILON = 1e-6
"""The margin by which constrained values stay inside (0, 1), and the minimum median of a log-normal rate."""
_INITIAL_STD = 0.1


class HyperpriorOutput(NamedTuple):
    """The learning rate and the ensemble weight (`vote`) of one inner step, each of shape [task]."""

    rate: Tensor
    vote: Tensor
    recurrent_state: tuple[Any, Any]
    """The states that the two networks pass to the next step."""


class Hyperprior(Part, PyroModule):
    """The base class of hyperpriors, which predict each inner step's learning rate and ensemble weight.

    Step m has the rate α′ₘ + λ₁·Ψ_α(h, m), and its prediction has the ensemble weight, or vote, v′ₘ +
    λ₂·Ψ_v(h, m). All tasks share the base values α′ and v′. The input h of the networks Ψ concatenates the
    output of `describe` and the magnitude of the gradient. A subclass that defines its own constructor still
    accepts the arguments below.

    Args:
        rate_scale: λ₁, which scales the network's correction to a learning rate.
        vote_scale: λ₂, which scales the network's correction to an ensemble weight.
        start: The initial v′: all weight on the "last" step, or "equal" weights for all steps.
        transductive: Whether the mean feature includes the queries as well as the support set.
        constrained: Whether learning rates and ensemble weights are clamped to (0, 1).
        learn_base: Whether α′ and v′ are meta-learned. Otherwise they keep their initial values.
        stochastic: Whether the learning rate is log-normal and the ensemble weight normal. The values above
            are then their medians, and Ψ also predicts their scales.
        kl_weight: If `stochastic`, the weight in the meta-loss of their KL divergence to a learned prior.
        draws: If `stochastic`, the number of samples that a prediction averages.
    """

    kind = "hyperprior"

    def __init__(
        self,
        rate_scale: NonNegativeFloat = 1e-4,
        vote_scale: NonNegativeFloat = 1e-4,
        start: Literal["last", "equal"] = "last",
        transductive: bool = False,
        constrained: bool = False,
        learn_base: bool = True,
        stochastic: bool = False,
        kl_weight: NonNegativeFloat = 0.01,
        draws: Annotated[int, Field(ge=1, le=100)] = 8,
    ) -> None:
        super().__init__()
        self.rate_scale, self.vote_scale, self.start = rate_scale, vote_scale, start
        self.transductive, self.constrained, self.learn_base = transductive, constrained, learn_base
        self.stochastic, self.kl_weight, self.draws = stochastic, kl_weight, draws

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):
            cls.__init__ = _add_base_settings(cls.__init__)  # type: ignore[method-assign]
        super().__init_subclass__()

    def network(self, inputs: int, outputs: int, steps: int) -> nn.Module:
        """Create one network Ψ.

        Args:
            inputs: The size of h.
            outputs: The number of outputs per task.
            steps: The number of inner steps.

        Returns:
            A module that maps (h [task, inputs], the step index as a tensor, recurrent state) to (outputs
            [task, outputs], recurrent state). The state is None at the first step of every task.
        """
        raise NotImplementedError

    def describe(self, mean: Tensor, features: Tensor, slots: Tensor) -> Tensor:
        """Return the task descriptor, which is the first part of h. The default, as published, is `mean`.

        Args:
            mean: The mean feature, [task, feature].
            features: The support features, [task, image, feature].
            slots: The image indices of each class, [task, class, shot], padded with -1.

        Returns:
            A tensor [task, n], where n does not depend on the number of classes or images.
        """
        return mean

    @torch.no_grad()
    def _infer_descriptor_size(self, feature_count: int) -> int:
        """Return the output size of `describe`, by running it on random tasks of `feature_count` features."""
        like = next(self.parameters(), torch.empty(0))
        features = sample_normal(create_root_key(0, "describe", like.device), (2, 6, feature_count)).to(like)
        slots = torch.arange(6, device=like.device).view(3, 2).expand(2, -1, -1)
        method = f"{type(self).__name__}.describe"
        try:
            descriptor = self.describe(features.mean(1), features, slots)
        except Exception as error:
            raise IncompatibleError(f"{method} fails on an example task: {summarize_error(error)}") from error
        if descriptor.dim() != 2 or len(descriptor) != len(features):
            raise IncompatibleError(
                f"{method} must return shape [task, n]; for 2 tasks it returned {list(descriptor.shape)}."
            )
        return descriptor.shape[1]

    def build(self, inputs: int, steps: int, rate: float) -> None:
        """Create the parameters.

        Args:
            inputs: Twice the feature count, which is the networks' input size under the default `describe`.
            steps: The number of inner steps.
            rate: The initial base learning rate α′ of each step.
        """
        feature_count = inputs // 2
        inputs = self._infer_descriptor_size(feature_count) + feature_count
        self.rate_network, self.vote_network = (
            self.network(inputs, 1 + self.stochastic, steps) for _ in range(2)
        )
        votes = torch.full((steps,), 1 / steps) if self.start == "equal" else torch.eye(steps)[-1].clone()
        self.base_rates = nn.Parameter(torch.full((steps,), rate), self.learn_base)
        self.base_votes = nn.Parameter(votes, self.learn_base)
        if self.stochastic:  # [step, rate or vote]
            self.log_spreads = nn.Parameter(torch.full((steps, 2), math.log(_INITIAL_STD)))
            self.prior_log_spreads = nn.Parameter(torch.full((steps, 2), math.log(_INITIAL_STD)))
        self.project()

    @torch.no_grad()
    def project(self) -> None:
        """Clamp α′ and v′ to (0, 1) in place, if `constrained` is set."""
        if self.constrained:
            for base in (self.base_rates, self.base_votes):
                base.clamp_(CLAMP_EPSILON, 1 - CLAMP_EPSILON)

    def forward(self, inputs: Tensor, step: Tensor, memory: tuple[Any, Any]) -> HyperpriorOutput:
        """Sample the sites "rate" and "vote" for one inner step.

        Args:
            inputs: h, of shape [task, n].
            step: The step index, a scalar tensor.
            memory: The `recurrent_state` of the previous step, or (None, None) at the first step.

        Returns:
            The learning rates, the ensemble weights and the next recurrent state.
        """
        rate_output, rate_state = self.rate_network(inputs, step, memory[0])
        vote_output, vote_state = self.vote_network(inputs, step, memory[1])
        rate_output, vote_output = self.rate_scale * rate_output, self.vote_scale * vote_output
        base_rate, base_vote = select_step_row(self.base_rates, step), select_step_row(self.base_votes, step)
        rate, vote = base_rate + rate_output[:, :1], base_vote + vote_output[:, :1]
        rate_dist, vote_dist = dist.Delta(rate), dist.Delta(vote)
        if self.stochastic:
            log_stds = select_step_row(self.log_spreads, step)
            log_rate = rate.clamp(min=CLAMP_EPSILON).log()
            rate_dist = dist.LogNormal(log_rate, (log_stds[0] + rate_output[:, 1:]).exp())
            vote_dist = dist.Normal(vote, (log_stds[1] + vote_output[:, 1:]).exp())
        with pyro.plate("tasks", len(inputs), dim=-2):
            rate, vote = pyro.sample("rate", rate_dist), pyro.sample("vote", vote_dist)
        if self.constrained:
            rate, vote = (value.clamp(CLAMP_EPSILON, 1 - CLAMP_EPSILON) for value in (rate, vote))
        return HyperpriorOutput(rate[:, 0], vote[:, 0], (rate_state, vote_state))

    def prior(self, tasks: int, step: Tensor) -> None:
        """Sample "rate" and "vote" at `step` for `tasks` tasks from the prior, centered on α′ and v′."""
        rate, vote = select_step_row(self.base_rates, step), select_step_row(self.base_votes, step)
        stds = select_step_row(self.prior_log_spreads, step).exp()
        with pyro.plate("tasks", tasks, dim=-2):
            pyro.sample("rate", dist.LogNormal(rate.clamp(min=CLAMP_EPSILON).log(), stds[0]))
            pyro.sample("vote", dist.Normal(vote, stds[1]))


def _add_base_settings(constructor: Callable[..., None]) -> Callable[..., None]:
    """Return `constructor` with a keyword for each setting of `Hyperprior` that it does not declare.

    Each defaults to None, which keeps the value that `constructor` sets.
    """
    declared = get_signature_parameters(constructor)
    added = {
        name: parameter.replace(
            kind=parameter.KEYWORD_ONLY, default=None, annotation=parameter.annotation | None
        )
        for name, parameter in get_signature_parameters(Hyperprior.__init__).items()
        if name not in declared
    }

    @functools.wraps(constructor)
    def wrapper(self: Hyperprior, *args: Any, **kwargs: Any) -> None:
        overrides = {name: kwargs.pop(name, None) for name in added}
        constructor(self, *args, **kwargs)
        for name, value in overrides.items():
            if value is not None:
                setattr(self, name, value)

    self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    wrapper.__signature__ = inspect.Signature([self_parameter, *declared.values(), *added.values()])  # type: ignore[attr-defined]
    return wrapper


def select_step_row(rows: Tensor, step: Tensor) -> Tensor:
    """Return `rows[step]` without reading `step` on the host, so that one trace serves every step."""
    return rows.index_select(0, step[None])[0]
