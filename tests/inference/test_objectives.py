"""The variational objectives on linear-Gaussian tasks."""

import torch

import ppl_meta as pm
from ppl_meta.inference.predictive import create_predictive
from ppl_meta.inference.traces import sample_guide_output
from tests.guides.linear_gaussian import (
    compute_log_evidence,
    create_keys,
    create_program,
    estimate_bound,
    sample_tasks,
)


def test_importance_weighting_tightens_the_bound_towards_the_evidence():
    program, support = create_program(pm.HarmonicGuide()), sample_tasks(3, tasks=50)
    evidence = compute_log_evidence(support).mean()
    gaps = [
        evidence - estimate_bound(pm.ImportanceWeighted(count), program, support).mean()
        for count in (1, 10, 5000)
    ]
    assert gaps[0] > gaps[1] > 0.05 > abs(gaps[2])


def test_kl_weight_warms_up_linearly():
    weights = pm.Elbo(kl_weight=0.5, kl_warm_up=4).weight_after(torch.tensor([0.0, 1, 3, 100]))
    assert weights.tolist() == [0.125, 0.25, 0.5, 0.5]


def test_outer_objectives_take_the_log_before_or_after_the_expectation():
    program, support, queries = (
        create_program(pm.HarmonicGuide(), likelihood=pm.Sampled()),
        sample_tasks(0),
        sample_tasks(1),
    )
    keys, labels = create_keys(support), queries.labels
    probs = program.likelihood.logits(queries.images, sample_guide_output(program, support, keys, 8)).softmax(
        -1
    )
    true_class_probs = probs.gather(-1, labels.expand(8, -1, -1)[..., None])[..., 0]

    def compute_query_loss(query):
        return pm.OuterObjective(query).query_term(
            create_predictive(program, support, keys, 8), queries.images, labels
        )[0]

    torch.testing.assert_close(
        compute_query_loss(query="log-expected"), -true_class_probs.mean(0).log().mean(-1)
    )
    torch.testing.assert_close(compute_query_loss(query="expected-log"), -true_class_probs.log().mean((0, 2)))
    support_term = pm.OuterObjective(support_elbo=0.5).support_term(program, support, keys)
    torch.testing.assert_close(support_term, 0.5 * pm.Elbo()(program, support, keys, 1.0))
