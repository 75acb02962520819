import numpy as np
import pytest
import torch
from scipy import special, stats

from ppl_meta import diagnostics
from ppl_meta.diagnostics import FrozenTasks
from ppl_meta.diagnostics.shared_covariance import compute_predictive_log_densities
from tests.diagnostics.factories import UNEQUAL_LABELS, adapt_two_covariance, sample_normal_features


def test_pointwise_log_likelihood_conditions_on_all_other_images():
    features, size = sample_normal_features(3), 3
    posterior = adapt_two_covariance(features, df_per_feature=1.0)
    data = diagnostics.to_arviz(posterior, draws=2)
    draw = data["posterior"].to_dataset().isel(chain=0, draw=1, task=0).astype(float)
    scale, between, center_ratio = (
        np.exp(draw["log_scales"].sel(scale=name).item())
        for name in ("overall", "between_ratio", "centre_ratio")
    )
    center, prototypes = draw["centre"].values, draw["prototypes"].values
    residuals = features.numpy() - prototypes[UNEQUAL_LABELS]
    for index, residual in enumerate(residuals):
        others = np.delete(residuals, index, 0)
        rows = np.vstack([center / center_ratio**0.5, (prototypes - center) / between**0.5, others])
        df = size + len(rows) + 2  # InverseWishart(ν, Ψ) gives a Student-t with ν - d + 1 degrees of freedom
        expected = stats.multivariate_t(shape=(scale * size * np.eye(size) + rows.T @ rows) / df, df=df)
        actual = data["log_likelihood"]["embeddings"][0, 1, 0, index].item()
        assert actual == pytest.approx(expected.logpdf(residual), abs=1e-3)


def compute_log_evidence(features, labels, scales, df):
    """Return the matrix Student-t density of `features`, given the `scales` and no other latent."""
    (count, size), (scale, between, center) = features.shape, scales
    row_covariance = scale * (np.eye(count) + between * np.equal.outer(labels, labels) + center)
    scatter = df * np.eye(size) + features.T @ np.linalg.solve(row_covariance, features)
    prior_half_df, posterior_half_df = (df + size + 1) / 2, (df + size + 1 + count) / 2
    return (
        special.multigammaln(posterior_half_df, size)
        - special.multigammaln(prior_half_df, size)
        + size
        * (prior_half_df * np.log(df) - (count * np.log(np.pi) + np.linalg.slogdet(row_covariance)[1]) / 2)
        - posterior_half_df * np.linalg.slogdet(scatter)[1]
    )


def test_predictive_density_is_a_ratio_of_evidences():
    features, scales = sample_normal_features(3, 9).double(), torch.tensor([0.7, 1.5, 0.4]).double()
    tasks = FrozenTasks.of(adapt_two_covariance(features[:6].float(), df_per_feature=1.0))
    actual = compute_predictive_log_densities(
        tasks.support,
        tasks.two_covariance_prior,
        scales.log().view(1, 1, 1, 3),
        features[None, 6:],
        torch.arange(3)[None],
    )
    labels, rows = UNEQUAL_LABELS.tolist(), list(range(6))
    expected = [
        compute_log_evidence(features[[*rows, 6 + label]].numpy(), [*labels, label], scales.numpy(), 3)
        - compute_log_evidence(features[rows].numpy(), labels, scales.numpy(), 3)
        for label in range(3)
    ]
    np.testing.assert_allclose(actual[0], expected, atol=1e-4)


def test_exported_log_densities_sum_to_the_joint_density_of_dependent_images():
    features = sample_normal_features(3)
    data = diagnostics.to_arviz(adapt_two_covariance(features, df_per_feature=1.0), draws=2, folds=None)
    draw, log_prior, log_likelihood = (
        data[group].to_dataset().isel(chain=0, draw=1, task=0).astype(float)
        for group in ("posterior", "log_prior", "log_likelihood")
    )
    scale, between, center_ratio = np.exp(draw["log_scales"].values)
    center, prototypes = draw["centre"].values, draw["prototypes"].values
    rows = np.vstack([center, prototypes - center, features.numpy() - prototypes[UNEQUAL_LABELS]])
    stds = np.sqrt(scale * np.array([center_ratio, *[between] * 3, *[1] * 6]))
    expected_prior, expected_joint = (
        compute_log_evidence((rows / stds[:, None])[:count], range(count), (1, 0, 0), 3)
        - 3 * np.log(stds[:count]).sum()
        + stats.norm([0, 0, -1], [1.5, 0.6, 2]).logpdf(draw["log_scales"]).sum()
        for count in (4, 10)
    )
    assert log_prior.sum().to_dataarray().sum() == pytest.approx(expected_prior, abs=1e-3)
    assert log_likelihood.sum().to_dataarray().sum() == pytest.approx(
        expected_joint - expected_prior, abs=1e-3
    )


def test_posterior_replicates_have_the_correlation_of_the_observed_images():
    noise = sample_normal_features(2, 120)
    features = torch.stack([noise[:, 0], noise[:, 0] + 0.2 * noise[:, 1]], 1)
    tasks = FrozenTasks.of(adapt_two_covariance(features, torch.arange(120) // 60, df_per_feature=2.0))
    replicates = tasks.replicated_embeddings(50, 0, from_prior=False)[:, 0, 0]
    correlations = [np.corrcoef(rows.T)[0, 1] for rows in replicates.numpy()]
    assert np.quantile(correlations, 0.05) > 0.8
