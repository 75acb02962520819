import pytest
import torch
from scipy import stats

import ppl_meta as pm
from ppl_meta import diagnostics
from ppl_meta.acceleration.execution import Execution
from ppl_meta.diagnostics.shifts import IMAGE_SHIFTS
from tests.diagnostics.factories import create_bayesian_learner
from tests.helpers import create_toy_split


@pytest.mark.parametrize("policy", ["pooled", "query"])
def test_collected_predictions_match_evaluate(policy):
    learner, shape = create_bayesian_learner(normalisation=policy), pm.EpisodeShape(3, 2, 2)
    result = diagnostics.collect_predictions(learner, create_toy_split(), shape, 5, shifts=IMAGE_SHIFTS)
    torch.testing.assert_close(
        result["clean"].log_probs, pm.evaluate(learner, create_toy_split(), 5, **shape._asdict()).log_probs
    )
    assert not torch.equal(result["noise"].log_probs, result["clean"].log_probs)
    assert result["blur"].stranger_novelty.shape == (5, 2)


def test_novelty_equals_prior_predictive_odds():
    learner, images = create_bayesian_learner(), create_toy_split().images(slice(None, None, 4))
    posterior = learner.adapt(images[:4], [0, 0, 1, 1])
    tasks, queries = diagnostics.FrozenTasks.of(posterior), posterior.batched(images[4:])
    loc, var = (values[0] for values in tasks.embed(posterior, queries))
    classes = tasks.guide_trace(1).nodes["_RETURN"]["value"].distribution
    in_distribution = (
        stats.norm(classes.mean[0], (classes.variance[0] + var[:, None]).sqrt())
        .pdf(loc[:, None])
        .prod(-1)
        .sum(-1)
    )
    unseen_density = stats.norm(0, (1 + var).sqrt()).pdf(loc).prod(-1)
    novelty = learner.explain(posterior.state, queries, Execution()).novelty
    assert novelty[0].exp().tolist() == pytest.approx(unseen_density / in_distribution)


def test_entropy_of_a_model_without_closed_form_uses_one_query_per_class():
    learner = create_bayesian_learner(
        guide=pm.AutomaticGuide(test_steps=2), likelihood=pm.StudentT(), draws=8
    )
    result = diagnostics.collect_predictions(learner, create_toy_split(), pm.EpisodeShape(3, 2, 2), 2)[
        "clean"
    ]
    expected = (result.log_probs.argmax(-1) == result.labels)[:, [0, 2, 4]]
    split = diagnostics.uncertainty_split(result)
    assert split.arrays["data"].shape == (2, 3) and torch.equal(split.arrays["correct"], expected)
