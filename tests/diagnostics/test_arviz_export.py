from dataclasses import replace

import arviz as az
import numpy as np
import pytest
import torch
from scipy import special, stats

import ppl_meta as pm
from ppl_meta import diagnostics
from ppl_meta.calibration.temperature import Calibration, CalibrationKnot
from tests.diagnostics.factories import PerturbedGuide, create_conjugate_learner, create_learner_by_names
from tests.diagnostics.trained_model import (
    IMAGES,
    IMAGES_BY_CLASS,
    LABELS,
    SHOTS,
    compute_posterior,
)
from tests.helpers import create_toy_split, sample_toy_episode


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"prior": "hierarchical", "guide": "conjugate", "likelihood": "generative"},
        {"guide": "flow"},
        {"prior": "wishart"},
    ],
    ids=["paper", "generative", "sampled", "wishart"],
)
def test_export_is_compatible_with_arviz(settings, tmp_path):
    episode, labels = sample_toy_episode(dtype=torch.float32), ["cat", "ant", "cat", "bee", "ant", "cat"]
    posterior = create_learner_by_names(**settings).adapt(episode.support.images[0], labels)
    diagnostics.to_arviz(posterior, episode.query[0], labels[::-1], draws=200).to_netcdf(
        tmp_path / "posterior.nc"
    )
    data = az.from_netcdf(tmp_path / "posterior.nc")
    for group in ("posterior", "prior"):
        assert dict(data[group]["prototypes"].sizes) == {
            "chain": 1,
            "draw": 200,
            "task": 1,
            "class": 3,
            "latent": 2,
        }
    assert data["posterior"]["class"].values.tolist() == ["ant", "bee", "cat"]
    assert data["constant_data"]["image_class"].values.tolist() == [[2, 0, 2, 1, 0, 2]]
    assert data["predictions_constant_data"]["true_labels"].values.tolist() == [[2, 0, 1, 2, 0, 2]]
    assert data["predictions"]["probabilities"].sum("class").values == pytest.approx(1, abs=1e-5)
    assert len(az.summary(data, var_names=["prototypes"])) == 6
    if settings:
        site = next(iter(data["log_likelihood"].data_vars))
        assert az.loo(data, pointwise=True, var_name=site).pareto_k.shape[:2] == (1, 6)
    else:
        assert "PSIS-LOO does not apply" in data["log_likelihood"].attrs["note"]
    (observed,) = data["posterior_predictive"].data_vars
    assert data["posterior_predictive"][observed].dims[2:] == data["observed_data"][observed].dims
    assert az.plot_forest(diagnostics.to_arviz(posterior, draws=50), var_names=["prototypes"]) is not None
    assert az.plot_ppc_dist(data) is not None


def test_exported_log_likelihood_matches_exported_draws():
    posterior = create_conjugate_learner().adapt(sample_toy_episode().support.images[0], [1, 0, 1, 2, 0, 1])
    data = diagnostics.to_arviz(posterior, draws=2000)
    class_prototypes = data["posterior"]["prototypes"].isel({"class": data["constant_data"]["image_class"]})
    observed, scale = data["observed_data"]["embeddings"], data["constant_data"]["image_variance"] ** 0.5
    expected = stats.norm(class_prototypes, scale).logpdf(observed)
    assert data["log_likelihood"]["embeddings"].values == pytest.approx(expected, rel=1e-4)
    assert float(
        ((data["posterior_predictive"]["embeddings"] - class_prototypes) / scale).std()
    ) == pytest.approx(1, abs=0.03)
    assert float(data["prior"]["prototypes"].std()) == pytest.approx(2, abs=0.06)


@pytest.mark.filterwarnings("ignore")
def test_loo_pit_matches_leave_one_out_cdf(tmp_path):
    posterior = create_conjugate_learner().adapt(create_toy_split().images(slice(16)), [0] * 8 + [1] * 8)
    diagnostics.to_arviz(posterior, draws=4000).to_netcdf(tmp_path / "posterior.nc")
    data = az.from_netcdf(tmp_path / "posterior.nc")
    result = az.loo_pit(data, var_names="embeddings")["embeddings"]
    loc, var = (
        data["constant_data"][key].values.reshape(2, 8, 2) for key in ("image_mean", "image_variance")
    )
    precision = 1 / 4 + (1 / var).sum(1, keepdims=True) - 1 / var
    mean = ((loc / var).sum(1, keepdims=True) - loc / var) / precision
    expected = stats.norm(mean, np.sqrt(var + 1 / precision)).cdf(loc)
    assert np.asarray(result).reshape(2, 8, 2) == pytest.approx(expected, abs=0.04)


def test_arviz_export_uses_the_trained_model(trained_learner, trained_scales):
    tree = diagnostics.to_arviz(trained_learner.adapt(IMAGES, LABELS), draws=500)
    prototypes = tree["posterior"]["prototypes"].values[0, :, 0]
    loc, std = compute_posterior(trained_scales, IMAGES_BY_CLASS.sum(1), SHOTS)
    np.testing.assert_allclose(prototypes.mean(0), loc, atol=0.2 * std)
    assert tree["prior"]["prototypes"].values.std() == pytest.approx(trained_scales[0], rel=0.05)
    torch.testing.assert_close(
        tree["log_likelihood"]["embeddings"].values[0, :, 0],
        stats.norm(prototypes[:, LABELS], trained_scales[1]).logpdf(IMAGES).astype("f4"),
        rtol=1e-4,
        atol=1e-4,
    )


UNEQUAL_ROWS = [8, 0, 4, 1, 9, 2, 3]  # shuffled classes of 4, 1 and 2 images


def compute_held_out_log_densities(trained_scales, is_retained):
    """Return log p(image | class) [image, class] for `UNEQUAL_ROWS`, given the `is_retained` images."""
    images, labels = IMAGES[UNEQUAL_ROWS].astype(float), LABELS[UNEQUAL_ROWS]
    membership = is_retained[:, None] & (labels == np.arange(3)[:, None])
    loc, std = compute_posterior(trained_scales, membership @ images, membership.sum(-1, keepdims=True))
    return stats.norm(loc, np.hypot(std, trained_scales[1])).logpdf(images[:, None]).sum(-1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("folds", "fold_indices"), [(50, range(7)), (3, [2, 0, 1, 1, 0, 2, 0])])
def test_az_loo_matches_closed_form_refits(trained_learner, trained_scales, folds, fold_indices, tmp_path):
    posterior = trained_learner.adapt(IMAGES[UNEQUAL_ROWS], LABELS[UNEQUAL_ROWS])
    calibration = Calibration(by_shots=(CalibrationKnot(shots=1, log_temperature=np.log(2)),))
    posterior = replace(posterior, predictor=replace(posterior.predictor, calibration=calibration))
    diagnostics.to_arviz(posterior, draws=100, folds=folds).to_netcdf(tmp_path / "posterior.nc")
    data = az.from_netcdf(tmp_path / "posterior.nc")
    densities = compute_held_out_log_densities(trained_scales, np.not_equal.outer(fold_indices, fold_indices))
    for name, values in (
        ("loo_embeddings", densities),
        ("loo_labels", special.log_softmax(densities / 2, 1)),
    ):
        result = az.loo(data, pointwise=True, var_name=name)
        np.testing.assert_allclose(result.elpd_i[0], values[range(7), LABELS[UNEQUAL_ROWS]], atol=0.03)
        assert (result.pareto_k < result.good_k).all()


@pytest.mark.filterwarnings("error")
def test_az_compare_accepts_exports_of_any_learners(trained_learner):
    learners = {
        "pyro": trained_learner,
        "two-covariance": pm.PrototypeLearner(pm.Features(False), prior=pm.TwoCovariancePrior()),
        "untrained": pm.EmpiricalBayes(pm.Features()),
        "protonet": pm.ProtoNet(pm.Features(False)),
    }
    images, labels = IMAGES[1:], LABELS[1:]
    exports = {
        name: diagnostics.to_arviz(learner.adapt(images, labels), images[:1], draws=100)
        for name, learner in learners.items()
    }
    table = az.compare(exports, var_name="loo_labels", round_to="none")
    assert (table["diag_elpd"] == "").all()
    for name in ("two-covariance", "protonet"):
        expected = sum(
            float(
                learners[name]
                .adapt(np.delete(images, index, 0), np.delete(labels, index))
                .log_predict(images[[index]])[0, label]
            )
            for index, label in enumerate(labels)
        )
        assert table["elpd"][name] == pytest.approx(expected, abs=1e-3)
    az.compare({name: exports[name] for name in ("pyro", "two-covariance")}, var_name="loo_embeddings")
    with pytest.warns(UserWarning, match="same observed data"):
        az.compare({name: exports[name] for name in ("pyro", "untrained")}, var_name="loo_embeddings")


def test_export_states_why_a_singleton_class_has_no_loo():
    data = diagnostics.to_arviz(pm.ProtoNet(pm.Features()).adapt(IMAGES[:5], LABELS[:5]), IMAGES)
    assert "at least two images" in data["log_likelihood"].attrs["loo_note"]


def test_psense_matches_the_power_scaled_conjugate_posterior(trained_learner, trained_scales):
    """A shift of the data by 6 prior standard deviations conflicts with the prior."""
    images, labels = IMAGES[UNEQUAL_ROWS] + np.float32([6 * trained_scales[0], 0]), LABELS[UNEQUAL_ROWS]
    data = diagnostics.to_arviz(trained_learner.adapt(images, labels), draws=4000, folds=None)
    prototypes = data["posterior"]["prototypes"]
    expected = stats.norm(0, trained_scales[0]).logpdf(prototypes)
    np.testing.assert_allclose(data["log_prior"]["prototypes"], expected, rtol=1e-4, atol=1e-4)

    coords = {"latent": [0]}
    summary = az.psense_summary(data, coords=coords, prior_coords=coords, likelihood_coords=coords)
    assert (summary["diagnosis"] == "potential prior-data conflict").all()
    # For a normal posterior, the sensitivity is proportional to d mean / d power in standard deviations.
    membership = labels == np.arange(3)[:, None]
    loc, std = compute_posterior(trained_scales, membership @ images[:, 0], membership.sum(1))
    ratios = summary["prior"].to_numpy() / (loc * std / trained_scales[0] ** 2)
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=0.15)


def test_nuts_export_corrects_the_guide_and_has_the_same_dimensions():
    images, labels = create_toy_split().images(slice(7)), list("abaacac")
    posterior = create_conjugate_learner(PerturbedGuide(0.6, 1)).adapt(images, labels)
    guide = diagnostics.to_arviz(posterior, images, draws=10)
    data = diagnostics.to_arviz(posterior, images, draws=150, sampler="nuts", warm_up=30)
    for name, group in guide.children.items():
        assert {key: values.dims for key, values in group.items()} == {
            key: values.dims for key, values in data[name].items()
        }
    assert dict(data["sample_stats"].sizes) == {"chain": 4, "draw": 150}
    assert not data["sample_stats"]["diverging"].any() and az.rhat(data)["prototypes"].max() < 1.05
    constants, prototypes = data["constant_data"], data["posterior"]["prototypes"]
    loc, var = (constants[key].values[0] for key in ("image_mean", "image_variance"))
    membership = constants["image_class"].values == np.arange(3)[:, None]
    precision = 1 / 4 + membership @ (1 / var)
    standardized = (prototypes.values - membership @ (loc / var) / precision) * precision**0.5
    assert abs(standardized.mean((0, 1))).max() < 0.2 and abs(standardized.std((0, 1)) - 1).max() < 0.2
    logits = stats.norm(prototypes.values[..., None, :, :], var[:, None] ** 0.5).logpdf(loc[:, None]).sum(-1)
    np.testing.assert_allclose(
        data["predictions"]["conditional_probabilities"], special.softmax(logits, -1), atol=1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sampler": "nuts"}, "ignores the prototypes"),
        ({"sampler": "hmc"}, "sampler"),
        ({"folds": 1}, "folds"),
    ],
)
def test_export_rejects_invalid_arguments(arguments, message):
    posterior = create_learner_by_names().adapt(create_toy_split().images(slice(2)), [0, 1])
    with pytest.raises(pm.PplMetaError, match=message):
        diagnostics.to_arviz(posterior, **arguments)


def test_exported_predictions_reproduce_predict(trained_learner):
    posterior = trained_learner.adapt(IMAGES[UNEQUAL_ROWS], LABELS[UNEQUAL_ROWS])
    predictions = diagnostics.to_arviz(posterior, 2 * IMAGES, draws=4000, folds=None)["predictions"]
    expected = posterior.predict(2 * IMAGES)
    np.testing.assert_allclose(predictions["probabilities"].mean("draw")[0, 0], expected, atol=1e-4)
    frequencies = (predictions["labels"].values[0, :, 0, :, None] == np.arange(3)).mean(0)
    np.testing.assert_allclose(frequencies, expected, atol=0.025)
    assert abs(predictions["conditional_probabilities"].values.mean(1) - expected.numpy()).max() > 0.05
