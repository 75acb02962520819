"""Reading of features from CSV, Parquet, .npy and .npz files."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import ppl_meta as pm
from tests.helpers import (
    assert_identical,
    create_toy_dataset,
    get_cli_error,
    invoke_cli,
    write_class_directories,
)

SETTINGS = {"iterations": 2, "validation_episodes": 2, "ways": 3, "queries": 2, "tasks": 1}
OPTIONS = {"device": "cpu", "progress": False}
COLUMNS = ["mass", "length", "width"]
CLASS_INDICES = np.repeat(np.arange(12), 6)
LABELS = np.array([f"{index:03}" for index in CLASS_INDICES])
SPLITS = np.array(["train", "val", "test"])[CLASS_INDICES % 3]
GENERATOR = np.random.default_rng(0)
FEATURES = GENERATOR.normal(size=(12, 3))[CLASS_INDICES] + 0.05 * GENERATOR.normal(size=(72, 3))
TABLE = pd.DataFrame(FEATURES, columns=COLUMNS).assign(label=LABELS, split=SPLITS)


def write_npy(path, labels_name, split_name):
    np.save(path, FEATURES)
    np.save(path.with_name(labels_name), LABELS)
    np.save(path.with_name(split_name), SPLITS)


WRITERS = {
    "plain.csv": lambda path: TABLE.to_csv(path, index=False),
    "index.csv": lambda path: TABLE.reset_index().to_csv(path),
    "excel.CSV": lambda path: TABLE.to_csv(path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
    "target.tsv": lambda path: (
        TABLE.rename(columns={"label": "Target"}).assign(ID="x").to_csv(path, sep="\t")
    ),
    "plain.parquet": lambda path: TABLE.set_axis(np.arange(72) ** 2).to_parquet(path),
    "indexed.parquet": lambda path: TABLE.astype({"split": "category"}).set_index("label").to_parquet(path),
    "vectors.parquet": lambda path: TABLE[["label", "split"]].assign(vector=[*FEATURES]).to_parquet(path),
    "mine.npy": lambda path: write_npy(path, "mine_labels.npy", "mine_split.npy"),
    "features.npy": lambda path: write_npy(path, "labels.npy", "split.npy"),
    "X_all.npy": lambda path: write_npy(path, "y_all.npy", "X_all_split.npy"),
    "records.npy": lambda path: np.save(
        path, TABLE.to_records(index=False, column_dtypes={"label": "S3", "split": "U5"})
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_file_gives_same_dataset_as_arrays(name, tmp_path):
    WRITERS[name](tmp_path / name)
    expected = pm.dataset_from_features(FEATURES, LABELS, SPLITS)
    assert pm.load_dataset(path=tmp_path / name).fingerprint == expected.fingerprint


def test_npy_needs_labels_and_is_never_unpickled(tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    np.save(tmp_path / "mine.npy", FEATURES)
    with pytest.raises(pm.InputError, match=r"no labels.*mine_labels\.npy"):
        pm.load_dataset(path=tmp_path / "mine.npy")
    np.save(tmp_path / "mine_labels.npy", np.array([CreatesFile()]))
    with pytest.raises(pm.InputError, match="could run code"):
        pm.load_dataset(path=tmp_path / "mine.npy")
    assert not (tmp_path / "created").exists()


def test_image_list_with_numeric_columns_is_read_as_images(tmp_path):
    directory = write_class_directories(tmp_path / "images", list("abcdef"), each=2)
    rows = [f"{path.relative_to(tmp_path)},{path.parent.name},16" for path in directory.glob("*/*.png")]
    (tmp_path / "list.csv").write_text("\n".join(["My images", "File name,Label,width", *rows]))
    assert (
        pm.load_dataset(path=tmp_path / "list.csv").fingerprint == pm.load_dataset(path=directory).fingerprint
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    TABLE.to_csv(directory / "all.csv")
    return pm.train_method(None, None, directory / "run", SETTINGS, data=directory / "all.csv", **OPTIONS)


def test_evaluate_command_matches_columns_of_other_file(run, tmp_path):
    TABLE.iloc[:, ::-1].assign(file="a.png", note="checked").to_csv(tmp_path / "other.csv")
    command = "evaluate", run.path, "--episodes", 4, "--json"
    assert invoke_cli(*command, "--data", tmp_path / "other.csv").stdout == invoke_cli(*command).stdout != ""
    TABLE.rename(columns={"mass": "weight"}).to_parquet(tmp_path / "other.parquet")
    assert "missing 'mass'; unexpected 'weight'" in get_cli_error(
        *command, "--data", tmp_path / "other.parquet"
    )


def test_predict_command_matches_columns_of_every_file(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE[["width", "label", "mass", "length"]][:18:2].to_parquet("support.parquet")
    TABLE[1:18:2].iloc[:, ::-1].rename(columns=str.upper).assign(note="checked").to_csv("queries.csv")
    np.save("queries.npy", FEATURES[1:18:2])
    expected = run.learner.adapt(FEATURES[:18:2], LABELS[:18:2]).predict(FEATURES[1:18:2])
    for source in ((run.path, "--support", "support.parquet", "--save", "saved"), ("--posterior", "saved")):
        rows = json.loads(invoke_cli("predict", *source, "queries.csv", "queries.npy", "--json").stdout)
        actual = torch.tensor([[*row["probabilities"].values()] for row in rows])
        torch.testing.assert_close(actual, expected.repeat(2, 1))
        assert [row["label"] for row in rows[:9]] == [*LABELS[1:18:2]] and rows[1]["file"] == "queries.csv[1]"


def test_predict_command_without_run_matches_queries_to_support(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(np.eye(16)[:4]).add_prefix("f").assign(filename="a.png", label=list("abcd"))
    table.to_csv("support.csv")
    table.iloc[:, ::-1].to_csv("queries.csv")
    output = invoke_cli(
        "predict", "--encoder", "features", "--support", "support.csv", "queries.csv", "--json"
    ).stdout
    assert [row["label"] for row in json.loads(output)] == list("abcd")


def test_train_method_takes_and_resumes_feature_dataset(run, tmp_path):
    dataset = pm.dataset_from_features(TABLE[COLUMNS], LABELS, SPLITS)
    actual = pm.train_method(None, dataset, tmp_path / "run", SETTINGS, **OPTIONS)
    assert_identical(actual.learner.state_dict(), run.learner.state_dict())
    resumed = pm.train_method(None, dataset, actual.path, {"iterations": 3}, resume=True, **OPTIONS)
    assert resumed.history[-1]["iteration"] == 3
    with pytest.raises(pm.InputError, match="Pass the same Dataset"):
        pm.train_method(None, None, actual.path, resume=True, **OPTIONS)
    with pytest.raises(pm.InputError, match="got a DataFrame"):
        pm.train_method(None, TABLE)


def test_train_method_selects_preset_of_image_dataset():
    settings = SETTINGS | {"iterations": 1, "encoder": {"name": "conv4", "width": 4}}
    by_name, by_object = (
        pm.train_method("protonet", dataset, None, settings, calibrate=False, **OPTIONS).config
        for dataset in ("glyphs", pm.load_dataset("glyphs"))
    )
    assert by_object == by_name
    assert pm.pretrain(create_toy_dataset(), None, settings, **OPTIONS).learner.settings["classes"] == 6


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": np.ones((4, 2)), "y": np.arange(4)}, "features and labels, but has X, y"),
        ({"features": np.ones((4, 2)), "labels": np.arange(3)}, "4 rows of features and 3 labels"),
        ({"features": np.ones((4, 2)), "labels": np.array([*"abcd"], object)}, "could run code"),
        ({"features": np.array([[1, 2], [3, np.nan]]), "labels": np.arange(2)}, "row 1, column 1 is nan"),
        ({"features": np.ones((2, 2)), "labels": np.array([1, np.nan])}, "label is missing"),
        ({"features": np.ones((2, 8, 8, 3)), "labels": np.arange(2)}, "shape [row, feature]"),
        ({"features": np.ones((2, 70_000)), "labels": np.arange(2)}, "limit is 65,536"),
    ],
)
def test_invalid_npz_raises(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    assert message in get_cli_error("train", "--data", tmp_path / "bad.npz", "--out", tmp_path / "run")
