"""The automatic guide on each built-in model, against a NumPy definition of that model."""

from contextlib import ExitStack

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from scipy import special, stats

import ppl_meta as pm
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from ppl_meta.inference.traces import estimate_elbo_terms, run_guide
from ppl_meta.models.sites import get_sample_sites
from tests.helpers import build_vector_learner

VARIANCE, LABELS, REFERENCE_DRAW_COUNT = 0.5, np.array([0, 0, 0, 1, 1]), 100_000


def compute_gaussian_log_density(x, loc, var):
    return -(((x - loc) ** 2 / var) + np.log(2 * np.pi * var)).sum(-1) / 2


# Each `sample_*` model returns prior samples [draw, class, 2] of the prototypes, and a function that
# computes the log-density of `x` in the class `label` under each sample.


def sample_horseshoe(rng, draw_count):
    prototypes = np.abs(
        rng.standard_cauchy((draw_count, 1, 1)) * rng.standard_cauchy((draw_count, 2, 2))
    ) * rng.normal(size=(draw_count, 2, 2))
    return prototypes, lambda x, label: compute_gaussian_log_density(x, prototypes[:, label], VARIANCE)


def sample_normal_gamma(rng, draw_count):
    prototypes, precision = rng.normal(size=(draw_count, 2, 2)), rng.gamma(2, 1 / 2, (draw_count, 2))
    return prototypes, lambda x, label: compute_gaussian_log_density(
        x, prototypes[:, label], VARIANCE / precision
    )


def sample_student_t(rng, draw_count):
    prototypes = rng.normal(size=(draw_count, 2, 2))
    return prototypes, lambda x, label: stats.multivariate_t(shape=VARIANCE * np.eye(2), df=4).logpdf(
        x - prototypes[:, label]
    )


def sample_mislabelled(rng, draw_count):
    prototypes = rng.normal(size=(draw_count, 2, 2))
    return prototypes, lambda x, label: np.logaddexp(
        np.log(0.9) + compute_gaussian_log_density(x, prototypes[:, label], VARIANCE),
        np.log(0.1) + compute_gaussian_log_density(x, prototypes[:, 1 - label], VARIANCE),
    )


def sample_von_mises_fisher(rng, draw_count):
    prototypes, kappa = rng.normal(size=(draw_count, 2, 2)), 2 / VARIANCE * rng.lognormal(size=draw_count)
    angle = lambda v: np.arctan2(v[..., 1], v[..., 0])  # noqa: E731
    return prototypes, lambda x, label: stats.vonmises.logpdf(angle(x), kappa, angle(prototypes[:, label]))


def sample_several_prototypes(rng, draw_count):
    prototypes, mixture_weights = rng.normal(size=(draw_count, 2, 2)), rng.dirichlet([4, 4], (draw_count, 2))
    modes = prototypes[:, :, None] + 0.7 * rng.normal(size=(draw_count, 2, 2, 2))
    return prototypes, lambda x, label: special.logsumexp(
        np.log(mixture_weights[:, label])
        + compute_gaussian_log_density(x[..., None, :], modes[:, label], VARIANCE),
        -1,
    )


def sample_semi_supervised(rng, draw_count):
    prototypes = rng.normal(size=(draw_count, 2, 2))

    def log_density(x, label):
        if label >= 0:
            return compute_gaussian_log_density(x, prototypes[:, label], VARIANCE)
        known_classes = np.log(0.45) + np.logaddexp(log_density(x, 0), log_density(x, 1))
        return np.logaddexp(known_classes, np.log(0.1) + compute_gaussian_log_density(x, 0, 1 + VARIANCE))

    return prototypes, log_density


MODELS = {
    sample_horseshoe: lambda: {"prior": pm.HorseshoePrior()},
    sample_normal_gamma: lambda: {"likelihood": pm.NormalGamma(shape=2)},
    sample_student_t: lambda: {"likelihood": pm.StudentT()},
    sample_mislabelled: lambda: {"likelihood": pm.Mislabelled()},
    sample_von_mises_fisher: lambda: {"likelihood": pm.VonMisesFisher()},
    sample_several_prototypes: lambda: {"likelihood": pm.SeveralPrototypes()},
    sample_semi_supervised: lambda: {"likelihood": pm.SemiSupervised()},
}
parametrize_models = pytest.mark.parametrize(
    "model", MODELS, ids=lambda model: model.__name__.removeprefix("sample_")
)


def sample_task(model, seed=1):
    """Return support images, their labels and four queries, sampled from `model`."""
    rng = np.random.default_rng(seed)
    labels = np.array([0, 1, -1, -1, -1, -1, -1]) if model is sample_semi_supervised else LABELS
    _, log_density = model(rng, 1)
    candidates = rng.uniform(-4, 4, (20_000, 2))
    images = [
        candidates[rng.choice(len(candidates), p=special.softmax(log_density(candidates, label)))]
        for label in [*labels, 0, 0, 1, 1]
    ]
    return np.array(images[:-4]), labels, np.array(images[-4:])


def compute_reference_posterior(model, images, labels, queries):
    """Return the prototypes' posterior mean and std, and the predictions, by importance sampling."""
    prototypes, log_density = model(np.random.default_rng(0), REFERENCE_DRAW_COUNT)
    weights = special.softmax(sum(log_density(x, label) for x, label in zip(images, labels, strict=True)))
    assert 1 / (weights**2).sum() > 300, "too few effective draws for a reference"
    mean = np.tensordot(weights, prototypes, 1)
    densities = np.array([[weights @ np.exp(log_density(x, label)) for label in (0, 1)] for x in queries])
    return (
        mean,
        np.tensordot(weights, (prototypes - mean) ** 2, 1) ** 0.5,
        densities / densities.sum(1, keepdims=True),
    )


@parametrize_models
def test_guide_and_predictions_converge_to_the_reference(model):
    images, labels, queries = sample_task(model)
    mean, std, expected_probs = compute_reference_posterior(model, images, labels, queries)

    def compute_errors(steps):
        guide = pm.AutomaticGuide(test_steps=steps, particles=128)
        posterior = build_vector_learner(2, VARIANCE, guide=guide, draws=1024, **MODELS[model]()).adapt(
            images, labels
        )
        draws = FrozenTasks.of(posterior).prototypes(2000)[:, 0].numpy()
        return (
            np.sqrt((((draws.mean(0) - mean) / std) ** 2).mean()),
            np.abs(np.log(draws.std(0) / std)).mean(),
            np.abs(posterior.predict(queries).numpy() - expected_probs).max(),
        )

    initial, fitted = compute_errors(0), compute_errors(30)
    assert np.all(np.array(fitted) < [0.25, 0.3, 0.06])
    assert sum(fitted) < max(0.25, 0.5 * sum(initial))  # two models start close to the posterior


@parametrize_models
def test_elbo_matches_pyro_trace_enum_elbo(model):
    images, labels, _ = sample_task(model)
    learner = build_vector_learner(2, VARIANCE, guide=pm.AutomaticGuide(test_steps=2), **MODELS[model]())
    tasks = FrozenTasks.of(learner.adapt(np.stack([images, images + 0.3]), [labels, labels]))
    guide_sites = tasks.guided(
        lambda: get_sample_sites(run_guide(tasks.program, tasks.support, tasks.keys, 5))
    )
    terms = tasks.guided(
        lambda: estimate_elbo_terms(tasks.program, tasks.support, tasks.keys, 5, analytic=False)
    )

    def guide(support):
        frames = {frame.name: frame for site in guide_sites.values() for frame in site["cond_indep_stack"]}
        plates = {
            name: pyro.plate(name, frame.size, dim=frame.dim)
            for name, frame in frames.items()
            if name != "draws"
        }
        for name, site in guide_sites.items():
            with ExitStack() as stack:
                for frame in site["cond_indep_stack"][1:]:
                    stack.enter_context(plates[frame.name])
                pyro.sample(
                    name, dist.Delta(site["value"], site["fn"].log_prob(site["value"]), site["fn"].event_dim)
                )

    pyro_elbo = pyro.infer.TraceEnum_ELBO(
        5, max_plate_nesting=2, vectorize_particles=True, strict_enumeration_warning=False
    )
    expected = tasks.running(
        lambda: pyro_elbo.loss(pyro.infer.config_enumerate(tasks.program.model), guide, tasks.support)
    )
    assert float((terms.divergence - terms.log_likelihood).mean(0).sum()) == pytest.approx(expected)
