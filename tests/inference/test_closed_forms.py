"""A closed form is used only if it agrees with the model."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import ppl_meta as pm
from ppl_meta.diagnostics import FrozenTasks, importance_check
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    build_vector_learner,
    create_generator,
    create_tiny_learner,
    create_toy_dataset,
)

LABELS = np.array([0, 0, 0, 1, 1, 2])
DIMENSION = 3


def make_task(dimension=DIMENSION):
    images, queries = torch.randn(2, len(LABELS), dimension, generator=create_generator(0)).double()
    return 2 * images, 2 * queries


def compute_exact_probabilities(noise_variance=1.0, prior_variance=1.0):
    """Return the posterior predictive of the conjugate Gaussian model."""
    images, queries = (values.numpy() for values in make_task())
    variance = 1 / (1 / prior_variance + np.bincount(LABELS) / noise_variance)[:, None]
    loc = variance * np.stack([images[label == LABELS].sum(0) for label in range(3)]) / noise_variance
    log_densities = stats.norm(loc, np.sqrt(variance + noise_variance)).logpdf(queries[:, None]).sum(-1)
    return torch.tensor(special.softmax(log_densities, -1))


def build_learner(likelihood, dimension=DIMENSION, **parts):
    parts = {"prior": pm.StandardNormalPrior(), "guide": pm.ConjugateGuide()} | parts
    return build_vector_learner(dimension, likelihood=likelihood, **parts)


def predict_queries(learner):
    images, queries = make_task()
    return learner.adapt(images, LABELS).predict(queries)


def get_strategy(learner):
    return learner.head.program.structure.predictive_strategy


class ScaledObserve(pm.Generative):
    def __init__(self, factor: float = 4.0):
        super().__init__()
        self.factor = factor

    def scale_images(self, images):
        return pm.Gaussians(images.loc, self.factor * images.var)

    def observe(self, support, prototypes):
        super().observe(support._replace(var=self.factor * support.var), prototypes)


class ScaledLogits(ScaledObserve):
    def logits(self, images, prototypes):
        return super().logits(self.scale_images(images), prototypes)


class ScaledDensity(ScaledLogits):
    def log_density(self, images, prototypes):
        return super().log_density(self.scale_images(images), prototypes)


class ScaledPredictive(ScaledLogits):
    """Its predictions are right, but the inherited `log_density` would give the wrong novelty."""

    def predictive(self, images, prototypes):
        return super().log_density(self.scale_images(images), prototypes.distribution).log_softmax(-1)


class DensityWithoutPrototypeVariance(ScaledLogits):
    def log_density(self, images, prototypes):
        return self.logits(images, pm.Prototypes(prototypes.mean, prototypes)).squeeze(0)


class SampledWithImages(pm.Sampled):
    """The inherited `predictive` averages probabilities, where this model averages densities."""

    def observe(self, support, prototypes):
        noise = dist.Normal(pm.for_each_shot(prototypes.draws, support), 2 * support.images.var.sqrt())
        pm.observe_images("embeddings", noise.to_event(1), support.images.loc, support)

    def logits(self, images, prototypes):
        return super().logits(pm.Gaussians(images.loc, 4 * images.var), prototypes)


@pytest.mark.parametrize(
    ("likelihood", "keeps_closed_form"),
    [
        (ScaledObserve, False),
        (ScaledLogits, False),
        (ScaledPredictive, False),
        (DensityWithoutPrototypeVariance, False),
        (SampledWithImages, False),
        (ScaledDensity, True),
    ],
)
def test_likelihood_subclass_predicts_with_its_own_posterior(likelihood, keeps_closed_form):
    learner, expected = build_learner(likelihood()), compute_exact_probabilities(noise_variance=4)
    assert (expected - compute_exact_probabilities()).abs().max() > 0.2
    torch.testing.assert_close(predict_queries(learner), expected, rtol=0, atol=0.005)
    assert (get_strategy(learner) == "closed form") == keeps_closed_form


@pytest.mark.parametrize(("factor", "dimension"), [(0.01, 3), (100.0, 3), (1.2, 512)])
def test_agreement_check_holds_at_any_noise_scale_and_dimension(factor, dimension):
    def has_closed_form(likelihood):
        parts = {"prior": pm.StandardNormalPrior(), "guide": pm.HarmonicGuide(), "likelihood": likelihood}
        learner = pm.PrototypeLearner(embedding=pm.IdentityEmbedding(), inner=pm.InnerLoop(0), **parts)
        return get_strategy(learner.build((dimension, 1, 1))) == "closed form"

    assert has_closed_form(ScaledDensity(factor))
    assert not has_closed_form(DensityWithoutPrototypeVariance(factor))


@pytest.mark.parametrize(
    ("base", "parts"),
    [
        (pm.Generative, {}),
        (pm.Generative, {"guide": pm.LowRankGuide(rank=1)}),
        (pm.Generative, {"prior": pm.HierarchicalPrior()}),
        (pm.Sampled, {}),
        (pm.PlugIn, {"guide": pm.HarmonicGuide()}),
        (pm.SemiSupervised, {"guide": pm.AutomaticGuide(test_steps=2)}),
        (pm.ClassCovariance, {"prior": pm.WishartPrior()}),
        (pm.ClassCovariance, {"prior": pm.DiagonalWishartPrior()}),
    ],
)
def test_built_in_closed_forms_pass_the_numerical_check(base, parts):
    class Equivalent(base):
        def observe(self, support, prototypes):
            super().observe(support, prototypes)

    learner = build_learner(Equivalent(), **parts)
    assert get_strategy(learner) == "closed form"
    torch.testing.assert_close(predict_queries(learner), predict_queries(build_learner(base(), **parts)))


def test_integrated_closed_form_is_refused_for_another_model():
    class Rescaled(pm.ClassCovariance):
        def observe(self, support, prototypes):
            super().observe(support._replace(loc=support.loc / 2), prototypes)

    with pytest.raises(pm.IncompatibleError, match="closed form of Rescaled does not follow"):
        build_learner(Rescaled(), prior=pm.WishartPrior())


def test_prior_subclass_does_not_inherit_the_guide_of_another_model():
    class Narrow(pm.HierarchicalPrior):
        def forward(self, support):
            return dist.Normal(torch.zeros_like(self.loc), 0.5).to_event(1)

    actual = predict_queries(build_learner(pm.Generative(), prior=Narrow()))
    torch.testing.assert_close(actual, compute_exact_probabilities(prior_variance=0.25))


def test_prior_guide_that_returns_another_prior_does_not_reach_a_closed_form():
    class Inconsistent(pm.StandardNormalPrior):
        def guide(self, support):
            return pm.StandardNormalPrior(0.3)(support)

    learner = build_learner(pm.Generative(), prior=Inconsistent())
    torch.testing.assert_close(predict_queries(learner), compute_exact_probabilities(), rtol=0, atol=0.005)
    assert get_strategy(learner) != "closed form"


def test_novelty_is_not_that_of_a_moment_matched_mixture_prior():
    class TwoModes(pm.Prior):
        def forward(self, support):
            mode = pyro.sample("mode", dist.Bernoulli(support.loc.new_full((), 0.5)))
            return dist.Normal((6 * mode - 3)[..., None].expand(*mode.shape, DIMENSION), 1.0).to_event(1)

    assert get_strategy(build_learner(pm.Generative(), prior=TwoModes())) != "closed form"


class ShrinkageLikelihood(pm.Generative):
    """The factor multiplies the standard normal prior, to a variance of 1/4."""

    def observe(self, support, prototypes):
        super().observe(support, prototypes)
        pyro.factor("shrinkage", -1.5 * prototypes.draws.square().sum((-2, -1))[..., None])


def test_factor_in_observe_reaches_the_posterior():
    actual = predict_queries(build_learner(ShrinkageLikelihood()))
    torch.testing.assert_close(actual, compute_exact_probabilities(prior_variance=0.25), rtol=0, atol=0.005)


def test_importance_check_counts_a_factor_in_observe():
    posterior = build_learner(ShrinkageLikelihood(), guide=pm.MomentMatchedGuide()).adapt(
        make_task()[0], LABELS
    )
    assert importance_check(FrozenTasks.of(posterior), 200)["ess"] < 100


@pytest.mark.parametrize("inner_steps", [0, 1])
def test_replaced_conjugate_guide_trains_and_reloads(inner_steps, tmp_path):
    parts = {"prior": pm.GaussianPrior(), "guide": pm.ConjugateGuide(), "likelihood": ScaledObserve()}
    learner, dataset = create_tiny_learner(inner=pm.InnerLoop(inner_steps), **parts), create_toy_dataset()
    run = pm.meta_train(learner, dataset, tmp_path, iterations=2, **TINY_TRAINING_SETTINGS)
    assert run.history[-1]["skipped"] == 0
    images = dataset.test.images(torch.tensor([0, 8, 16]))
    actual, expected = (
        source.adapt(images, [0, 1, 2]).predict(images)
        for source in (pm.load_run(tmp_path, trust_code=True).learner, run.learner)
    )
    torch.testing.assert_close(actual, expected)
