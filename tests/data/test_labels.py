"""Labels that differ only by invisible characters are rejected."""

import numpy as np
import pytest

import ppl_meta as pm
from ppl_meta.data.labels import encode_labels
from ppl_meta.sklearn import FewShotClassifier
from tests.helpers import write_class_directories

FEATURES = np.eye(16)[:8]
MESSAGE = "differ only in control characters|both the labels"


def make_labels(spelling):
    return ["a cat", spelling, *"bcdefg"]


def adapt_learner(labels):
    return pm.EmpiricalBayes(pm.Features()).adapt(FEATURES[: len(labels)], labels)


@pytest.mark.parametrize(
    "spelling",
    [
        "a cat\r",
        "\ufeffa cat",
        "a c\u200bat",
        "a c\x01at",
        "a c\tat",
        "a\tcat",
        "a cat ",
        "\x1b[1ma cat\x1b[0m",
    ],
)
def test_python_api_rejects_invisible_difference(spelling):
    labels = make_labels(spelling)
    for action in (
        lambda: adapt_learner(labels),
        lambda: adapt_learner(["a cat", "b"]).update(FEATURES[2:3], [spelling]),
        lambda: pm.dataset_from_features(FEATURES, labels),
        lambda: pm.dataset_from_arrays(np.zeros((8, 16, 16), np.uint8), labels),
        lambda: FewShotClassifier().fit(FEATURES, labels),
        lambda: FewShotClassifier().fit(FEATURES[:2], ["a cat", "b"]).partial_fit(FEATURES[2:3], [spelling]),
    ):
        with pytest.raises(pm.InputError, match=MESSAGE):
            action()


@pytest.mark.parametrize("spelling", ["a cat\x7f", "a c\u200bat"])
def test_file_readers_reject_invisible_difference(spelling, tmp_path):
    labels = make_labels(spelling)
    write_class_directories(tmp_path / "images", labels, each=1)
    np.savez(tmp_path / "features.npz", features=FEATURES, labels=labels)
    (tmp_path / "features.csv").write_text("label,a\n" + "".join(f"{name},1\n" for name in labels), "utf-8")
    rows = "".join(f"images/{name}/0.png,{name}\n" for name in labels)
    (tmp_path / "list.csv").write_text("file,label\n" + rows, "utf-8")
    for name in ("images", "features.npz", "features.csv", "list.csv"):
        with pytest.raises(pm.InputError, match=MESSAGE):
            pm.load_dataset(path=tmp_path / name)


def test_distinct_and_stored_labels_are_accepted():
    labels = ["\t", "\n", " ", "Aa", "aa", "👨\u200d🔬"]
    assert adapt_learner(labels).classes == tuple(labels)
    stored = ("cat", "cat\r")
    assert encode_labels(stored, None, [2], accepted=stored)[1] == stored
