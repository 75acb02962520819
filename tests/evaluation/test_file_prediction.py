"""Prediction from files, and saved posteriors."""

import csv
import io
import json
import shutil

import pytest
import torch
from PIL import Image

import ppl_meta as pm
from tests.helpers import (
    TINY_CLI_OPTIONS,
    TOY_IMAGE_SHAPE,
    assert_identical,
    build_float64_learner,
    create_tiny_learner,
    get_cli_error,
    invoke_cli,
    sample_toy_episode,
    write_class_directories,
)

CLASSES = ["=cmd|' x'!A1", "café au lait", "plain"]
USER_PRIOR_SOURCE = """
from ppl_meta import StandardNormalPrior

class Wide(StandardNormalPrior):
    def __init__(self, scale: float = 3.0):
        super().__init__(scale)
"""


@pytest.fixture
def image_directories(tmp_path):
    """Return a support directory with 1, 2 and 3 images per class, and one with a query per class."""
    support = write_class_directories(tmp_path / "support", CLASSES)
    (tmp_path / "queries").mkdir()
    for index, name in enumerate(CLASSES):
        (support / name / "3.png").rename(tmp_path / "queries" / f"{index}.PNG")
        for unused_index in range(index + 1, 3):
            (support / name / f"{unused_index}.png").unlink()
    return support, tmp_path / "queries"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("predict") / "run"
    invoke_cli("train", *TINY_CLI_OPTIONS, "--iterations", 1, "--out", directory)
    return directory


def run_predict(*args):
    return json.loads(invoke_cli("predict", *args, "--json").stdout)


def test_pretrained_encoder_classifies_without_training(image_directories, small_model, tmp_path):
    (support, queries), (model, _) = image_directories, small_model
    ood_image = write_class_directories(tmp_path / "others", ["unrelated"], each=1) / "unrelated" / "0.png"
    *in_distribution_rows, ood_row = run_predict("--encoder", model, "--support", support, queries, ood_image)
    assert [row["label"] for row in in_distribution_rows] == CLASSES
    assert (
        in_distribution_rows[1]["file"] == str(queries / "1.PNG")
        and list(in_distribution_rows[1]["probabilities"]) == CLASSES
    )
    assert sum(ood_row["probabilities"].values()) == pytest.approx(1)
    assert ood_row["novelty"] > 0.5 > max(row["novelty"] for row in in_distribution_rows)
    (single_row,) = run_predict("--encoder", model, "--support", support, ood_image)
    assert single_row["probabilities"] == pytest.approx(ood_row["probabilities"], rel=1e-2)


def test_predict_reports_when_the_two_covariance_model_replaces_a_published_rule(
    image_directories, run, tmp_path, caplog
):
    unequal, queries = image_directories
    for support, expected in (
        (write_class_directories(tmp_path / "equal", CLASSES), "method"),
        (unequal, "two-covariance"),
    ):
        rows = run_predict(run, "--support", support, queries)
        assert {row["classifier"] for row in rows} == {expected}
        assert ("in place of the method's published rule" in caplog.text) == (expected != "method")


def test_support_features_are_cached_until_a_file_changes(image_directories, small_model):
    (support, queries), (model, batches) = image_directories, small_model

    def count_encoded_images():
        batches.clear()
        run_predict("--encoder", model, "--support", support, queries / "0.PNG")
        return sum(batches) - 1  # building the learner encodes one blank image

    assert [count_encoded_images(), count_encoded_images()] == [7, 1]
    Image.new("RGB", (9, 9)).save(support / "plain" / "0.png")
    assert count_encoded_images() == 7


def test_csv_and_table_escape_class_names(image_directories, small_model):
    command = "predict", "--encoder", small_model[0], "--support", *image_directories
    header, *rows = csv.reader(io.StringIO(invoke_cli(*command, "--csv").stdout))
    assert header == ["file", "label", "novelty", *(f"p({name})" for name in CLASSES)]
    assert [row[1] for row in rows] == ["'" + CLASSES[0], *CLASSES[1:]]
    assert CLASSES[1] in invoke_cli(*command).stdout.splitlines()[2]


@pytest.mark.parametrize("source", ["run", "encoder"])
def test_saved_posterior_is_self_contained(source, image_directories, run, small_model, tmp_path):
    (support, queries), posterior_path = image_directories, tmp_path / "kept.safetensors"
    origin = [shutil.copytree(run, tmp_path / "run")] if source == "run" else ["--encoder", small_model[0]]
    expected = run_predict(*origin, "--support", support, "--save", posterior_path, queries)
    for directory in (support, tmp_path / "run"):
        shutil.rmtree(directory, ignore_errors=True)
    assert run_predict("--posterior", posterior_path, queries) == expected
    assert (expected[0]["novelty"] is None) == (source == "run")


@pytest.mark.parametrize(
    "parts",
    [
        {"normalisation": "query", "prior": pm.SupportPrior(held=True)},
        {"prior": pm.HierarchicalPrior(), "guide": pm.SemiAmortizedGuide(), "likelihood": pm.Sampled()},
    ],
)
def test_posterior_round_trip_is_exact(parts, tmp_path):
    episode = sample_toy_episode()
    posterior = build_float64_learner(**parts).adapt(episode.support.images, [[5, 5, 7, 7, 9, 9]] * 2, seed=3)
    pm.save_posterior(posterior, tmp_path / "kept")
    loaded = pm.load_posterior(tmp_path / "kept", device="cpu")
    assert loaded.classes == (5, 7, 9)
    assert_identical(loaded.predict(episode.query), posterior.predict(episode.query))


def test_saved_posterior_with_user_code_requires_trust_code(image_directories, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts.py").write_text(USER_PRIOR_SOURCE)
    invoke_cli("train", *TINY_CLI_OPTIONS, "--prior", "parts.py:Wide", "--iterations", 1, "--out", "run")
    expected = run_predict(
        "run", "--trust-code", "--support", image_directories[0], "--save", "kept", image_directories[1]
    )
    shutil.rmtree("run")
    (tmp_path / "parts.py").unlink()
    assert "--trust-code" in get_cli_error("predict", "--posterior", "kept", image_directories[1])
    assert run_predict("--posterior", "kept", "--trust-code", image_directories[1]) == expected


def test_invalid_arguments_report_the_cause_and_overwrite_nothing(image_directories, run):
    support, queries = image_directories
    before = (queries / "0.PNG").read_bytes()
    assert "will not be overwritten" in get_cli_error(
        "predict", run, "--support", support, "--save", queries / "0.PNG"
    )
    assert (queries / "0.PNG").read_bytes() == before
    assert "is not a run directory" in get_cli_error("predict", "--support", support, queries)
    assert "Name the images" in get_cli_error("predict", run, "--support", support)
    assert "absent.png does not exist" in get_cli_error("predict", run, "--support", support, "absent.png")
    assert "not in a class directory" in get_cli_error("predict", run, "--support", queries, queries)
    assert "names no pretrained model" in get_cli_error(
        "predict", "--encoder", "conv4", "--support", support, queries
    )
    assert "damaged" in get_cli_error("predict", "--posterior", queries / "0.PNG", queries)
    for index in range(260):  # more than one batch
        shutil.copy(queries / "0.PNG", support / "plain" / f"copy {index}.png")
    for name in ("a.jpg", "z.jpg"):
        (support / "plain" / name).write_text("not an image")
    message = get_cli_error("predict", run, "--support", support, queries)
    assert "a.jpg" in message and "z.jpg" in message


def test_unreadable_query_gets_an_error_row(image_directories, small_model):
    support, queries = image_directories
    command = "predict", "--encoder", small_model[0], "--support", support
    clean = run_predict(*command[1:], queries)
    (queries / "0 cut.png").write_bytes((queries / "0.PNG").read_bytes()[:99])
    result = invoke_cli(*command, queries, "absent.png", "--json")
    truncated, *others, absent = json.loads(result.stdout)
    assert result.exit_code == 1 and "0 cut.png" in result.stderr and others == clean
    assert (
        truncated["label"] is None
        and "truncated" in truncated["error"]
        and "does not exist" in absent["error"]
    )
    rows = list(csv.DictReader(io.StringIO(invoke_cli(*command, queries, "--csv").stdout)))
    assert [(bool(row["error"]), bool(row["p(plain)"])) for row in rows] == [(1, 0), *[(0, 1)] * 3]
    assert "truncated" in invoke_cli(*command, queries / "0 cut.png").stdout


def test_images_are_detected_by_content_and_skipped_files_are_logged(image_directories, small_model):
    support, queries = image_directories
    (queries / "0.PNG").rename(queries / "0")
    (queries / "1.PNG").rename(queries / "1.jpg_large")
    (queries / "logo.svg").write_text("<svg/>")
    result = invoke_cli("predict", "--encoder", small_model[0], "--support", support, queries, "--json")
    assert [row["label"] for row in json.loads(result.stdout)] == CLASSES
    assert result.exit_code == 0 and "logo.svg" in result.stderr


def test_label_conflict_is_logged_on_cache_miss_and_hit(image_directories, small_model):
    support, queries = image_directories
    shutil.copy(support / "plain" / "0.png", support / CLASSES[1] / "stray.png")
    for _ in range(2):  # the second time, the features come from the cache
        assert (
            "stray.png"
            in invoke_cli("predict", "--encoder", small_model[0], "--support", support, queries).stderr
        )


@pytest.mark.parametrize("size", [(96, 32), (32, 320)])
def test_elongated_images_are_not_center_cropped(size, small_model, tmp_path):
    for directory, intensity in (("support/{}", 255), ("queries", 230)):
        for name, color in (("blue", (0, 0, intensity)), ("red", (intensity, 0, 0))):
            image = Image.new("RGB", size, "grey")
            image.paste(color, (0, 0, 16, 16))
            (tmp_path / directory.format(name)).mkdir(parents=True, exist_ok=True)
            image.save(tmp_path / directory.format(name) / f"{name}.png")
    rows = run_predict("--encoder", small_model[0], "--support", tmp_path / "support", tmp_path / "queries")
    assert [row["label"] for row in rows] == ["blue", "red"]


def test_chunked_support_encoding_gives_the_same_posterior(monkeypatch):
    learner, episode, labels = build_float64_learner(), sample_toy_episode(), [0, 0, 1, 1, 2, 2]
    expected = learner.adapt(episode.support.images[0], labels).predict(episode.query[0])
    monkeypatch.setattr("ppl_meta.utils.memory._MAX_SUPPORT_PIXELS", {"cpu": 4 * 16 * 16})
    torch.testing.assert_close(
        learner.adapt(episode.support.images[0], labels).predict(episode.query[0]), expected
    )


def test_predict_supports_1000_classes():
    images = torch.rand(1000, *TOY_IMAGE_SHAPE, generator=torch.Generator().manual_seed(0))
    assert create_tiny_learner().adapt(images, range(1000)).predict(images[:40]).shape == (40, 1000)
