"""Checks of the guide against the true posterior that need only the terms of the ELBO."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppl_meta.diagnostics import arviz_calls
from ppl_meta.diagnostics.findings import Finding, create_skipped_finding
from ppl_meta.diagnostics.frozen_tasks import (
    DATA_DEPENDENT_PRIOR_REASON,
    FrozenTasks,
)
from ppl_meta.diagnostics.scales import LOG_SCALES_SITE
from ppl_meta.diagnostics.unconstrained import UnconstrainedLayout
from ppl_meta.evaluation.intervals import estimate_center_and_scale
from ppl_meta.evaluation.seed_intervals import compute_t_half_width

_CONSTANT_RATIO_TOLERANCE = 1e-6  # nats; float64 rounding stays far below this
_MAX_FINITE_VALUE = 1e30
_SCORING_DRAW_COUNT, _SVI_STEP_DRAW_COUNT = 500, 16


def _compute_log_ratios(tasks: FrozenTasks, draws: int) -> tuple[Tensor, Tensor | None]:
    """Return log p(z, data) - log q(z) by task [draw, task] and, if the model factorizes, by class."""
    chunks = list(tasks.in_chunks(draws))
    if tasks.two_covariance_prior:
        return torch.cat([tasks.compute_log_ratios_at_modal_scales(*chunk) for chunk in chunks]), None
    by_class = [part for chunk in chunks if (part := tasks.class_log_ratios(*chunk)) is not None]
    if by_class:  # the sum over classes omits only terms that are constant across draws
        ratios = torch.cat(by_class)
        return ratios.sum(-1), ratios
    return torch.cat([tasks.log_ratios(*chunk) for chunk in chunks]), None


def assess_importance_ratios(log_ratios: Tensor) -> Finding:
    """Summarize the Pareto k and effective sample size of each column of `log_ratios` [draw, ...]."""
    log_ratios = log_ratios.flatten(1).nan_to_num(-_MAX_FINITE_VALUE, _MAX_FINITE_VALUE, -_MAX_FINITE_VALUE)
    ess = log_ratios.softmax(0).square().sum(0).reciprocal()
    is_varying = log_ratios.std(0) > _CONSTANT_RATIO_TOLERANCE
    numbers: dict[str, Any] = {
        "draws": len(log_ratios),
        "ess": float(ess.median()),
        "exact": not is_varying.any(),
    }
    if numbers["exact"]:  # no tail to fit; ArviZ would say k = inf
        return Finding(numbers | {"pareto_k": None, "pareto_k_max": None, "unreliable_share": 0.0})
    # k is not finite if the tail underflows. JSON has no infinity, so report 99.
    k = torch.from_numpy(arviz_calls.compute_pareto_k(log_ratios[:, is_varying].numpy())).nan_to_num(99, 99)
    numbers |= {"pareto_k": float(k.median()), "pareto_k_max": float(k.max())}
    unreliable_fraction = float((k > arviz_calls.get_pareto_k_limit(len(log_ratios))).sum() / len(is_varying))
    return Finding(numbers | {"unreliable_share": unreliable_fraction}, {"pareto_k": k})


def importance_check(tasks: FrozenTasks, draws: int = 2000) -> Finding:
    """Assess the guide as an importance sampler (Yao et al. 2018).

    The two-covariance model's log-scales are fixed at their mode, because their guide is overdispersed by
    design.

    Args:
        tasks: The tasks to check the guide on.
        draws: The number of guide samples per task.

    Returns:
        A finding with the median "pareto_k" and "ess" over tasks, and the same "per_class". If "exact" is
        true, the ratios are constant and there is no k.
    """
    if reason := tasks.get_skip_reason(needs_density=True):
        return create_skipped_finding(reason)
    by_task, by_class = _compute_log_ratios(tasks, draws)
    task_finding = assess_importance_ratios(by_task)
    class_finding = (
        create_skipped_finding("The posterior does not factorise over classes.")
        if by_class is None
        else assess_importance_ratios(by_class)
    )
    arrays = task_finding.arrays | {f"class_{name}": value for name, value in class_finding.arrays.items()}
    numbers = task_finding.numbers | {
        "per_class": class_finding.summary(),
        "never_inferred": tasks.never_inferred,
    }
    if prior := tasks.two_covariance_prior:
        power = prior.compute_likelihood_power(tasks.support.loc.shape[-1])
        numbers |= {"conditional_on": LOG_SCALES_SITE, "likelihood_power": float(power.mean())}
    return Finding(numbers, arrays)


def inner_objective(tasks: FrozenTasks) -> Finding:
    """Return the ELBO per image of `tasks` before each inner step and after the last, as "elbo"."""
    if not tasks.step_losses.shape[1]:
        return create_skipped_finding("The learner takes no inner steps.")
    elbo = -torch.cat([tasks.step_losses, tasks.inner_loss()[:, None]], 1)
    objective = type(tasks.learner.head.objective).__name__
    return Finding({"objective": objective, "elbo": elbo.mean(0).tolist()}, {"elbo": elbo})


class _AffineGuideCorrection:
    """A learnable shift and scale of the guide's continuous latents, in unconstrained space."""

    def __init__(self, tasks: FrozenTasks, layout: UnconstrainedLayout) -> None:
        self.tasks, self.layout = tasks, layout
        points = layout.unconstrain(tasks.latents(tasks.draws_at_once))
        self.center, self.scale = estimate_center_and_scale(points)
        self.params = self.center.new_zeros(2, *self.center.shape, requires_grad=True)

    def compute_elbo(self, draws: int, purpose: int | str) -> Tensor:
        """Return the corrected guide's ELBO [draw, task], minus the original guide's constant entropy."""
        latents, (shift, log_factor) = self.tasks.latents(draws, purpose), self.params
        points = self.layout.unconstrain(latents)
        corrected, log_jacobian = self.layout.constrain(
            self.center + self.scale * shift + log_factor.exp() * (points - self.center)
        )
        entropy_change = (
            log_jacobian - self.layout.constrain(points)[1] + self.layout.sum_coordinates(log_factor[None])
        )
        return self.tasks.log_joint(latents | corrected) + entropy_change


def amortization_gap(tasks: FrozenTasks, steps: int = 300) -> Finding:
    """Measure the ELBO that the guide gains from per-task SVI on the means and scales of its latents.

    Args:
        tasks: The tasks to refine the guide on, independently.
        steps: The number of SVI steps.

    Returns:
        A finding with the mean "gap" in nats per task, its "ci95", and whether SVI "converged".
    """
    if reason := tasks.get_skip_reason(needs_density=True):
        return create_skipped_finding(reason)
    if tasks.two_covariance_prior:
        return create_skipped_finding("The two-covariance guide is a closed form, so nothing is amortized.")
    if tasks.log_ratios(tasks.draws_at_once, 0).std(0).max() <= _CONSTANT_RATIO_TOLERANCE:
        return Finding({"gap": 0.0, "ci95": 0.0, "steps": 0, "converged": True})
    if not (layout := UnconstrainedLayout(tasks)).bijections:
        return create_skipped_finding("No latent is continuous.")
    correction = _AffineGuideCorrection(tasks, layout)
    params = correction.params

    @torch.no_grad()
    def evaluate_elbo() -> Tensor:
        """Estimate the ELBO [task] with common random numbers, so that noise cancels in differences."""
        chunks = tasks.in_chunks(_SCORING_DRAW_COUNT)
        return torch.cat([correction.compute_elbo(size, f"score {start}") for size, start in chunks]).nanmean(
            0
        )

    optimizer, elbos = torch.optim.Adam([params], 0.2, betas=(0.9, 0.95)), [evaluate_elbo()]
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    averaged_params = torch.zeros_like(params)  # Polyak average over the second half of the steps
    for step in range(1, steps + 1):
        with torch.enable_grad():
            loss = -correction.compute_elbo(_SVI_STEP_DRAW_COUNT, step).mean(0).sum()
            params.grad = torch.autograd.grad(loss, params)[0].nan_to_num(0, 0, 0)
        optimizer.step()
        scheduler.step()
        averaged_params.lerp_(params.detach(), 1 / max(1, step - steps // 2))
        if step in (steps * 9 // 10, steps):
            elbos.append(evaluate_elbo())
    params.data = averaged_params
    # The uncorrected guide is a candidate too, so the gap is at least 0.
    gaps = (torch.fmax(elbos[-1], evaluate_elbo()) - elbos[0]).nan_to_num(0, _MAX_FINITE_VALUE).clamp(min=0)
    converged = bool((elbos[-1] - elbos[-2]).mean() < 0.5 + 0.01 * gaps.mean())
    ci95 = compute_t_half_width(gaps) if len(gaps) > 1 else None
    return Finding({"gap": float(gaps.mean()), "ci95": ci95, "steps": steps, "converged": converged})


def contraction(batches: Sequence[FrozenTasks], draws: int = 200) -> Finding:
    """Compute 1 - posterior variance / prior variance, as a median over each continuous latent's values.

    Args:
        batches: Tasks of one learner, in order of increasing shots.
        draws: The number of samples per variance estimate.

    Returns:
        A finding with the "shots" of each batch, and one value per batch for each of the "latents".
        "contraction" holds those of the main latent.
    """
    if batches[0].prior_reads_support:
        return create_skipped_finding(DATA_DEPENDENT_PRIOR_REASON)
    by_latent: dict[str, list[float]] = {}
    for tasks in batches:
        samples = tasks.latents(draws), tasks.prior_latents(draws)
        for name in filter(tasks.bijection, tasks.latent_sites):
            posterior_scale, prior_scale = (
                estimate_center_and_scale(tasks.columns(name, latents[name]))[1] for latents in samples
            )
            by_latent.setdefault(name, []).append(
                1 - float((posterior_scale / prior_scale).nan_to_num(1, 1).square().median())
            )
    if not by_latent:
        return create_skipped_finding("No latent is continuous.")
    main_values = by_latent.get(batches[0].main_latent) or next(iter(by_latent.values()))
    return Finding(
        {
            "shots": [tasks.support.shots for tasks in batches],
            "contraction": main_values,
            "latents": by_latent,
        }
    )
