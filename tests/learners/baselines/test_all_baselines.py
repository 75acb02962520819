"""The properties that all baselines share."""

import pytest
import torch
import xarray as xr
from torch.testing import assert_close

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.training.step import compute_meta_gradient
from tests.dispatch_modes import HostTraffic, MixedDevices
from tests.helpers import invoke_cli
from tests.learners.helpers import SUPPORT_LABELS, build_small_baseline, sample_episode

BASELINES = pm.available()["methods"][pm.available()["methods"].index("matchingnet") :]


@pytest.mark.parametrize("method", BASELINES)
def test_predictions_are_independent_of_other_queries_tasks_and_padding(method, tmp_path):
    learner, episode = build_small_baseline(method), sample_episode(tasks=2)
    images, labels = episode.support.images, SUPPORT_LABELS.repeat(2, 1)
    mask = torch.ones_like(labels, dtype=torch.bool)
    mask[0, -1] = False
    batched = learner.adapt(images, labels, mask).predict(episode.query)
    pm.save_posterior(learner.adapt(images[0, :-1], SUPPORT_LABELS[:-1]), tmp_path / "kept")
    assert_close(
        pm.load_posterior(tmp_path / "kept", device="cpu").predict(episode.query[0, 2:3]), batched[0, 2:3]
    )
    assert not learner.transductive


@pytest.mark.parametrize("method", BASELINES)
def test_meta_gradient_has_no_host_transfers(method):
    learner, episode = build_small_baseline(method).to("meta"), sample_episode(torch.device("meta"))
    with HostTraffic("meta") as traffic, MixedDevices() as mixed:
        compute_meta_gradient(learner, episode, Execution())
    assert not traffic.found and not mixed.found


@pytest.mark.parametrize("method", ["protonet", "platipus", "versa"])
def test_traced_gradients_match_eager(method):
    learner, episode, execution = build_small_baseline(method), sample_episode(), TracedExecution()
    assert_close(
        compute_meta_gradient(learner, episode, execution),
        compute_meta_gradient(learner, episode, Execution()),
    )
    assert execution.is_fully_traced


@pytest.mark.slow
@pytest.mark.parametrize("method", ["versa", "vampire", "dkt"])
def test_cli_trains_compares_and_diagnoses(method, tmp_path):
    options = f"--method {method} --dataset glyphs --iterations 2 --tasks 1 --queries 1"
    options += " --set encoder.width=4 --set validation_episodes=2"
    if method == "vampire":
        options += " --inner-steps 1 --set draws=3"
    for seed in "01":
        assert invoke_cli("train", *options.split(), "--seed", seed, "--out", tmp_path / seed).exit_code == 0
    assert invoke_cli("compare", tmp_path / "0", tmp_path / "1", "--episodes", 2).exit_code == 0
    assert (
        invoke_cli("diagnose", tmp_path / "0", "--episodes", 4, "--queries", 1, "--nuts-draws", 10).exit_code
        == 0
    )
    if method in ("versa", "vampire"):
        with xr.open_datatree(tmp_path / "0" / "posterior.nc") as data:
            assert (data["posterior"]["class_weights"].std("draw") > 0).all()
