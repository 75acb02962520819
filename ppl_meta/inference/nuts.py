"""The No-U-Turn sampler (Hoffman and Gelman 2014), with multinomial sampling (Betancourt 2017).

A gradient of a Pyro program costs about the same for one point as for several. So each chain is a generator
that yields the positions it needs, and `run_nuts` evaluates those of all chains in one call. Pyro's own NUTS
evaluates one point at a time, and does not record the statistics that ArviZ reads.
"""

import math
from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_TREE_DEPTH = 7
_TARGET_ACCEPT_PROB, _MAX_ENERGY_ERROR, _INITIAL_STEP_SIZE = 0.8, 1000.0, 0.2
_ADAPTATION_GAIN, _ADAPTATION_DECAY = 2.0, 0.6

type _Coroutine[Result] = Generator[np.ndarray, tuple[float, np.ndarray], Result]
"""Yields positions, and receives the log-density and its gradient at each."""


class NutsResult(NamedTuple):
    """The retained draws of all chains."""

    points: Tensor
    """[chain, draw, *shape]"""
    statistics: dict[str, Tensor]
    """Tensors [chain, draw], under the names of ArviZ's `sample_stats`."""


class _State(NamedTuple):
    position: np.ndarray
    momentum: np.ndarray
    log_density: float
    gradient: np.ndarray

    @property
    def energy(self) -> float:
        energy = float(self.momentum @ self.momentum) / 2 - self.log_density
        return energy if math.isfinite(energy) else math.inf


class _Tree(NamedTuple):
    """Consecutive states of a trajectory, from `first` to `last` in the direction of integration."""

    first: _State
    last: _State
    sample: _State
    momentum_sum: np.ndarray
    log_weight: float
    is_terminated: bool


def _has_u_turn(first: _State, last: _State, momentum_sum: np.ndarray) -> bool:
    return not (first.momentum @ momentum_sum > 0 and last.momentum @ momentum_sum > 0)


class _Transition:
    """One iteration from `state`, whose momentum is resampled."""

    def __init__(self, state: _State, step_size: float, rng: np.random.Generator) -> None:
        self.initial_state = state._replace(momentum=rng.standard_normal(len(state.position)))
        self.initial_energy, self.step_size, self.rng = self.initial_state.energy, step_size, rng
        self.step_count, self.accept_prob_sum, self.is_divergent = 0, 0.0, False

    def _build_tree(self, state: _State, step: float, depth: int) -> _Coroutine[_Tree]:
        """Take 2 ** `depth` leapfrog steps of the signed size `step` from `state`."""
        if depth:
            tree = yield from self._build_tree(state, step, depth - 1)
            if tree.is_terminated:
                return tree
            return self._merge_trees(tree, (yield from self._build_tree(tree.last, step, depth - 1)), False)
        momentum = state.momentum + step / 2 * state.gradient
        position = state.position + step * momentum
        log_density, gradient = yield position
        state = _State(position, momentum + step / 2 * gradient, log_density, gradient)
        log_weight = self.initial_energy - state.energy
        self.step_count += 1
        self.accept_prob_sum += math.exp(min(0.0, log_weight))
        self.is_divergent = not log_weight > -_MAX_ENERGY_ERROR
        return _Tree(state, state, state, state.momentum, log_weight, self.is_divergent)

    def _merge_trees(self, old: _Tree, new: _Tree, is_biased: bool) -> _Tree:
        """Append `new` to `old`. With `is_biased`, the sample favors `new`, which lengthens the move."""
        if new.is_terminated:
            return old._replace(is_terminated=True)
        log_weight = float(np.logaddexp(old.log_weight, new.log_weight))
        log_move_prob = new.log_weight - (old.log_weight if is_biased else log_weight)
        sample = new.sample if -self.rng.exponential() < log_move_prob else old.sample
        momentum_sum = old.momentum_sum + new.momentum_sum
        # The last two checks span the junction, where a Gaussian's periodic orbit can hide a turn.
        has_turned = (
            _has_u_turn(old.first, new.last, momentum_sum)
            or _has_u_turn(old.first, new.first, old.momentum_sum + new.first.momentum)
            or _has_u_turn(old.last, new.last, new.momentum_sum + old.last.momentum)
        )
        return _Tree(old.first, new.last, sample, momentum_sum, log_weight, has_turned)

    def run(self) -> _Coroutine[tuple[_State, dict[str, float]]]:
        """Double the trajectory until it turns or diverges. Return the next state and its statistics."""
        state, step, depth = self.initial_state, self.step_size, 0
        tree = _Tree(state, state, state, state.momentum, 0.0, False)
        while depth < MAX_TREE_DEPTH and not tree.is_terminated:
            if self.rng.random() < 0.5:
                tree, step = tree._replace(first=tree.last, last=tree.first), -step
            tree = self._merge_trees(tree, (yield from self._build_tree(tree.last, step, depth)), True)
            depth += 1
        return tree.sample, {
            "lp": tree.sample.log_density,
            "energy": tree.sample.energy,
            "diverging": self.is_divergent,
            "acceptance_rate": self.accept_prob_sum / self.step_count,
            "step_size": self.step_size,
            "n_steps": self.step_count,
            "tree_depth": depth,
            "reached_max_treedepth": not tree.is_terminated,
        }


def _run_chain(
    position: np.ndarray, warm_up: int, draws: int, rng: np.random.Generator, on_draw: Callable[[], object]
) -> _Coroutine[list[tuple[np.ndarray, dict[str, float]]]]:
    """Tune the step size for `warm_up` iterations, and return the next `draws`.

    The tuning is a Robbins-Monro iteration. After a short warm-up, dual averaging leaves the step too small.
    """
    state, results, step_size = _State(position, position, *(yield position)), [], _INITIAL_STEP_SIZE
    for iteration in range(1, warm_up + draws + 1):
        state, statistics = yield from _Transition(state, step_size, rng).run()
        if iteration <= warm_up:
            error = statistics["acceptance_rate"] - _TARGET_ACCEPT_PROB
            step_size *= math.exp(_ADAPTATION_GAIN * error / iteration**_ADAPTATION_DECAY)
        else:
            results.append((state.position, statistics))
        on_draw()
    return results


def run_nuts(
    log_density: Callable[[Tensor], Tensor],
    initial_points: Tensor,
    warm_up: int,
    draws: int,
    seed: int,
    on_draw: Callable[[], object] = lambda: None,
) -> NutsResult:
    """Sample from an unnormalized density. The mass matrix is the identity, so standardize the coordinates.

    Args:
        log_density: A differentiable map from points [chain, *shape] to their log-densities [chain].
        initial_points: The start of each chain, [chain, *shape], in float64 on the CPU.
        warm_up: The number of discarded iterations per chain, which tune its step size.
        draws: The number of retained iterations per chain.
        seed: The seed of all draws.
        on_draw: A callback that is invoked after each iteration of each chain.
    """
    rngs = np.random.default_rng(seed).spawn(len(initial_points))
    chains = [
        _run_chain(position, warm_up, draws, rng, on_draw)
        for position, rng in zip(initial_points.flatten(1).numpy(), rngs, strict=True)
    ]
    positions = [next(chain) for chain in chains]
    results: dict[int, list[tuple[np.ndarray, dict[str, float]]]] = {}
    while len(results) < len(chains):
        # A finished chain keeps its last position, so that the batch's shape is constant.
        points = torch.from_numpy(np.stack(positions)).view_as(initial_points).requires_grad_()
        with torch.enable_grad():
            values = log_density(points)
            gradients = torch.autograd.grad(values.sum(), points)[0].flatten(1).numpy()
        for index, value in enumerate(values.tolist()):
            if index not in results:
                try:
                    with np.errstate(all="ignore"):  # an overflow is recorded as a divergence
                        positions[index] = chains[index].send((value, gradients[index]))
                except StopIteration as finished:
                    results[index] = finished.value
    rows = [results[index] for index in range(len(chains))]
    samples = torch.from_numpy(np.array([[position for position, _ in chain] for chain in rows]))
    statistics = {
        name: torch.from_numpy(np.array([[values[name] for _, values in chain] for chain in rows]))
        for name in rows[0][0][1]
    }
    return NutsResult(samples.unflatten(-1, initial_points.shape[1:]), statistics)
