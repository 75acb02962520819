"""Runs, learners and reference values that are expensive to create."""

from functools import cache

import numpy as np
import pytest
from scipy import special

import ppl_meta as pm
from ppl_meta.diagnostics import FrozenTasks
from tests.diagnostics.factories import UNEQUAL_LABELS, adapt_two_covariance, sample_normal_features
from tests.diagnostics.trained_model import (
    DIMENSION,
    IMAGES,
    INITIAL_NOISE_SCALE,
    INITIAL_PRIOR_SCALE,
    LABELS,
    SHOTS,
    create_guide,
    create_learner,
    sample_features,
)
from tests.helpers import TINY_CLI_OPTIONS, invoke_cli

SAMPLED_OPTIONS = "--method", "bayes-prototypes", "--likelihood", "sampled"
RUN_OPTIONS = {
    "paper": (),
    "seed-1": ("--seed", 1),
    "transductive": ("--set", "normalisation=query"),
    "two-shot": ("--shots", 2),
    "sampled": SAMPLED_OPTIONS,
    "sampled-attention": (*SAMPLED_OPTIONS, "--guide", "attention"),
    "generative": ("--method", "bayes-prototypes"),
    "generative-attention": ("--method", "bayes-prototypes", "--guide", "attention"),
}


@pytest.fixture(scope="session")
def get_run(tmp_path_factory):
    """Return a function from a name in `RUN_OPTIONS` to a run directory, which is trained on first use."""

    @cache
    def train_run(name):
        path = tmp_path_factory.mktemp("runs") / name
        assert (
            invoke_cli(
                "train", *TINY_CLI_OPTIONS, "--iterations", 1, *RUN_OPTIONS[name], "--out", path
            ).exit_code
            == 0
        )
        return path

    return train_run


@pytest.fixture(scope="session")
def trained_learner():
    dataset = pm.dataset_from_features(*sample_features(40, 10))
    settings = {
        "iterations": 60,
        "learning_rate": 0.2,
        "validation_episodes": 2,
        "shots": SHOTS,
        "queries": 1,
    }
    return pm.meta_train(create_learner(create_guide(1.0)), dataset, progress=False, **settings).learner


@pytest.fixture(scope="session")
def trained_scales(trained_learner):
    prior_scale, noise_scale = (
        trained_learner.head.params[name].exp().item() for name in ("prior_scale", "noise_scale")
    )
    assert prior_scale > 5 * INITIAL_PRIOR_SCALE
    assert noise_scale < INITIAL_NOISE_SCALE / 3
    return prior_scale, noise_scale


@pytest.fixture(scope="session")
def trained_tasks(trained_learner):
    return FrozenTasks.of(trained_learner.adapt(IMAGES, LABELS))


@pytest.fixture(scope="session")
def narrow_tasks(trained_learner):
    """The trained model, with a guide of half the posterior's standard deviation."""
    narrow = create_learner(create_guide(0.5)).build((DIMENSION, 1, 1))
    narrow.head.params.load_state_dict(trained_learner.head.params.state_dict())
    return FrozenTasks.of(narrow.adapt(IMAGES, LABELS))


@pytest.fixture(scope="session")
def two_covariance_reference():
    """Return a task, its log-evidence and its mean log-scales, with only the scales left to Monte Carlo."""
    features, size, df = sample_normal_features(2), 2, 16
    rng, same_class = np.random.default_rng(0), np.equal.outer(UNEQUAL_LABELS.numpy(), UNEQUAL_LABELS.numpy())
    log_scales = rng.normal([0, 0, -1], [1.5, 0.6, 2.0], (40_000, 3))
    scale, between, center = np.exp(log_scales).T[..., None, None]
    row_covariance, values = scale * (np.eye(6) + between * same_class + center), features.double().numpy()
    scatter = df * np.eye(size) + values.T @ np.linalg.solve(row_covariance, values[None])
    prior_half_df, posterior_half_df = (df + size + 1) / 2, (df + size + 1 + 6) / 2
    log_weights = (
        special.multigammaln(posterior_half_df, size)
        - special.multigammaln(prior_half_df, size)
        + size * (prior_half_df * np.log(df) - 3 * np.log(np.pi) - np.linalg.slogdet(row_covariance)[1] / 2)
        - posterior_half_df * np.linalg.slogdet(scatter)[1]
    )
    evidence = special.logsumexp(log_weights) - np.log(len(log_weights))
    return FrozenTasks.of(adapt_two_covariance(features)), evidence, special.softmax(log_weights) @ log_scales
