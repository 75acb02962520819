"""Dense NumPy reference computations for the two-covariance model, in float64."""

import numpy as np
import torch
from scipy import special

import ppl_meta as pm
from ppl_meta.models.closed_form.statistics import Hyperparameters

LOG_SCALES = np.array([0.3, -0.4, 0.7])


def as_double(values):
    return torch.as_tensor(np.asarray(values), dtype=torch.float64)


def get_row_covariance(labels, log_scales, variance):
    """Return the covariance [row, row] of one feature, with the center and the prototypes integrated out."""
    scale, between, center = np.exp(log_scales)
    return scale * (center + between * (labels[:, None] == labels) + variance * np.eye(len(labels)))


def compute_log_evidence(features, labels, log_scales, variance, df):
    """Return the matrix-t log-density of `features`, which is the model's if `variance` is a scalar."""
    (count, size), row_covariance = features.shape, get_row_covariance(labels, log_scales, variance)
    prior_df = df + size + 1
    scatter = df * np.eye(size) + features.T @ np.linalg.solve(row_covariance, features)
    return (
        special.multigammaln((prior_df + count) / 2, size)
        - special.multigammaln(prior_df / 2, size)
        + prior_df * size / 2 * np.log(df)
        - (prior_df + count) / 2 * np.linalg.slogdet(scatter)[1]
        - size / 2 * np.linalg.slogdet(np.pi * row_covariance)[1]
    )


def sample_support(sizes, variance, log_scales=LOG_SCALES, task_count=1):
    """Draw tasks from the model with Ω = I. `variance` is [feature], and the padding holds large values."""
    rng, shape = np.random.default_rng(1), (task_count, len(sizes), max(sizes), len(variance))
    scale, between, center = np.exp(np.reshape(log_scales, (-1, 3)).T / 2)[..., None, None, None]
    features = scale * (
        center * rng.normal(size=(task_count, 1, 1, len(variance)))
        + between * rng.normal(size=(*shape[:2], 1, len(variance)))
        + np.sqrt(variance) * rng.normal(size=shape)
    )
    mask = (torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]).expand(shape[:3])
    return pm.Support(as_double(features).where(mask[..., None], 99), as_double(variance).expand(shape), mask)


def get_labelled_rows(support):
    mask = support.mask[0].flatten()
    return support.images.loc[0, mask].numpy(), support.labels[0, mask].numpy()


def create_hyperparameters(variance, df, log_scale_loc=LOG_SCALES, log_scale_std=(1e-5,) * 3, dimensions=1e9):
    """Return hyperparameters. By default the scales are known, and no density is tempered."""
    values = np.reshape(variance, (1, 1, -1)), log_scale_loc, log_scale_std, df, dimensions
    return Hyperparameters(*map(as_double, values))
