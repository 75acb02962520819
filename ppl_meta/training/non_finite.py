"""Locate the first non-finite value in a meta-gradient computation."""

from collections.abc import Iterable
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_meta.acceleration.execution import Execution
from ppl_meta.learners.base.backbone import Backbone
from ppl_meta.learners.base.learner import Learner
from ppl_meta.models.sites import compute_site_log_prob
from ppl_meta.structures.episode import Episode
from ppl_meta.utils.parameters import detach_weights


class _NonFiniteError(Exception):
    """Interrupts the forward pass. Its message describes the non-finite value."""


def _are_finite(values: Iterable[Tensor | None]) -> bool:
    return all(value is None or bool(value.isfinite().all()) for value in values)


class _FiniteCheckMessenger(Messenger):
    """Raises at the first site whose value, log-density or gradient for `weights` is not finite."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.weights = weights

    def _pyro_post_sample(self, msg: dict[str, Any]) -> None:
        if site_is_subsample(msg):
            return
        distribution = getattr(msg["fn"], "base_dist", msg["fn"])
        site_description = f"the Pyro site {msg['name']!r} ({type(distribution).__name__})"
        log_prob = compute_site_log_prob(msg)
        if not _are_finite([msg["value"], log_prob]):
            raise _NonFiniteError(
                f"The first value or log-density that is not finite is at {site_description}."
            )
        if log_prob.requires_grad and not _are_finite(
            torch.autograd.grad(log_prob.sum(), self.weights, retain_graph=True, allow_unused=True)
        ):
            raise _NonFiniteError(f"The first gradient that is not finite comes from {site_description}.")


def _check_features_finite(module: Backbone, inputs: Any, outputs: Any) -> None:
    if not _are_finite(outputs):
        raise _NonFiniteError("The encoder's features are not finite, before they reach a Pyro site.")


def describe_first_non_finite(
    learner: Learner, episode: Episode, convolution_dtype: torch.dtype | None
) -> str | None:
    """Describe the first non-finite value in the meta-gradient of `episode`, or return None."""
    weights = detach_weights(learner)
    trainable = {name: value for name, value in weights.items() if value.requires_grad}
    backbones = [module for module in learner.modules() if isinstance(module, Backbone)]
    hooks = [backbone.register_forward_hook(_check_features_finite) for backbone in backbones]
    try:
        with torch.enable_grad(), _FiniteCheckMessenger(list(trainable.values())):
            loss = learner.meta_loss(weights, episode, Execution(convolution_dtype)).loss
    except _NonFiniteError as error:
        return str(error)
    finally:
        for hook in hooks:
            hook.remove()
    if not _are_finite([loss]):
        return "Every Pyro site is finite, but the query loss is not."
    gradients = torch.autograd.grad(loss, list(trainable.values()), allow_unused=True)
    non_finite_names = [
        name for name, gradient in zip(trainable, gradients, strict=True) if not _are_finite([gradient])
    ]
    return (
        f"Every Pyro site is finite, but the gradient of {non_finite_names[-1]} is not."
        if non_finite_names
        else None
    )
