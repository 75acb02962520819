"""Small experiments, settings and data for the tests of studies."""

import os
import signal

import numpy as np
from click.testing import CliRunner

import ppl_meta as pm
from ppl_meta.diagnostics import annealing
from ppl_meta.studies import Experiment, Row, tables
from ppl_meta.studies.sweeps import evidence_fit, frozen_encoder
from ppl_meta.training.step import TrainingStep

TWO_ROW_EXPERIMENT = Experiment(
    "two",
    "",
    [Row("ProtoNet", "protonet", "omniglot", published="1.00"), Row("DKT", "dkt", "cub")],
    "ProtoNet",
)
SHORT_TRAINING = {"iterations": 2, "validation_episodes": 2}
SHORT_SWEEP_OPTIONS = "--iterations", 2, "--set", "validation_episodes=2", "--episodes", 4


def invoke_smoke_budget(command, output_directory, *options):
    arguments = ["--budget", "smoke", "--out", output_directory, *options]
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def read_results(output_directory):
    (path,) = output_directory.glob("*.csv")
    return tables.read_csv(path)


def interrupt_training(monkeypatch, call_number):
    """Send SIGINT during update `call_number`. Return a list that records the iteration of each update."""
    run_step, iterations = TrainingStep.__call__, []

    def record_and_run_step(step):
        iterations.append(step.completed_iterations)
        if len(iterations) == call_number:
            os.kill(os.getpid(), signal.SIGINT)
        run_step(step)

    monkeypatch.setattr(TrainingStep, "__call__", record_and_run_step)
    return iterations


def limit_shared_embedding_updates(monkeypatch):
    """Shorten the training of a sweep's shared embedding, which no setting controls."""
    for settings in (frozen_encoder._DEFAULT_TRAINING_SETTINGS, frozen_encoder._WHITENING_TRAINING_SETTINGS):
        for key, value in SHORT_TRAINING.items():
            monkeypatch.setitem(settings, key, value)


def limit_evidence_steps(monkeypatch):
    """Shorten the evidence's fit and annealing, for tests that do not read its value."""
    monkeypatch.setattr(evidence_fit, "MAX_STEP_COUNT", 2)
    monkeypatch.setattr(evidence_fit, "_WARM_UP_STEP_COUNT", 0)
    monkeypatch.setattr(annealing, "_MAX_WINDOW_COUNT", 1)
    monkeypatch.setattr(annealing, "_AVERAGING_RATES", ())
    monkeypatch.setattr(annealing, "_MAX_STEP_COUNT", 2)


def create_feature_dataset(prototypes):
    """Sample 8 vectors with a standard deviation of 0.3 around each row of `prototypes`."""
    class_count, feature_count = prototypes.shape
    noise = np.random.default_rng(1).normal(0, 0.3, (class_count, 8, feature_count))
    vectors = (prototypes[:, None] + noise).reshape(-1, feature_count)
    return pm.dataset_from_features(vectors, np.arange(class_count).repeat(8))
