"""Concurrent calls to `adapt` and `predict`, as in a web server."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ppl_meta as pm
from tests.helpers import (
    TOY_IMAGE_SHAPE,
    assert_identical,
    clone_state,
    create_tiny_learner,
    sample_toy_episode,
)

EPISODE = sample_toy_episode(tasks=4, dtype=torch.float32)
LABELS = [0, 0, 1, 1, 2, 2]
LEARNERS = {
    "abpml": create_tiny_learner,
    "sampled": lambda: create_tiny_learner(prior=pm.StudentTPrior(), guide=pm.FlowGuide()),
    "versa": lambda: pm.Versa(pm.Conv4(4)),
    "maml": lambda: pm.Maml(pm.Conv4(4), pm.InnerLoop(1)),
}


@pytest.fixture(autouse=True)
def short_switch_interval():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("name", LEARNERS)
def test_concurrent_predictions_match_serial_and_preserve_weights(name):
    learner = LEARNERS[name]().build(TOY_IMAGE_SHAPE, ways=3)
    shared_posterior, weights = learner.adapt(EPISODE.support.images[0], LABELS), list(learner.parameters())
    before = clone_state(learner)

    def serve_request(request):
        task = request % 4
        posterior = learner.adapt(EPISODE.support.images[task], LABELS, seed=task)
        return posterior.predict(EPISODE.query[task]), shared_posterior.predict(EPISODE.query[task])

    expected = [serve_request(task) for task in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_identical(list(pool.map(serve_request, range(12))), expected * 3)
    assert_identical(clone_state(learner), before)
    assert all(actual is original for actual, original in zip(learner.parameters(), weights, strict=True))


def test_concurrent_first_calls_build_learner_once():
    def adapt_and_predict(learner):
        return learner.adapt(EPISODE.support.images[0], LABELS).predict(EPISODE.query[0])

    with ThreadPoolExecutor(4) as pool:
        assert_identical(
            list(pool.map(adapt_and_predict, [create_tiny_learner()] * 4)),
            [adapt_and_predict(create_tiny_learner())] * 4,
        )
