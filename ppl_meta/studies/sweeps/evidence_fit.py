"""Fit a model's parameters by maximizing its evidence (type-II maximum likelihood).

The objective is the evidence itself if the guide is exact. Otherwise it is the ELBO of a Gaussian that is
refined for each task along with the parameters, so the result does not depend on the guide.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_meta.diagnostics.annealing import MAX_FIT_RATE, DiagonalGaussianFit
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from ppl_meta.diagnostics.latent_space import LatentSpace
from ppl_meta.diagnostics.marginal_likelihood import compute_log_jacobian, has_exact_guide
from ppl_meta.inference.traces import estimate_elbo_terms
from ppl_meta.utils.parameters import Weights

MAX_STEP_COUNT = 400
_TOLERANCE = 1e-3  # the predicted gain of a step at convergence, in nats per image
_INITIAL_STEP_SIZE, _STEP_GROWTH, _STEP_DECAY = 0.1, 1.2, 0.5
_WARM_UP_STEP_COUNT = 8


@dataclass(frozen=True, eq=False)
class TaskBatch:
    """Tasks whose embedding means are fixed, and whose variances follow the weights.

    Attributes:
        tasks: The tasks under the initial weights.
        features: The encoder's output, [task, class × shot, feature].
    """

    tasks: FrozenTasks
    features: Tensor

    @cached_property
    def _variance_inputs(self) -> Tensor:
        """`features`, or only their first row if all images have the same variance."""
        images = self.tasks.learner.head.embed_features(self.tasks.weights, self.features[:1])
        return self.features[:1, :1] if images.share_variance else self.features

    def bind_weights(self, overrides: Weights) -> FrozenTasks:
        """Return the tasks with `overrides` in place of the head's initial weights."""
        weights, support = self.tasks.weights | overrides, self.tasks.support
        var = self.tasks.learner.head.embed_features(weights, self._variance_inputs).var
        var = var.expand_as(support.images.loc).unflatten(1, support.mask.shape[1:])
        return replace(self.tasks, weights=weights, support=support._replace(var=var))


class _BatchObjective:
    """The evidence of `batch`, or its ELBO unless `is_exact`. `weights` are the initial ones."""

    def __init__(self, batch: TaskBatch, weights: Weights, is_exact: bool) -> None:
        self.batch, self.is_exact = batch, is_exact
        if not is_exact:
            with torch.no_grad():
                self.space = LatentSpace(batch.bind_weights(weights))
            generator = torch.Generator().manual_seed(int(batch.tasks.keys[0]))
            self.posterior = DiagonalGaussianFit(self.space.initial_moments, generator)

    @torch.enable_grad()
    def accumulate_gradient(self, weights: Weights) -> float:
        """Return the objective at `weights`, backpropagate it, and take one step on the tasks' Gaussians."""
        tasks = self.batch.bind_weights(weights)
        if self.is_exact:
            with tasks.learner.head.enter_program_context(tasks.weights, False):
                terms = estimate_elbo_terms(tasks.program, tasks.support, tasks.keys, 1, False)
            objective = (terms.log_likelihood - terms.divergence).sum()
            if objective.requires_grad:
                objective.backward()
        else:
            points = self.posterior.sample_points(1).requires_grad_()
            log_ratios = self.space.compute_log_density(tasks, points)
            (log_ratios.sum() / len(points)).backward()
            with torch.no_grad():
                objective = (log_ratios - self.posterior.compute_log_prob(points)).mean(0).sum()
                if objective.isfinite() and points.grad is not None:
                    self.posterior.update(points, len(points) * points.grad.nan_to_num(0, 0, 0), MAX_FIT_RATE)
        return float(objective.detach() + compute_log_jacobian(tasks).sum())


class EvidenceFit(NamedTuple):
    """The result of `maximize_evidence`."""

    weights: Weights
    objective: float
    """The final evidence or ELBO, in nats per image."""
    step_count: int
    has_converged: bool


def find_model_weights(batch: TaskBatch, names: list[str]) -> Weights:
    """Return the initial weights of `batch` that are in `names` and that the model's density depends on."""
    weights = batch.tasks.weights
    leaves = {name: weights[name].detach().requires_grad_() for name in names}
    if leaves:
        _BatchObjective(batch, {}, is_exact=False).accumulate_gradient(leaves)
    return {name: weights[name] for name, leaf in leaves.items() if leaf.grad is not None}


def maximize_evidence(
    batches: list[TaskBatch], initial_params: Weights, get_weights: Callable[[Weights], Weights] = dict
) -> EvidenceFit:
    """Maximize the evidence of `batches` over the parameters of `get_weights`, from `initial_params`.

    The optimizer is Rprop (Riedmiller and Braun 1993), which adapts each element's step size to the signs of
    its gradients. It needs no learning rate in any units, and anneals itself if the gradients are noisy. An
    element stops once its predicted gain is negligible, so a log-variance whose optimum is −∞ stays finite.
    """
    weights, shapes = (
        get_weights(initial_params),
        {name: value.shape for name, value in initial_params.items()},
    )
    is_exact = has_exact_guide(batches[0].bind_weights(weights))
    objectives = [_BatchObjective(batch, weights, is_exact) for batch in batches]
    image_count = sum(batch.tasks.support.mask.numel() for batch in batches)

    def unflatten_params(vector: Tensor) -> Weights:
        parts = vector.split([shape.numel() for shape in shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}

    @torch.enable_grad()
    def compute_value_and_gradient(vector: Tensor) -> tuple[float, Tensor]:
        leaf = vector.detach().requires_grad_()
        total = sum(
            objective.accumulate_gradient(get_weights(unflatten_params(leaf))) for objective in objectives
        )
        return total / image_count, (0 * vector if leaf.grad is None else leaf.grad) / image_count

    vector = torch.cat([torch.zeros(0), *(value.flatten() for value in initial_params.values())])
    for _ in range(0 if is_exact else _WARM_UP_STEP_COUNT):
        compute_value_and_gradient(vector)
    step_sizes, signs = torch.full_like(vector, _INITIAL_STEP_SIZE), torch.zeros_like(vector)
    value, has_converged, step_count = -math.inf, False, 0
    while not has_converged and step_count < MAX_STEP_COUNT:
        step_count += 1
        candidate = vector + signs * step_sizes
        candidate_value, gradient = compute_value_and_gradient(candidate)
        if not (math.isfinite(candidate_value) and gradient.isfinite().all()):
            step_sizes = step_sizes * _STEP_DECAY
            continue
        vector, value, agreement = candidate, candidate_value, gradient * signs
        gains = gradient.abs() * step_sizes
        has_converged = bool(gains.sum() < _TOLERANCE)
        step_sizes = step_sizes * torch.where(
            agreement > 0, _STEP_GROWTH, torch.where(agreement < 0, _STEP_DECAY, 1)
        )
        signs = gradient.sign() * ((agreement >= 0) & (gains > _TOLERANCE / (2 * len(vector) + 1)))
    return EvidenceFit(get_weights(unflatten_params(vector)), value, step_count, has_converged)


def _decompose_weight(weight: Tensor) -> Tensor:
    """Return the mean of `weight`, its last axis's means minus that, and the remainder, [3, *shape]."""
    mean = weight.mean().expand_as(weight)
    last_axis_means = weight.reshape(-1, *weight.shape[-1:]).mean(0).expand_as(weight)
    return torch.stack([mean, last_axis_means - mean, weight - last_axis_means])


def shrink_weights(batches: list[TaskBatch], weights: Weights) -> EvidenceFit:
    """Shift each of `weights` and shrink it towards its mean, as far as raises the evidence of `batches`.

    This fits at most three numbers per tensor, so a few classes suffice. It removes the parameters that only
    fit noise in the training classes, such as the loadings of a factor that the data do not have.
    """
    components = {name: _decompose_weight(weight) for name, weight in weights.items()}

    def get_weights(params: Weights) -> Weights:
        return {
            name: mean + params[name][0] + params[name][1] * last_axis_term + params[name][2] * remainder
            for name, (mean, last_axis_term, remainder) in components.items()
        }

    initial = torch.tensor([0, 1, 1], dtype=torch.float64)
    return maximize_evidence(batches, dict.fromkeys(weights, initial), get_weights)


def count_shrinkage_coefficients(weights: Weights) -> int:
    """Return how many of the numbers that `shrink_weights` fits have an effect on `weights`."""
    return sum(1 + min(2, weight.squeeze().dim()) for weight in weights.values())
