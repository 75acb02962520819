"""Runs and posteriors of formats 1 and 2 load, reproduce their raw predictions and resume."""

import shutil

import numpy as np
import pytest
import torch

import ppl_meta as pm
from tests.helpers import invoke_cli
from tests.stored_formats import (
    FORMAT_1_DIRECTORY,
    assert_raw_log_probs,
    assert_save_round_trips,
    assert_valid_predictions,
    compute_next_loss,
    list_cases,
    load_posterior,
    read_expected,
    read_format_1_task,
    read_format_2_tasks,
)

IMAGES = (torch.arange(8 * 28 * 28).view(8, 1, 28, 28).square() // 97 % 256).byte()
LABELS = ["ant", "ant", "bee", "cat", "cat"]
FORMAT_1_RUNS, FORMAT_2_RUNS = list_cases(1, has_run=True), list_cases(2, has_run=True)


def assert_format_1_predictions(posterior):
    """Compare raw predictions, because the calibration of imbalanced classes has changed."""
    expected = read_expected(FORMAT_1_DIRECTORY)
    assert list(posterior.classes) == expected["classes"]
    torch.testing.assert_close(
        posterior.raw().log_predict(IMAGES[5:]), torch.tensor(expected["log_probs"]), rtol=0, atol=1e-4
    )


def test_format_1_run_reproduces_raw_predictions():
    run = pm.load_run(FORMAT_1_DIRECTORY / "run", device="cpu")
    run.learner.trains_on(pm.EpisodeShape(shots=1))  # format 1 always used the one-shot prior
    assert_format_1_predictions(run.learner.adapt(IMAGES[:5], LABELS))
    assert run.config.format == 1 and [record["iteration"] for record in run.history] == [25, 50]


def test_format_1_posterior_reproduces_raw_predictions():
    assert_format_1_predictions(pm.load_posterior(FORMAT_1_DIRECTORY / "posterior.safetensors", device="cpu"))


def test_format_1_run_resumes_from_cli(tmp_path):
    directory = shutil.copytree(FORMAT_1_DIRECTORY / "run", tmp_path / "moved")
    assert (
        invoke_cli("train", "--resume", "--iterations", 52, "--device", "cpu", "--out", directory).exit_code
        == 0
    )
    assert [record["iteration"] for record in pm.load_run(directory).history] == [25, 50, 52]


@pytest.mark.parametrize("case", FORMAT_1_RUNS)
def test_format_1_posterior_of_each_method_loads_and_round_trips(case, format_1_archive, tmp_path):
    _, queries, expected, _ = read_format_1_task(format_1_archive / case)
    posterior = pm.load_posterior(format_1_archive / case / "posterior.safetensors", device="cpu")
    assert posterior.classes == ("ant", "bee", "cat")
    assert_raw_log_probs(posterior, queries, expected)
    assert_save_round_trips(posterior, queries, tmp_path / "again")


@pytest.mark.parametrize("case", FORMAT_1_RUNS)
def test_format_1_run_of_each_method_adapts_and_resumes(case, format_1_archive, tmp_path):
    support, queries, expected, next_loss = read_format_1_task(format_1_archive / case)
    directory = shutil.copytree(format_1_archive / case / "run", tmp_path / "run")
    learner = pm.load_run(directory, device="cpu").learner
    labels, mask = LABELS, None
    if support.dim() == 5:
        labels, mask = [LABELS] * 2, torch.tensor([[True] * 5, [True] * 4 + [False]])
    posterior = learner.adapt(support, labels, mask, seed=3)
    assert_raw_log_probs(posterior, queries, expected)
    loss = compute_next_loss(directory)
    if case == "bmaml":  # its format 1 loss had an erroneous extra term
        assert 0 < loss < next_loss
    else:
        assert loss == pytest.approx(next_loss, rel=1e-3)


@pytest.mark.parametrize("case", FORMAT_2_RUNS)
def test_format_2_posterior_reproduces_raw_predictions(case, format_2_archive, tmp_path):
    for name, task in read_format_2_tasks(format_2_archive / case).items():
        posterior = load_posterior(format_2_archive / case, name)
        assert_raw_log_probs(posterior, task["queries"], task["raw_log_probs"])
        assert_valid_predictions(posterior, task)
        assert_save_round_trips(posterior, task["queries"], tmp_path / name)


@pytest.mark.parametrize("case", ["features-default", "joint-prototypes", "empirical-bayes-features"])
def test_format_2_posterior_update_matches_adapt(case, format_2_archive):
    task, posterior = (
        read_format_2_tasks(format_2_archive / case)["equal"],
        load_posterior(format_2_archive / case, "equal"),
    )
    queries, new_example = task["queries"][:-1], task["queries"][-1:]
    support, labels = torch.cat([task["support"], new_example]), [*task["labels"], "dog"]
    expected = posterior.learner.adapt(support, labels, seed=3).raw().log_predict(queries)
    assert_raw_log_probs(posterior.update(new_example, "dog"), queries, expected)


@pytest.mark.parametrize("case", FORMAT_2_RUNS)
def test_format_2_run_reproduces_raw_predictions_and_resumes(case, format_2_archive, tmp_path):
    directory = shutil.copytree(format_2_archive / case / "run", tmp_path / "run")
    learner = pm.load_run(directory, device="cpu", trust_code=True).learner
    for task in read_format_2_tasks(format_2_archive / case).values():
        posterior = learner.adapt(task["support"], task["labels"], task["mask"], seed=3)
        assert_raw_log_probs(posterior, task["queries"], task["raw_log_probs"])
        assert_valid_predictions(posterior, task)
    # The feature file is no longer at the path that the run recorded.
    data = format_2_archive / case / "features.npz" if case.startswith("features") else None
    next_loss = compute_next_loss(directory, data=data, trust_code=True, calibrate=False)
    assert next_loss == pytest.approx(read_expected(format_2_archive / case)["next_loss"], rel=1e-3)


def read_user_model_task(directory):
    return {name: torch.tensor(values) for name, values in read_expected(directory).items()}


@pytest.mark.parametrize("case", ["global_module", "updated_module", "Submodule", "Rescaled"])
def test_format_2_user_model_posterior_reproduces_raw_predictions(case, user_model_archive, tmp_path):
    task = read_user_model_task(user_model_archive / case)
    posterior = pm.load_posterior(
        user_model_archive / case / "posterior.safetensors", device="cpu", trust_code=True
    )
    assert_raw_log_probs(posterior, task["queries"], task["raw_log_probs"])
    assert_save_round_trips(posterior, task["queries"], tmp_path / "posterior")


@pytest.mark.parametrize("case", ["updated_module", "Rescaled"])
def test_format_2_user_model_run_reproduces_raw_predictions(case, user_model_archive, caplog):
    task = read_user_model_task(user_model_archive / case)
    learner = pm.load_run(user_model_archive / case / "run", device="cpu", trust_code=True).learner
    assert_raw_log_probs(
        learner.adapt(task["support"], task["labels"]), task["queries"], task["raw_log_probs"]
    )
    assert ("ignores observe" in caplog.text) == (case == "Rescaled")


def test_format_2_run_with_pyro_module_resumes(user_model_archive, tmp_path):
    rng, labels = np.random.default_rng(0), np.repeat(range(30), 6)
    features = (rng.normal(size=(30, 2))[labels] + rng.normal(size=(len(labels), 2))).astype("f4")
    directory = shutil.copytree(user_model_archive / "updated_module" / "run", tmp_path / "run")
    dataset = pm.dataset_from_features(features, labels)
    assert np.isfinite(compute_next_loss(directory, data=dataset, trust_code=True, calibrate=False))
