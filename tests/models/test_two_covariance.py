"""The two-covariance model and guide, in float64."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.data import EpisodeSampler
from ppl_meta.inference.traces import run_guide, run_model
from ppl_meta.training.step import compute_meta_gradient
from ppl_meta.utils.parameters import get_weights
from ppl_meta.utils.random import derive_keys
from tests.helpers import CPU, create_generator
from tests.models.two_covariance_reference import (
    LOG_SCALES,
    as_double,
    compute_log_evidence,
    get_labelled_rows,
    sample_support,
)


def compute_log_weights(support, df_per_feature, log_scales=None):
    """Return the log importance weights of 40 samples of the Pyro guide, and their log-scales.

    The weight is p(center, prototypes, features | scales) / q(center, prototypes | scales).
    """
    learner = pm.PrototypeLearner(prior=pm.TwoCovariancePrior(df_per_feature))
    head, keys = (
        learner.build((support.loc.shape[-1], 1, 1)).double().head,
        derive_keys(torch.arange(1), "task"),
    )
    if log_scales is not None:
        head.program.prior.start[:3] = as_double(log_scales)
        head.program.prior.log_scale_std.fill_(1e-5)
    with torch.no_grad(), head.enter_program_context(get_weights(head), training=False):
        guide = run_guide(head.program, support, keys, 40)
        model = run_model(head.program, support, keys, 40, guide)
        for trace in (guide, model):
            trace.compute_log_prob()
    log_p = sum(model.nodes[name]["log_prob"].sum((1, 2)) for name in ("centre", "prototypes", "embeddings"))
    log_q = sum(guide.nodes[name]["log_prob"].sum((1, 2)) for name in ("centre", "prototypes"))
    return (log_p - log_q).numpy(), guide.nodes["log_scales"]["value"].view(-1, 3).numpy()


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 4, 2), (3, 0, 2)], ids=str)
@pytest.mark.parametrize("feature_count", [3, 20])
def test_guide_is_exact_given_the_scales_for_isotropic_variance(sizes, feature_count):
    support = sample_support(sizes, np.full(feature_count, 0.6))
    log_weights, log_scales = compute_log_weights(support, df_per_feature=1.0)
    features, labels = get_labelled_rows(support)
    expected = [compute_log_evidence(features, labels, draw, 0.6, feature_count) for draw in log_scales]
    assert log_scales.std(0).min() > 0.05
    np.testing.assert_allclose(log_weights, expected, atol=1e-5)


def test_guide_is_nearly_exact_for_anisotropic_variance():
    support = sample_support((1, 4, 2), np.geomspace(0.1, 10, 20))
    log_weights, _ = compute_log_weights(support, 8.0, LOG_SCALES)
    assert 1e-3 < log_weights.std() < 1


def create_learner(**arguments):
    """Return a learner on 6 features, with weights away from their initial values."""
    parts = {"prior": pm.TwoCovariancePrior(1.0, 3.0), "embedding": pm.WhitenedEmbedding(rank=4)}
    learner, rng = pm.PrototypeLearner(**parts | arguments).build((6, 1, 1)).double(), create_generator(0)
    with torch.no_grad():
        for weight in learner.parameters():
            weight += 0.3 * torch.randn(weight.shape, generator=rng)
    return learner


def sample_episode(seed=0, device=CPU):
    rng, labels = np.random.default_rng(0), np.arange(12).repeat(8)
    features = rng.normal(size=(12, 6))[labels] + rng.normal(size=(len(labels), 6))
    split = pm.dataset_from_features(features, labels).train
    sampler = EpisodeSampler(split, pm.EpisodeShape(3, 1, 2), device, torch.float64).with_mixed_shots(3)
    return sampler.sample_episode(derive_keys(torch.arange(3, device=device), seed))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 1, 1), (1, 4, 2)], ids=str)
@pytest.mark.parametrize("feature_count", [6, 40])
@pytest.mark.parametrize("is_trainable", [False, True], ids=["isotropic", "whitened"])
def test_prediction_is_independent_of_padding_other_tasks_and_other_queries(
    is_trainable, feature_count, sizes
):
    if is_trainable:
        learner = pm.PrototypeLearner(prior=pm.TwoCovariancePrior()).build((feature_count, 1, 1)).double()
        learner.head.embedding.bias.data = torch.linspace(-2, 2, feature_count).double()
    else:
        learner = pm.EmpiricalBayes(pm.Features()).build((feature_count, 1, 1)).double()
    support, queries = torch.randn(2, 2, 15, feature_count, generator=create_generator(0)).double()
    labels, mask = torch.arange(3).repeat_interleave(5), torch.ones(2, 15, dtype=torch.bool)
    mask[1] = (torch.arange(5) < torch.tensor(sizes)[:, None]).flatten()
    support[1, ~mask[1]] *= 3
    batched = learner.adapt(support, labels.expand(2, -1), mask).log_predict_with_novelty(queries)
    unbatched = learner.adapt(support[1, mask[1]], labels[mask[1]]).log_predict_with_novelty(queries[1, 3:4])
    assert_close([values[0] for values in unbatched], [values[1, 3] for values in batched])


@pytest.mark.parametrize("support_elbo", [0.0, 1.0])
def test_meta_gradient_matches_finite_differences(support_elbo):
    learner, episode = create_learner(outer=pm.OuterObjective(support_elbo=support_elbo)), sample_episode()
    weights, (_, gradients) = get_weights(learner), compute_meta_gradient(learner, episode, Execution())
    assert gradients.keys() == dict(learner.named_parameters()).keys()
    for name, gradient in gradients.items():
        if support_elbo and name.endswith("log_gain"):  # the ELBO detaches the means, which are its data
            continue
        step = 1e-6 * torch.randn(gradient.shape, generator=create_generator(1)).double()
        upper, lower = (
            learner.meta_loss(weights | {name: weights[name] + delta}, episode, Execution()).loss.detach()
            for delta in (step, -step)
        )
        assert gradient.abs().max() > 1e-6, name
        assert float((gradient * step).sum()) == pytest.approx(float(upper - lower) / 2, rel=1e-5), name


def test_traced_step_equals_eager_step_on_another_episode():
    learner, traced = create_learner(), TracedExecution()
    compute_meta_gradient(learner, sample_episode(), traced)
    assert traced.is_fully_traced
    assert_close(*(compute_meta_gradient(learner, sample_episode(1), mode) for mode in (traced, Execution())))


def test_step_has_no_host_synchronization():
    """On the meta device, reading a value or using one as a shape raises."""
    device = torch.device("meta")
    result, gradients = compute_meta_gradient(
        create_learner().to(device), sample_episode(device=device), Execution()
    )
    assert result.loss.is_meta and all(gradient.is_meta for gradient in gradients.values())


class OverridingLikelihood(pm.TwoCovarianceLikelihood):
    def observe(self, support, prototypes):
        super().observe(support._replace(loc=2 * support.loc), prototypes)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"prior": pm.TwoCovariancePrior(), "guide": pm.ConjugateGuide()}, "guide cannot be ConjugateGuide"),
        ({"prior": pm.TwoCovariancePrior(), "guide": pm.AutomaticGuide()}, "guide cannot be AutomaticGuide"),
        ({"prior": pm.TwoCovariancePrior(), "likelihood": pm.Generative()}, "cannot be Generative"),
        ({"prior": pm.GaussianPrior(), "guide": pm.TwoCovarianceGuide()}, "prior cannot be GaussianPrior"),
        ({"likelihood": OverridingLikelihood()}, "likelihood cannot be OverridingLikelihood"),
    ],
)
def test_mixing_two_covariance_parts_with_others_raises(parts, message):
    with pytest.raises(pm.IncompatibleError, match=f"{message}.*embedding=whitened"):
        pm.PrototypeLearner(**parts)
