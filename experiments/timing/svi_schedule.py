"""Compare schedules of the automatic guide's steps by their ELBO. E³BM's hyperprior learns two of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import ppl_meta as pm
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from ppl_meta.inference.autoguide import bind_autoguide_state, fit_autoguide
from ppl_meta.inference.inner_loop import scale_per_task
from ppl_meta.inference.natural_gradient import StepState, compute_steps
from ppl_meta.inference.params import init_local_param_stores
from ppl_meta.inference.traces import estimate_elbo_terms
from ppl_meta.models.hyperpriors import FullyConnectedHyperprior
from ppl_meta.utils.metrics import compute_ci95_half_width
from ppl_meta.utils.parameters import Weights

_SHORT_STEP_COUNT, _TRAINING_TASK_COUNT, _LEARNING_RATE = 8, 2, 0.03


def _create_scheduled_update(hyperprior: pm.Hyperprior) -> Callable[..., tuple[Weights, StepState]]:
    """Return `compute_steps` with each task's step multiplied by the rate of `hyperprior`."""

    def compute_scheduled_steps(*arguments: Any) -> tuple[Weights, StepState]:
        (steps, state), index = compute_steps(*arguments), arguments[4]
        sizes = [
            torch.cat([value.flatten(1) for value in part.values()], 1).abs().mean(1) for part in state[:2]
        ]
        inputs = torch.stack([*(size.log() / 4 for size in sizes), state.rate_fraction, sizes[0]], 1).detach()
        steps = scale_per_task(hyperprior(inputs, torch.tensor(index), (None, None)).rate, steps)
        return steps, state._replace(steps=steps)

    return compute_scheduled_steps


def estimate_fitted_elbo(tasks: FrozenTasks, update: Callable = compute_steps, draws: int = 64) -> Tensor:
    """Return the ELBO [task] of `tasks` after a fit by `update`. It is differentiable in grad mode."""
    head, support, keys = tasks.learner.head, tasks.support, tasks.keys
    with head.enter_program_context(tasks.weights, torch.is_grad_enabled()):
        state, _ = fit_autoguide(head.program, support, keys, update)
        terms = estimate_elbo_terms(bind_autoguide_state(head.program, state), support, keys, draws, False)
    return (terms.log_likelihood - terms.divergence).mean(0)


def _train_hyperprior(
    learner: pm.PrototypeLearner, split: pm.Split, rate_scale: float, iterations: int
) -> pm.Hyperprior:
    """Return a hyperprior with λ = `rate_scale`, trained for the final ELBO on tasks of 1 to 5 shots."""
    hyperprior = FullyConnectedHyperprior(rate_scale=rate_scale)
    hyperprior.build(4, _SHORT_STEP_COUNT, 1.0)
    init_local_param_stores(hyperprior.double())
    optimizer = torch.optim.Adam(hyperprior.parameters(), _LEARNING_RATE)
    for iteration in range(iterations):
        tasks = FrozenTasks.sample(learner, split, 5, 1 + iteration % 5, _TRAINING_TASK_COUNT, iteration)
        optimizer.zero_grad()
        (-estimate_fitted_elbo(tasks, _create_scheduled_update(hyperprior), 16).mean()).backward()
        optimizer.step()
    return hyperprior


def compare_schedules(run: pm.Run, task_count: int, iterations: int) -> dict[str, str]:
    """Return each schedule's gain in ELBO per test task over the 24 steps of `inference_version=1`.

    Half of the `task_count` tasks have 1 shot, and half 5. Each hyperprior trains for `iterations` updates.
    """
    learner, guide = run.learner, run.learner.head.program.automatic
    batches = [FrozenTasks.sample(learner, run.dataset.test, 5, shots, task_count // 2) for shots in (1, 5)]

    @torch.no_grad()
    def estimate_test_elbos(
        version: int, steps: int, rate: float, update: Callable = compute_steps
    ) -> Tensor:
        learner.head.program.inference_version, guide.test_steps, guide.rate = version, steps, rate
        return torch.cat([estimate_fitted_elbo(tasks, update) for tasks in batches])

    baseline = estimate_test_elbos(1, 24, 0.5)
    elbos = {"version 1, 8 steps": estimate_test_elbos(1, _SHORT_STEP_COUNT, 0.5)}
    elbos |= {f"{steps} steps": estimate_test_elbos(2, steps, 1.0) for steps in (_SHORT_STEP_COUNT, 10)}
    guide.steps = _SHORT_STEP_COUNT
    for rate_scale in (0.0, 0.1) if iterations else ():
        update = _create_scheduled_update(
            _train_hyperprior(learner, run.dataset.train, rate_scale, iterations)
        )
        elbos[f"8 steps, hyperprior with lambda = {rate_scale}"] = estimate_test_elbos(
            2, _SHORT_STEP_COUNT, 1.0, update
        )
    gains = {name: values - baseline for name, values in elbos.items()}
    return {
        name: f"{gain.mean():+.2f} +- {compute_ci95_half_width(gain):.2f}" for name, gain in gains.items()
    }
