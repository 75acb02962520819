"""ArviZ's statistics on log-densities whose exponentials overflow or underflow."""

import numpy as np
import pytest

from ppl_meta.diagnostics import arviz_calls

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("offset", [-2000, 2000])
@pytest.mark.parametrize("gap", [1, 2000])
def test_compare_gives_all_weight_to_the_dominant_model(offset, gap):
    densities = np.random.default_rng(0).normal(offset, 0.1, 10)
    rows = arviz_calls.compare_held_out_elpd({"worse": densities - gap, "better": densities})
    assert [row["label"] for row in rows] == ["better", "worse"]
    assert [row["weight"] for row in rows] == pytest.approx([1, 0], abs=1e-3)
    assert rows[0]["elpd"] == pytest.approx(10 * offset, abs=1)


@pytest.mark.parametrize("offset", [-2000, 2000])
@pytest.mark.parametrize("point_count", [10, 600, 20_000])
def test_compare_held_out_weights_equal_the_fraction_of_points_won(offset, point_count):
    """Each point has a density under only one model, so the stacking weights have a closed form."""
    densities = np.random.default_rng(0).normal(offset, 1, point_count)
    gaps = np.where(np.arange(point_count) < 0.1 * point_count, 2000, -2000)
    rows = arviz_calls.compare_held_out_elpd(
        {"minority": densities + gaps, "majority": densities, "dominated": densities - 2000}
    )
    weights = {row["label"]: row["weight"] for row in rows}
    assert weights == pytest.approx({"majority": 0.9, "minority": 0.1, "dominated": 0}, abs=1e-3)


@pytest.mark.parametrize("value", [0.0, -2000.0, -1e7])
def test_loo_of_a_constant_log_likelihood(value):
    assert arviz_calls.compute_psis_loo(np.full((500, 3), value)).elpd == pytest.approx(
        3 * value, abs=1e-6, rel=1e-6
    )


def test_compare_held_out_elpd_is_unrounded_and_does_not_overflow():
    rng = np.random.default_rng(0)
    worse = rng.normal(5000, 100, 30)
    gains = rng.normal(0.51234, 0.1, 30)
    first, second = arviz_calls.compare_held_out_elpd({"worse": worse, "better": worse + gains})
    assert (first["label"], first["elpd"]) == ("better", pytest.approx((worse + gains).sum()))
    assert first["weight"] > 0.99 and second["difference"] == pytest.approx(-gains.sum())
    assert second["dse"] == pytest.approx(30**0.5 * gains.std(), rel=0.02)


def test_loo_of_zero_log_likelihood_is_reliable():
    result = arviz_calls.compute_psis_loo(np.zeros((500, 3)))
    assert result.elpd == pytest.approx(0, abs=1e-8) and (result.pareto_k < 0.7).all()


@pytest.mark.parametrize("draw_count", [100, 1000, 4000])
def test_pareto_k_limit_equals_the_good_k_of_arviz(draw_count):
    expected = arviz_calls.compute_psis_loo(np.zeros((draw_count, 2))).pareto_k_limit
    assert arviz_calls.get_pareto_k_limit(draw_count) == pytest.approx(expected)
