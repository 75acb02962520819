"""NUTS on tasks with fixed embeddings, and its comparison with the guide."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.diagnostics import arviz_calls
from ppl_meta.diagnostics.annealing import fit_diagonal_gaussian
from ppl_meta.diagnostics.findings import Finding, create_skipped_finding
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks, Latents
from ppl_meta.diagnostics.latent_space import LatentSpace
from ppl_meta.evaluation.intervals import estimate_center_and_scale
from ppl_meta.inference.nuts import run_nuts

MAX_R_HAT = 1.05  # for the maximum over hundreds of values from short chains, 1.01 would fail by chance
MAX_MEAN_ERROR, MAX_SCALE_RATIO = 0.25, 1.15
VERDICT_AGREES, VERDICT_NOT_CONVERGED = "agrees", "not converged"
DEFAULT_CHAIN_COUNT, DEFAULT_WARM_UP, DEFAULT_NUTS_DRAW_COUNT = 4, 50, 300
_GUIDE_DRAW_COUNT, _PRECONDITIONER_PAIR_COUNT = 2000, 8
NUTS_COST_REASON = (
    "NUTS was skipped, because it takes minutes on a two-covariance model of this size. To run it, pass "
    f"--nuts-draws {DEFAULT_NUTS_DRAW_COUNT}."
)


def get_sampling_skip_reason(tasks: FrozenTasks) -> str | None:
    """Return the reason why NUTS cannot sample the posterior of `tasks`, or None if it can."""
    if reason := tasks.get_skip_reason():
        return reason
    if not all(map(tasks.bijection, tasks.latent_sites)):
        return "NUTS cannot sample a latent that is discrete or lies on a manifold."
    return None


def get_nuts_skip_reason(tasks: FrozenTasks) -> str | None:
    """Return the reason why NUTS is not a valid reference for the guide of `tasks`, or None if it is."""
    if (prior := tasks.two_covariance_prior) and prior.is_centred:
        return (
            "The features are centred on their support set. The joint density treats that as evidence about "
            "the scales, and the guide does not, so NUTS is not a valid reference."
        )
    return get_sampling_skip_reason(tasks)


def sample_nuts(
    tasks: FrozenTasks, chains: int, warm_up: int, draws: int, progress: bool = False
) -> tuple[Latents, dict[str, Tensor]]:
    """Run NUTS on the joint posterior of all `tasks`. Call `get_sampling_skip_reason` first.

    Args:
        tasks: The tasks.
        chains: The number of chains.
        warm_up: The number of discarded iterations per chain.
        draws: The number of retained draws per chain.
        progress: Whether to show a progress bar.

    Returns:
        The latents [chain × draw, task, n, *event], and the sampler's statistics [chain, draw].
    """
    space, seed = LatentSpace(tasks), int(tasks.keys[0])
    generator = torch.Generator().manual_seed(seed)
    # A mass matrix estimated from a short warm-up would be noisier than this fit's scales.
    fit = fit_diagonal_gaussian(
        partial(space.compute_log_density, tasks),
        space.initial_moments,
        _PRECONDITIONER_PAIR_COUNT,
        generator,
    )

    def compute_log_density(points: Tensor) -> Tensor:
        return space.compute_log_density(tasks, fit.loc + fit.scale * points).sum(1)

    noise = torch.randn(chains, *fit.loc.shape, generator=generator, dtype=fit.loc.dtype)
    with tqdm(
        desc="NUTS", total=chains * (warm_up + draws), leave=False, disable=None if progress else True
    ) as bar:
        # R-hat needs overdispersed initial points.
        result = run_nuts(TracedExecution()(compute_log_density), 2 * noise, warm_up, draws, seed, bar.update)
    with torch.no_grad():
        return space.constrain(tasks, fit.loc + fit.scale * result.points.flatten(0, 1)), result.statistics


def _assess_nuts_agreement(errors: Tensor, ratios: Tensor, ess: Tensor) -> dict[str, Any]:
    """Judge a latent's `errors` and scale `ratios`, with limits widened by 3 / √(total `ess`)."""
    error, ratio = float(errors.square().mean().sqrt()), float(ratios.median())
    noise = 3 / math.sqrt(max(float(ess.sum()), 1))
    if not abs(math.log(max(ratio, 1e-9))) < math.log(MAX_SCALE_RATIO) + noise:
        verdict = "too narrow" if ratio < 1 else "too wide"
    else:
        verdict = VERDICT_AGREES if error < MAX_MEAN_ERROR + noise else "off centre"
    return {"mean_error": error, "scale_ratio": ratio, "verdict": verdict}


def nuts_check(
    tasks: FrozenTasks,
    chains: int = DEFAULT_CHAIN_COUNT,
    warm_up: int = DEFAULT_WARM_UP,
    draws: int = DEFAULT_NUTS_DRAW_COUNT,
    progress: bool = False,
) -> Finding:
    """Compare the guide's center and scale with those of NUTS, for every latent.

    Args:
        tasks: The tasks. NUTS runs on the first one.
        chains: The number of chains.
        warm_up: The number of discarded steps per chain, which tune the step size.
        draws: The number of retained draws per chain.
        progress: Whether to show a progress bar.

    Returns:
        A finding with the "verdict", "r_hat_max", "ess_min" and "divergences", and for each of the "latents"
        a "mean_error" in posterior standard deviations and a "scale_ratio".
    """
    task = tasks.only(torch.tensor([0]))
    if reason := get_nuts_skip_reason(task):
        return create_skipped_finding(reason)
    guide = task.latents(_GUIDE_DRAW_COUNT)
    samples, statistics = sample_nuts(task, chains, warm_up, draws, progress)

    arrays: dict[str, Tensor] = {}
    latents, r_hats, min_ess = {}, [], []
    for name, values in guide.items():
        by_chain = task.columns(name, samples[name])[:, 0].unflatten(0, (chains, draws))
        r_hat, ess = map(torch.from_numpy, arviz_calls.compute_rhat_and_ess(by_chain.numpy()))
        r_hats.append(float(r_hat.nan_to_num(99, 99).max()))
        min_ess.append(float(ess.nan_to_num(0).min()))
        center, scale = estimate_center_and_scale(by_chain.flatten(0, 1))
        guide_center, guide_scale = estimate_center_and_scale(task.columns(name, values)[:, 0])
        errors, ratios = (part / scale.clamp(min=1e-12) for part in (guide_center - center, guide_scale))
        latents[name] = _assess_nuts_agreement(errors, ratios, ess.nan_to_num(0))
        arrays |= {f"errors of {name}": errors, f"ratios of {name}": ratios}

    main_name, divergences = task.main_latent, int(statistics["diverging"].sum())
    verdicts = (
        latent["verdict"]
        for latent in (latents[main_name], *latents.values())
        if latent["verdict"] != VERDICT_AGREES
    )
    numbers = latents[main_name] | {
        "chains": chains,
        "draws": draws,
        "r_hat_max": max(r_hats),
        "ess_min": min(min_ess),
        "divergences": divergences,
        "verdict": VERDICT_NOT_CONVERGED
        if max(r_hats) > MAX_R_HAT or divergences
        else next(verdicts, VERDICT_AGREES),
        "latents": latents,
    }
    main_arrays = {key: arrays[f"{key} of {main_name}"] for key in ("errors", "ratios")}
    return Finding(numbers, arrays | main_arrays | {"draws": samples[main_name][:, 0]})
