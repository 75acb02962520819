"""The Wishart priors against SciPy."""

import numpy as np
import pytest
import torch
from scipy import stats

import ppl_meta as pm
from ppl_meta import Prototypes
from ppl_meta.inference.traces import sample_guide_output
from ppl_meta.utils.random import fork_seeded_rng
from tests.guides.linear_gaussian import (
    compute_log_ratios,
    create_keys,
    create_program,
    infer_posterior,
    sample_tasks,
)
from tests.helpers import create_generator


def create_reference_student_t(images, loc, strength, df, scatter, is_predictive):
    """Return the posterior of the mean given `images`, or the posterior predictive if `is_predictive`.

    It follows Murphy 2007, "Conjugate Bayesian analysis of the Gaussian distribution", with raw second
    moments.
    """
    count = len(images)
    center = (strength * loc + images.sum(0)) / (strength + count)
    scatter = (
        scatter
        + images.T @ images
        + strength * np.outer(loc, loc)
        - (strength + count) * np.outer(center, center)
    )
    scale_factor = is_predictive + 1 / (strength + count)
    return stats.multivariate_t(center, scatter * scale_factor / (df + count), df + count)


@pytest.mark.parametrize(
    "prior", [pm.WishartPrior(df=3), pm.DiagonalWishartPrior(df=3)], ids=["full", "diagonal"]
)
def test_wishart_model_matches_scipy(prior):
    program, support, queries = (
        create_program(pm.ConjugateGuide(), prior, pm.ClassCovariance()),
        sample_tasks(4, 1),
        sample_tasks(5, 1),
    )
    for weight in program.requires_grad_(False).parameters():
        weight += 0.3 * torch.randn(weight.shape, generator=create_generator(0))
    initial = prior(support)
    loc, scatter = (
        initial.loc.numpy(),
        (initial.scatter if initial.is_full_covariance else initial.scatter.diag()).numpy(),
    )
    blocks = [[0, 1]] if initial.is_full_covariance else [[0], [1]]

    def compute_log_density(point, images, is_predictive=True):
        return sum(
            create_reference_student_t(
                images[:, block],
                loc[block],
                float(initial.mean_pseudo_count),
                float(initial.df),
                scatter[np.ix_(block, block)],
                is_predictive,
            ).logpdf(point[block])
            for block in blocks
        )

    classes = [images[mask].numpy() for images, mask in zip(support.loc[0], support.mask[0], strict=True)]
    posterior = infer_posterior(program, support)
    actual = program.likelihood.logits(queries.images, Prototypes(None, posterior))[0]
    np.testing.assert_allclose(
        actual,
        [
            [compute_log_density(x, class_images) for class_images in classes]
            for x in queries.images.loc[0].numpy()
        ],
    )

    evidence = sum(
        compute_log_density(class_images[i], class_images[:i])
        for class_images in classes
        for i in range(len(class_images))
    )
    np.testing.assert_allclose(compute_log_ratios(program, support), np.full((5, 1), evidence))

    with fork_seeded_rng(0, torch.device("cpu")):
        draws = sample_guide_output(program, support, create_keys(support), 5000).draws[:, 0]
    assert float(posterior.log_prob(draws[0])[0, 0]) == pytest.approx(
        compute_log_density(draws[0, 0].numpy(), classes[0], False)
    )
    joint = create_reference_student_t(
        classes[0], loc, float(initial.mean_pseudo_count), float(initial.df), scatter, False
    )
    marginal = stats.t(joint.df, joint.loc[1], np.sqrt(joint.shape[1, 1]))
    assert stats.kstest(draws[:, 0, 1], marginal.cdf).pvalue > 0.001
