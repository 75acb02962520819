"""Simulation-based calibration (SBC; Talts et al. 2018) of the guide on data that the model simulates.

A latent that the guide draws from its prior also has uniform ranks. So the joint density, which depends on
the data, is ranked as well (Modrák et al. 2023).
"""

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from ppl_meta.diagnostics.findings import Finding, create_skipped_finding
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from ppl_meta.evaluation.seed_intervals import compute_t_half_width

RANK_COUNT = 100
"""The number of possible ranks, among `RANK_COUNT - 1` draws."""
NOMINAL_COVERAGE = 0.9
FAMILYWISE_ERROR_RATE = 0.01
"""The upper bound on the probability that an exact guide fails, over all latents."""
KS_TOLERANCE = 0.02
"""Ranks within this Kolmogorov-Smirnov distance of uniform pass, even if the difference is significant."""
VERDICT_CALIBRATED, VERDICT_UNIFORM = "calibrated", "uniform"
_MAX_LEGENDRE_DEGREE, _MAX_VALUES_PER_CHUNK = 4, 4_000_000


def _compute_ks_statistic(samples: np.ndarray) -> np.ndarray:
    """Return the Kolmogorov-Smirnov statistic against Uniform(0, 1) for each column of `samples`."""
    return stats.ks_1samp(samples, stats.uniform.cdf, method="asymp", axis=0).statistic


def assess_rank_uniformity(ranks: Tensor, level: float = FAMILYWISE_ERROR_RATE) -> Finding:
    """Test `ranks` [simulation, ...] for uniformity at the significance `level`.

    Only simulations are independent. A Kolmogorov-Smirnov test per value detects a single large error.
    Neyman's smooth test, on each simulation's mean Legendre polynomials, detects a small error that many
    values share.
    """
    ranks, tail_count = ranks.reshape(len(ranks), -1), round(RANK_COUNT * (1 - NOMINAL_COVERAGE) / 2)
    quantiles = (ranks.numpy() + np.random.default_rng(0).random(ranks.shape)) / RANK_COUNT
    max_distance = float(_compute_ks_statistic(quantiles).max())
    ks_p_value = float(stats.kstwo.sf(max_distance, len(quantiles))) * quantiles.shape[1]
    moments = np.stack(
        [
            special.eval_legendre(1 + degree, 2 * quantiles - 1).mean(1)
            for degree in range(_MAX_LEGENDRE_DEGREE)
        ]
    )
    smooth_p_value = float(stats.ttest_1samp(moments, 0, axis=1).pvalue.min()) * _MAX_LEGENDRE_DEGREE
    distance = max_distance if 2 * ks_p_value < level else float(_compute_ks_statistic(quantiles.ravel()))
    p_value, (linear_moment, quadratic_moment) = (
        min(1.0, 2 * ks_p_value, 2 * smooth_p_value),
        moments[:2].mean(1),
    )
    if p_value >= level or distance <= KS_TOLERANCE:
        verdict = VERDICT_CALIBRATED
    elif abs(linear_moment) >= abs(quadratic_moment) or smooth_p_value > level:
        verdict = "off centre"
    else:
        verdict = "too narrow" if quadratic_moment > 0 else "too wide"
    covered = ((ranks >= tail_count) & (ranks < RANK_COUNT - tail_count)).double().mean(1)
    numbers = {
        "coverage_90": float(covered.mean()),
        "ci95": compute_t_half_width(covered),
        "p": p_value,
        "distance": distance,
    }
    histogram = ranks.flatten().bincount(minlength=RANK_COUNT) / ranks.numel()
    return Finding(numbers | {"verdict": verdict}, {"histogram": histogram})


def _compute_ranks(true_values: Tensor, draws: Tensor, *, generator: torch.Generator) -> Tensor:
    """Return the rank of `true_values` among `draws`, breaking ties at random with `generator`."""
    below, equal = (draws < true_values).sum(0), (draws == true_values).sum(0)
    return below + ((equal + 1) * torch.rand(below.shape, generator=generator, dtype=torch.float64)).long()


def simulation_based_calibration(tasks: FrozenTasks, simulations: int = 200) -> Finding:
    """Rank each simulated latent, and the joint density, among the draws of the refitted guide.

    Args:
        tasks: Templates that give the simulated tasks their shapes and image variances.
        simulations: The number of tasks to simulate.

    Returns:
        A finding with the overall "verdict", and the "p" value, "distance" from uniform and "coverage_90" of
        each of the "latents" and of the "joint" density.
    """
    if reason := tasks.get_skip_reason(needs_fixed_prior=True):
        return create_skipped_finding(reason)
    if not tasks.observes_embeddings:
        return create_skipped_finding(
            "The likelihood has no site from which to draw a support set's embeddings."
        )
    names, generator = list(tasks.latent_sites), torch.Generator().manual_seed(0)

    @torch.no_grad()
    def simulate_ranks(indices: Tensor) -> list[Tensor]:
        true_values, refitted = tasks.simulated(
            tasks.only(indices % tasks.support.tasks, salt=int(indices[0]))
        )
        samples = true_values, refitted.latents(RANK_COUNT - 1)
        ranks = [
            _compute_ranks(
                *(refitted.columns(name, latents[name]) for latents in samples), generator=generator
            )
            for name in names
        ]
        return [*ranks, _compute_ranks(*map(refitted.log_joint, samples), generator=generator)]

    chunk_size = max(1, _MAX_VALUES_PER_CHUNK // (RANK_COUNT * tasks.support.loc[0].numel()))
    batches = [simulate_ranks(indices) for indices in torch.arange(simulations).split(chunk_size)]
    level = FAMILYWISE_ERROR_RATE / (len(names) + 1)
    *findings, joint = (
        assess_rank_uniformity(_concatenate_ranks(parts), level) for parts in zip(*batches, strict=True)
    )
    latents, main_finding = dict(zip(names, findings, strict=True)), findings[names.index(tasks.main_latent)]
    is_uniform = joint["verdict"] == VERDICT_CALIBRATED
    failed = sorted(
        (finding for finding in findings if finding["verdict"] != VERDICT_CALIBRATED),
        key=lambda finding: finding["distance"],
    )
    numbers = {
        "simulations": simulations,
        "p_limit": level,
        "coverage_90": main_finding["coverage_90"],
        "ci95": main_finding["ci95"],
        "verdict": failed[-1]["verdict"] if failed else VERDICT_CALIBRATED if is_uniform else "wrong jointly",
        "latents": {name: finding.numbers for name, finding in latents.items()},
        "joint": joint.numbers | {"verdict": VERDICT_UNIFORM if is_uniform else "not uniform"},
    }
    arrays = {f"histogram of {name}": finding.arrays["histogram"] for name, finding in latents.items()}
    return Finding(numbers, arrays | main_finding.arrays | {"joint histogram": joint.arrays["histogram"]})


def _concatenate_ranks(parts: tuple[Tensor, ...]) -> Tensor:
    """Concatenate `parts`, truncated to a common width: per-image latents differ in their padding."""
    width = min(part[0].numel() for part in parts)
    return torch.cat([part.reshape(len(part), -1)[:, :width] for part in parts])
