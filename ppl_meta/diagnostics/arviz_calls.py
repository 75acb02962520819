"""Wrappers of ArviZ's statistics that take and return plain arrays."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import arviz as az
import numpy as np
import xarray as xr
from arviz_stats.utils import ELPDData

PARETO_K_LIMIT = 0.7
"""The limit of `get_pareto_k_limit` for many draws."""


class LooResult(NamedTuple):
    elpd: float
    se: float
    pareto_k: np.ndarray
    pareto_k_limit: float


@contextmanager
def _ignore_warnings() -> Iterator[None]:
    """Suppress warnings about a high Pareto k or non-finite statistics, which callers report themselves."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def get_pareto_k_limit(draw_count: int) -> float:
    """Return ArviZ's `good_k`: the largest Pareto k at which `draw_count` draws give a reliable estimate."""
    return min(1 - 1 / math.log10(draw_count), PARETO_K_LIMIT) if draw_count > 1 else PARETO_K_LIMIT


def break_ties(log_likelihood: np.ndarray) -> np.ndarray:
    """Add at most 1e-10 of its magnitude to `log_likelihood` [draw, ...], so that no two draws are equal.

    ArviZ cannot fit a constant tail. The offset is relative, or rounding would remove it from large values.
    """
    magnitude = np.abs(log_likelihood.max(0)).clip(min=1)
    return log_likelihood + np.multiply.outer(np.linspace(0, 1e-10, len(log_likelihood)), magnitude)


def _compute_elpd_data(log_likelihood: np.ndarray) -> ELPDData:
    untied = break_ties(log_likelihood)
    values = xr.Dataset({"values": (("chain", "draw", "point"), untied[None])})
    values = values.assign_coords({name: np.arange(size) for name, size in values.sizes.items()})
    data = xr.DataTree.from_dict({"posterior": values, "log_likelihood": values})
    with _ignore_warnings():
        return az.loo(data, pointwise=True, reff=1.0)


def compute_psis_loo(log_likelihood: np.ndarray) -> LooResult:
    """Return PSIS-LOO for a `log_likelihood` of independent draws, of shape (draw, point)."""
    result = _compute_elpd_data(log_likelihood)
    return LooResult(float(result.elpd), float(result.se), result.pareto_k.values, float(result.good_k))


def compute_pareto_k(log_ratios: np.ndarray) -> np.ndarray:
    """Return the Pareto k of each column of `log_ratios`, of shape (draw, n)."""
    return compute_psis_loo(-log_ratios).pareto_k  # LOO's importance ratios are 1 / likelihood


def _wrap_log_densities(log_densities: np.ndarray) -> ELPDData:
    return ELPDData(
        elpd=log_densities.sum(),
        se=np.sqrt(len(log_densities) * log_densities.var()),
        p=0.0,
        n_samples=1,
        n_data_points=len(log_densities),
        scale="log",
        warning=False,
        good_k=PARETO_K_LIMIT,
        elpd_i=xr.DataArray(log_densities),
    )


def compare_held_out_elpd(densities: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    """Rank models with `az.compare`, from the log predictive `densities` of held-out points."""
    results = {name: _wrap_log_densities(values.astype(np.float64)) for name, values in densities.items()}
    # Stacking's optimizer may try a weight of 0 for the only model that gives a point any density.
    with np.errstate(divide="ignore"):
        table = az.compare(results, round_to="none")
    table = table.assign(difference=table["elpd"] - table["elpd"].max())
    table = table[["elpd", "se", "difference", "dse", "weight"]].astype(float)
    return table.reset_index(names="label").to_dict("records")


def compute_power_scale_sensitivity(draws: np.ndarray, log_density: np.ndarray) -> np.ndarray:
    """Return `az.psense` of each column of `draws` (draw, n), for a power of `log_density` (draw,).

    A constant column has a sensitivity of 0.
    """
    coords = {"chain": [0], "draw": np.arange(len(draws))}
    groups = {
        "posterior": xr.Dataset({"values": (("chain", "draw", "n"), draws[None])}, coords),
        "log_prior": xr.Dataset({"values": (("chain", "draw"), log_density[None])}, coords),
    }
    with _ignore_warnings():
        return np.nan_to_num(az.psense(xr.DataTree.from_dict(groups))["values"].values)


def compute_rhat_and_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return R-hat and bulk ESS for Markov chains of shape (chain, draw, n)."""
    chains = xr.Dataset({"values": (("chain", "draw", "n"), draws)})
    with _ignore_warnings():
        return az.rhat(chains)["values"].values, az.ess(chains)["values"].values
