"""Assignment of classes to splits."""

import json

import numpy as np
import pytest

import ppl_meta as pm
from tests.data.image_files import CLASS_NAMES, TRAIN_COMMAND, train_protonet
from tests.helpers import TINY_TRAINING_SETTINGS, get_cli_error, invoke_cli, write_class_directories


def test_seeded_split_is_stored_and_stable_when_classes_are_added(image_directory, tmp_path):
    assert invoke_cli(*TRAIN_COMMAND, "--data", image_directory, "--out", tmp_path / "run").exit_code == 0
    recorded = json.loads((tmp_path / "run" / "config.json").read_text("utf-8"))["data"]["classes"]
    assert [len(recorded[split]) for split in ("train", "val", "test")] == [6, 5, 5]
    assert pm.load_dataset(path=image_directory, seed=1).test.classes != tuple(recorded["test"])
    assert invoke_cli("evaluate", tmp_path / "run", "--episodes", 2).exit_code == 0

    write_class_directories(image_directory, [f"new {index}" for index in range(40)])
    assert "not those that the run was trained on" in get_cli_error("evaluate", tmp_path / "run")
    extended = pm.load_run(tmp_path / "run").dataset_for(None, image_directory)
    assert set(recorded["train"]) <= set(extended.train.classes) and set(recorded["test"]) <= set(
        extended.test.classes
    )


def test_init_preserves_splits_of_all_ancestor_runs(image_directory, tmp_path):
    first = train_protonet(image_directory, tmp_path / "first").config.data.classes
    removed_class = first["val"][0]
    (image_directory / removed_class).rename(tmp_path / "aside")
    train_protonet(image_directory, tmp_path / "second", init=tmp_path / "first", settings={"ways": 4})
    (tmp_path / "aside").rename(image_directory / removed_class)
    write_class_directories(image_directory, [f"new {index}" for index in range(60)])
    independent_split = pm.load_dataset(path=image_directory)
    assert removed_class not in independent_split.val.classes

    third = train_protonet(image_directory, tmp_path / "third", init=tmp_path / "second").config.data.classes
    assert all(set(first[split]) <= set(third[split]) for split in first) and len(third["test"]) == 15
    resumed = train_protonet(image_directory, tmp_path / "third", resume=True, settings={"iterations": 2})
    learner = pm.ProtoNet(pm.Conv4(width=4))
    in_python = pm.meta_train(
        learner, independent_split, init=tmp_path / "second", iterations=1, **TINY_TRAINING_SETTINGS
    )
    assert resumed.config.data.classes == in_python.config.data.classes == third


def test_explicit_splits_are_preserved_and_must_be_disjoint(tmp_path):
    write_class_directories(tmp_path / "Train", CLASS_NAMES[:10])
    write_class_directories(tmp_path / "test", CLASS_NAMES[10:])
    dataset = pm.load_dataset(path=tmp_path)
    assert (
        dataset.test.classes == tuple(CLASS_NAMES[10:])
        and len(dataset.val.classes) == len(dataset.train.classes) == 5
    )
    write_class_directories(tmp_path / "validation", CLASS_NAMES[:2])
    with pytest.raises(pm.InputError, match="share 2 classes, such as 'class a'"):
        pm.load_dataset(path=tmp_path)


def test_respelled_class_keeps_its_split():
    labels = [f"class {index}" for index in range(30)]
    original = pm.dataset_from_features(np.eye(30), labels)
    classes = {name: original.split(name).classes for name in ("train", "val", "test")}
    respelled = pm.dataset_from_features(np.eye(30), ["\ufeff" + label for label in labels]).keeping(classes)
    assert tuple(name[1:] for name in respelled.test.classes) == original.test.classes
