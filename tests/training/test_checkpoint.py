import json
import os
import signal

import pytest
from torch import nn

import ppl_meta as pm
from ppl_meta import (
    InnerLoop,
    InputError,
    meta_train,
)
from ppl_meta.training.run_directory import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE, RunDirectory
from ppl_meta.training.step import TrainingStep
from tests.helpers import (
    TINY_TRAINING_SETTINGS,
    assert_identical,
    create_tiny_learner,
    create_toy_dataset,
)

DATASET = create_toy_dataset()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


@pytest.mark.parametrize("execution", ["eager", "traced"])
def test_interrupted_run_resumes_bit_for_bit(tmp_path, monkeypatch, execution):
    def train(name, **options):
        encoder = nn.Sequential(nn.Conv2d(1, 2, 3, stride=4), nn.BatchNorm2d(2), nn.Dropout(0.3))
        for weight in encoder.parameters():
            nn.init.constant_(weight, 0.5)
        learner = create_tiny_learner(encoder)
        settings = {"iterations": 9, "validate_every": 3, "schedule": "cosine", "execution": execution}
        return meta_train(learner, DATASET, tmp_path / name, **settings, **TINY_TRAINING_SETTINGS, **options)

    uninterrupted = train("uninterrupted")
    update = TrainingStep.__call__

    def update_with_interrupt(step):
        if step.completed_iterations == 4:
            os.kill(os.getpid(), signal.SIGINT)
        update(step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingStep, "__call__", update_with_interrupt)
        train("interrupted")
    assert RunDirectory(tmp_path / "interrupted").read_checkpoint(LAST_CHECKPOINT_FILE).iteration == 5
    resumed = train("interrupted", resume=True)
    for name in (LAST_CHECKPOINT_FILE, BEST_CHECKPOINT_FILE):
        assert_identical(
            *(RunDirectory(tmp_path / run).read_checkpoint(name) for run in ("uninterrupted", "interrupted"))
        )
    assert [record["val_nll"] for record in resumed.history] == [
        record["val_nll"] for record in uninterrupted.history
    ]


@pytest.mark.parametrize(
    ("parts", "data", "options", "message"),
    [
        ({}, DATASET, {}, "already holds a run"),
        ({}, create_toy_dataset(seed=9), {"resume": True}, "images are not those"),
        ({}, DATASET, {"resume": True, "shots": 2}, "shots was 1 and is now 2"),
        ({}, DATASET, {"resume": True, "iterations": 1}, "already made 2 updates"),
        ({"inner": InnerLoop(rate=0.2)}, DATASET, {"resume": True}, r"inner\.rate was 0\.1 and is now 0\.2"),
    ],
)
def test_existing_run_is_not_overwritten(run_directory, parts, data, options, message):
    before = read_files(run_directory)
    with pytest.raises(InputError, match=message):
        meta_train(create_tiny_learner(**parts), data, run_directory, **TINY_TRAINING_SETTINGS, **options)
    assert read_files(run_directory) == before


def test_resume_requires_defaults_for_settings_missing_from_config(tmp_path):
    def train(iterations, dropout=0.0, **settings):
        learner = pm.ProtoNet(pm.Conv4(4, dropout))
        return pm.meta_train(
            learner,
            create_toy_dataset(),
            tmp_path,
            resume=True,
            iterations=iterations,
            **TINY_TRAINING_SETTINGS | settings,
        )

    config = train(1).config.model_dump(mode="json")
    del config["learner"]["encoder"]["dropout"], config["training"]["decay"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(pm.InputError, match=r"dropout was 0.0 and is now 0.5; decay was 0.5 and is now 0.1"):
        train(2, dropout=0.5, decay=0.1)
    assert train(2).history[-1]["iteration"] == 2
