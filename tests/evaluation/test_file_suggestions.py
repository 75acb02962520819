"""`suggest_files` and the `suggest` command."""

import json

import numpy as np
import pytest

import ppl_meta as pm
from tests.helpers import get_cli_error, invoke_cli, write_class_directories


def test_command_selects_the_images_of_suggest_labels(small_model, tmp_path):
    model_name, batch_sizes = small_model
    support = write_class_directories(tmp_path / "support", ["a", "b", "c"], each=1)
    pool = write_class_directories(tmp_path / "pool", ["a", "b", "c"], each=4)
    paths = sorted(pool.rglob("*.png"))
    (pool / "a" / "0-damaged.png").write_text("not an image")
    posterior = pm.adapt_to_files(pm.EmpiricalBayes(pm.Pretrained(model_name)), support)
    expected = [str(paths[index]) for index in pm.suggest_labels(posterior, paths, 4)]
    assert len(expected) == 4 and not any(path.endswith("0.png") for path in expected)
    for is_cached in (False, True):
        batch_sizes.clear()
        result = invoke_cli(
            "suggest", "--encoder", model_name, "--support", support, pool, "--count", 4, "--json"
        )
        assert [row["file"] for row in json.loads(result.stdout)] == expected
        assert result.exit_code == 0 and "0-damaged.png" in result.stderr
        assert (len(paths) + 1 not in batch_sizes) == is_cached


def test_feature_rows_are_named_by_file_and_index(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(30, 20)).astype(np.float32)
    posterior = pm.EmpiricalBayes(pm.Features()).adapt(vectors[:2], ["a", "b"])
    np.save(path := tmp_path / "pool.npy", vectors)
    predictions = pm.predict_files(posterior, path)
    rows = pm.suggest_files(posterior, path, 3)
    for row, index in zip(rows, pm.suggest_labels(posterior, vectors, 3), strict=True):
        assert row["file"] == f"{path}[{index}]"
        assert row["probabilities"] == pytest.approx(predictions[index]["probabilities"], abs=1e-5)


def test_pool_with_no_readable_image_is_an_error(small_model, tmp_path):
    support = write_class_directories(tmp_path / "support", ["a", "b"], each=1)
    (path := tmp_path / "damaged.png").write_text("not an image")
    arguments = "suggest", "--encoder", small_model[0], "--support", support
    assert "1 image cannot be read" in get_cli_error(*arguments, path)
    assert "Name the unlabelled images" in get_cli_error(*arguments)
