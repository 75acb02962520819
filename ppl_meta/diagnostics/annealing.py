"""Annealed importance sampling (AIS; Neal 2001) for the integral of an unnormalized density.

Plain importance sampling fails in hundreds of dimensions, because small per-dimension errors accumulate. So a
diagonal Gaussian is first fitted to the density, and its samples are annealed to the density and back. The
two directions bound the log-integral from below and from above (Grosse et al. 2015). Points have shape
[chain, task, size], and each task has its own integral.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ppl_meta.structures.gaussians import Gaussians

LogDensity = Callable[[Tensor], Tensor]
"""Maps points [chain, task, size] to log-densities [chain, task]."""

MAX_FIT_RATE = 0.3
_WINDOW_SIZE, _MIN_WINDOW_COUNT, _MAX_WINDOW_COUNT = 8, 3, 12
_AVERAGING_RATES = tuple(1 / count for count in range(4, 16))
_MOMENTUM, _MAX_STEP_SIZE, _EXACT_TOLERANCE = 0.6, 1.5, 1e-6
_MIN_STEP_COUNT, _MAX_STEP_COUNT, _STEPS_PER_UNIT_VARIANCE = 8, 48, 8
_NEGLIGIBLE_VARIANCE, _TARGET_ACCEPT_PROB = 0.01, 0.7


def _compute_value_and_gradient(log_density: LogDensity, points: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        value = log_density(points := points.detach().requires_grad_())
        (gradient,) = torch.autograd.grad(value.sum(), points)
    return value.detach().nan_to_num(-math.inf, neginf=-math.inf), gradient.nan_to_num(0.0, 0.0, 0.0)


def _sample_standard_normal(like: Tensor, count: int, generator: torch.Generator) -> Tensor:
    return torch.randn(count, *like.shape[-2:], generator=generator).to(like)


class DiagonalGaussianFit:
    """A diagonal Gaussian for each task, whose ELBO is maximized by stochastic natural-gradient steps.

    Args:
        initial_moments: The initial mean and variance, [task, size].
        generator: The source of all noise.
    """

    def __init__(self, initial_moments: Gaussians, generator: torch.Generator) -> None:
        self.loc, self.scale, self.generator = initial_moments.loc, initial_moments.var.sqrt(), generator
        self._previous_step, self.is_exact = torch.zeros_like(self.loc), False

    def sample_points(self, pair_count: int) -> Tensor:
        """Return `pair_count` antithetic pairs of samples, [2 × pair_count, task, size]."""
        offsets = self.scale * _sample_standard_normal(self.loc, pair_count, self.generator)
        return torch.cat([self.loc + offsets, self.loc - offsets])

    def compute_log_prob(self, points: Tensor) -> Tensor:
        """Return the log-density [draw, task] of `points`."""
        return Gaussians(self.loc, self.scale.square()).distribution().log_prob(points)

    def update(self, points: Tensor, gradient: Tensor, rate: float) -> None:
        """Take the fraction `rate` of a Newton step, given the log-density's `gradient` at sampled `points`.

        The curvature is the regression of the gradient on the noise (Stein's lemma). Only its excess over the
        current precision is estimated, so the steps have no noise once the Gaussian is exact. Momentum moves
        the mean along the directions in which latents are correlated.
        """
        noise = (points - self.loc) / self.scale
        residual = self.scale * gradient + noise
        excess_curvature, self.is_exact = (
            -(residual * noise).mean(0),
            bool(residual.norm() < _EXACT_TOLERANCE),
        )
        self.scale = self.scale * (-(rate * excess_curvature).clamp(-1, 100).asinh() / 2).exp()
        step = (rate * self.scale.square() * gradient.mean(0)).clamp(-_MAX_STEP_SIZE, _MAX_STEP_SIZE)
        self._previous_step = step + _MOMENTUM * rate / MAX_FIT_RATE * self._previous_step
        self.loc = self.loc + self._previous_step


def fit_diagonal_gaussian(
    log_density: LogDensity, initial_moments: Gaussians, pair_count: int, generator: torch.Generator
) -> DiagonalGaussianFit:
    """Fit a Gaussian to `log_density` from `initial_moments`, with `pair_count` antithetic pairs per step.

    The rate is constant until no task's ELBO rises between two windows of steps, and then decays.
    """
    fit = DiagonalGaussianFit(initial_moments, generator)

    def take_step(rate: float) -> Tensor:
        points = fit.sample_points(pair_count)
        values, gradient = _compute_value_and_gradient(log_density, points)
        elbo = (values - fit.compute_log_prob(points)).mean(0)
        fit.update(points, gradient, rate)
        return elbo

    previous_elbo: Tensor | float = -math.inf
    for window_count in range(1, _MAX_WINDOW_COUNT + 1):
        elbos = torch.stack([take_step(MAX_FIT_RATE) for _ in range(_WINDOW_SIZE)])
        if fit.is_exact:
            return fit
        elbo = elbos.median(0).values
        noise_level = 3 * (elbos - elbo).abs().median(0).values + 1
        if window_count >= _MIN_WINDOW_COUNT and not (elbo - previous_elbo > noise_level).any():
            break
        previous_elbo = elbo
    for rate in _AVERAGING_RATES:
        take_step(rate)
    return fit


class _HamiltonianChains:
    """Markov chains at `points`, for the targets exp(β · `log_ratio`) · N(0, I).

    Each transition is a Hamiltonian step in which the Gaussian part is solved exactly, as a rotation, so one
    gradient evaluation reaches a nearly independent point (Shahbaba et al. 2014).
    """

    def __init__(self, log_ratio: LogDensity, points: Tensor, generator: torch.Generator) -> None:
        self.log_ratio, self.points, self.generator, self.angle = log_ratio, points, generator, math.pi / 2
        self.ratio, self.gradient = _compute_value_and_gradient(log_ratio, points)

    def anneal(self, inverse_temperatures: Sequence[float]) -> Tensor:
        """Move through `inverse_temperatures`, and return the AIS log-weights [chain, task] of that path."""
        log_weights = torch.zeros_like(self.ratio)
        for previous, current in pairwise(inverse_temperatures):
            log_weights = log_weights + (current - previous) * self.ratio
            self._take_step(current)
        return log_weights

    def _take_step(self, inverse_temperature: float) -> None:
        points, cosine, sine = self.points, math.cos(self.angle), math.sin(self.angle)
        half_step = inverse_temperature * math.tan(self.angle / 2)
        momentum = _sample_standard_normal(points, len(points), self.generator)
        half_momentum = momentum.add(self.gradient, alpha=half_step)
        proposal, rotated_momentum = (
            cosine * points + sine * half_momentum,
            cosine * half_momentum - sine * points,
        )
        ratio, gradient = _compute_value_and_gradient(self.log_ratio, proposal)
        # The rotation preserves the norm of (point, momentum), so only the two half steps change it.
        energy_change = self.gradient * (momentum + half_momentum) + gradient * rotated_momentum.mul(2).add(
            gradient, alpha=half_step
        )
        log_accept_prob = inverse_temperature * (ratio - self.ratio) - half_step / 2 * energy_change.sum(-1)
        is_accepted = torch.rand(ratio.shape, generator=self.generator).log() < log_accept_prob
        self.points = proposal.where(is_accepted[..., None], points)
        self.gradient = gradient.where(is_accepted[..., None], self.gradient)
        self.ratio = ratio.where(is_accepted, self.ratio)
        accept_rate = float(is_accepted.double().mean())
        self.angle = min(math.pi / 2, self.angle * math.exp(accept_rate - _TARGET_ACCEPT_PROB))


def compute_ais_log_weights(
    log_density: LogDensity, initial_moments: Gaussians, chain_count: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Anneal `chain_count` chains to exp(`log_density`) and back.

    Args:
        log_density: The unnormalized log-density.
        initial_moments: The mean and variance [task, size] that initialize the Gaussian.
        chain_count: The number of chains, which must be even.
        seed: The seed of all draws.

    Returns:
        The forward and the reverse log-weights [chain, task]. The mean weights estimate the integral and its
        reciprocal.
    """
    generator = torch.Generator().manual_seed(seed)
    fit = fit_diagonal_gaussian(log_density, initial_moments, chain_count // 2, generator)
    log_normalizer = (fit.scale * math.sqrt(2 * math.pi)).log().sum(-1)

    def compute_log_ratio(noise: Tensor) -> Tensor:
        return log_density(fit.loc + fit.scale * noise) + noise.square().sum(-1) / 2 + log_normalizer

    chains = _HamiltonianChains(
        compute_log_ratio, _sample_standard_normal(fit.loc, chain_count, generator), generator
    )
    variance = float(chains.ratio.var(0).mean().nan_to_num(math.inf))
    if variance < _NEGLIGIBLE_VARIANCE:
        return chains.ratio, -chains.ratio
    step_count = round(min(_MAX_STEP_COUNT, _MIN_STEP_COUNT + _STEPS_PER_UNIT_VARIANCE * variance))
    schedule = torch.linspace(0, 1, step_count + 1, dtype=torch.float64).tolist()
    forward = chains.anneal(schedule)
    chains.anneal([1.0] * (step_count // 3))  # the reverse bound requires samples of the target
    return forward, chains.anneal(schedule[::-1])
