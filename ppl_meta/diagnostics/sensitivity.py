"""The posterior's sensitivity to power-scaling the prior and the likelihood (Kallioinen et al. 2024)."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_meta.diagnostics.arviz_calls import compute_power_scale_sensitivity
from ppl_meta.diagnostics.findings import Finding, create_skipped_finding
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks

SENSITIVITY_THRESHOLD = 0.05
"""The default `threshold` of `az.psense_summary`."""
_MAX_VALUES_PER_LATENT, _PERMUTATION_COUNT = 32, 4
_JOINT_PRIOR_NAME = "all latents"  # scaled if every prior depends on another latent, such as a discrete one


def find_top_level_priors(tasks: FrozenTasks) -> list[str]:
    """Return the names of the latents of `tasks` whose prior depends on no other latent."""
    latents = tasks.latents(2)
    terms, swapped = (
        tasks.split_log_joint(latents).log_prior_by_latent,
        {name: values.flip(0) for name, values in latents.items()},
    )
    return [
        name
        for name, term in terms.items()
        if torch.equal(term, tasks.split_log_joint(swapped | {name: latents[name]}).log_prior_by_latent[name])
    ]


def _estimate_sensitivities(subsets: list[Tensor], log_density: Tensor) -> list[dict[str, Any]]:
    """Return the root mean square sensitivity of each of `subsets` [draw, n] to `log_density` [draw].

    A density of many dimensions gives noisy weights, which inflate every sensitivity. Permuted weights
    measure that "noise", and it is subtracted in quadrature. An estimate is "resolved" unless the noise could
    explain both it and the threshold, within three standard deviations.
    """
    rng, weights, values = np.random.default_rng(0), log_density.numpy(), torch.cat(subsets, 1).numpy()
    variants = weights, *(rng.permutation(weights) for _ in range(_PERMUTATION_COUNT))
    squares = torch.from_numpy(np.square([compute_power_scale_sensitivity(values, row) for row in variants]))
    estimates = []
    for part in squares.split([subset.shape[1] for subset in subsets], 1):
        noise = float(part[1:].mean().sqrt())
        value = float((part[0].mean() - noise**2).relu().sqrt())
        is_resolved = max(value, SENSITIVITY_THRESHOLD) ** 2 > 3 * (2 / part.shape[1]) ** 0.5 * noise**2
        estimates.append({"value": value, "noise": noise, "resolved": is_resolved})
    return estimates


def _classify_sensitivity(priors: list[dict[str, Any]], likelihood: dict[str, Any]) -> str:
    if not any(prior["resolved"] and prior["value"] >= SENSITIVITY_THRESHOLD for prior in priors):
        return "insensitive to the prior" if all(prior["resolved"] for prior in priors) else "inconclusive"
    if not likelihood["resolved"]:
        return "sensitive to the prior"
    is_informed = likelihood["value"] >= SENSITIVITY_THRESHOLD
    return "potential prior-data conflict" if is_informed else "potential strong prior / weak likelihood"


def prior_sensitivity(tasks: FrozenTasks, draws: int = 2000) -> Finding:
    """Run `az.psense` on the guide's draws, for each top-level prior and for the likelihood.

    Scaling a lower level of a hierarchy too would scale its parents' likelihood, so those priors are fixed.

    Args:
        tasks: The tasks. The check runs on the first one.
        draws: The number of guide samples.

    Returns:
        A finding with the "scaled_priors" and, for each of the "latents" in unconstrained space, a "verdict"
        and its sensitivities to the "likelihood" and to each of the "priors".
    """
    task = tasks.only(torch.tensor([0]))
    if reason := task.get_skip_reason(needs_fixed_prior=True, needs_density=True):
        return create_skipped_finding(reason)
    scaled_names = find_top_level_priors(task)

    def sample_chunk(size: int, start: int) -> list[Tensor]:
        """Return the log-densities [draw, component], and a subset [draw, n] of each latent's elements."""
        latents = task.latents(size, start)
        terms = task.split_log_joint(latents)
        priors = [task.columns(name, terms.log_prior_by_latent[name]).sum(-1) for name in scaled_names]
        results = [torch.cat([*(priors or [terms.log_prior]), terms.log_likelihood], 1)]
        for name, values in latents.items():
            bijection = task.bijection(name)  # the heavy tail of a scale would dominate the distance
            columns = task.columns(name, bijection.inv(values) if bijection else values)[:, 0]
            results.append(columns[:, :: math.ceil(columns.shape[1] / _MAX_VALUES_PER_LATENT)].clone())
        return results

    chunks = [sample_chunk(*chunk) for chunk in task.in_chunks(draws)]
    log_densities, *subsets = map(torch.cat, zip(*chunks, strict=True))
    by_component = [_estimate_sensitivities(subsets, log_density) for log_density in log_densities.T]
    prior_names = scaled_names or [_JOINT_PRIOR_NAME]
    latents = {
        name: {
            "priors": dict(zip(prior_names, priors, strict=True)),
            "likelihood": likelihood,
            "verdict": _classify_sensitivity(priors, likelihood),
        }
        for name, *priors, likelihood in zip(task.latent_sites, *by_component, strict=True)
    }
    return Finding(
        {"draws": draws, "threshold": SENSITIVITY_THRESHOLD, "scaled_priors": prior_names, "latents": latents}
    )
