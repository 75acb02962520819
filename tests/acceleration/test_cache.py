"""The disk cache of recordings."""

from unittest import mock

import pytest
import torch

import ppl_meta as pm
from ppl_meta.acceleration import tracing
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.training.step import compute_meta_gradient
from tests.helpers import (
    build_float64_learner,
    sample_toy_episode,
)

pytestmark = pytest.mark.usefixtures("isolate_caches")


@pytest.fixture
def trace_spy(monkeypatch):
    spy = mock.Mock(wraps=tracing.trace_function)
    monkeypatch.setattr(tracing, "trace_function", spy)
    return spy


def assert_meta_gradient_matches_eager(rate=0.1, **parts):
    learner, episode = (
        build_float64_learner(inner=pm.InnerLoop(1, rate, adapt="head"), **parts),
        sample_toy_episode(),
    )
    actual, expected = (
        compute_meta_gradient(learner, episode, mode) for mode in (TracedExecution(), Execution())
    )
    torch.testing.assert_close(actual, expected)


def test_recording_is_reused_only_if_valid_for_the_settings(trace_spy, tmp_path):
    assert_meta_gradient_matches_eager()
    assert_meta_gradient_matches_eager()
    assert trace_spy.call_count == 1
    (file,) = (tmp_path / "cache/recordings").iterdir()
    file.write_text(file.read_text().replace("aten.sigmoid.default", "aten.tanh.default"))
    assert_meta_gradient_matches_eager()
    assert_meta_gradient_matches_eager(rate=0.1000001)
    assert trace_spy.call_count == 3


def test_user_code_is_not_cached(tmp_path):
    class Wider(pm.StandardNormalPrior):
        pass

    assert_meta_gradient_matches_eager(prior=Wider())
    assert not list((tmp_path / "cache").rglob("*.json"))
