"""ONNX export, checked against `predict` in onnxruntime."""

import json
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image

import ppl_meta as pm
from ppl_meta.evaluation import onnx_export
from tests.helpers import (
    TOY_IMAGE_SHAPE,
    create_generator,
    create_tiny_learner,
    create_toy_split,
    get_cli_error,
    invoke_cli,
    write_class_directories,
)
from tests.stored_formats import load_posterior, read_format_2_tasks, unpack_archive


def assert_matches_predict(path, posterior, inputs):
    """Assert that the model at `path` matches `posterior` at several batch sizes, and return its metadata."""
    session = onnxruntime.InferenceSession(path)
    input_name = session.get_inputs()[0].name
    expected = [output for output in posterior.predict_with_novelty(inputs) if output is not None]
    assert [output.name for output in session.get_outputs()] == ["probabilities", "novelty"][: len(expected)]
    assert expected[0].std(0).max() > 1e-3, "the probabilities do not depend on the inputs"
    for batch_size in (1, 2, 3, len(inputs)):
        for actual, reference in zip(
            session.run(None, {input_name: inputs[:batch_size].numpy()}), expected, strict=True
        ):
            np.testing.assert_allclose(actual, reference[:batch_size], rtol=0, atol=1e-4)
    return {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}


@pytest.fixture
def table_posterior():
    table = pd.DataFrame(torch.randn(6, 3, generator=create_generator(0)).numpy(), columns=["a", "b", "é"])
    return pm.EmpiricalBayes(pm.Features()).adapt(table, ["x", "x", "x", "y", "y", 'z "1"'])


@pytest.mark.slow
def test_export_command_matches_predict(table_posterior, tmp_path):
    pm.save_posterior(table_posterior, tmp_path / "posterior")
    path = tmp_path / "new" / "model.onnx"
    assert invoke_cli("export", tmp_path / "posterior", "--out", path).exit_code == 0
    metadata = assert_matches_predict(
        path, table_posterior, torch.randn(300, 3, generator=create_generator(1))
    )
    assert metadata == {"classes": ["x", "y", 'z "1"'], "preprocessing": {"feature_names": ["a", "b", "é"]}}
    assert b".py" not in path.read_bytes()


@pytest.mark.slow
def test_feature_origin_is_subtracted_in_float64(tmp_path):
    learner = pm.EmpiricalBayes(pm.Features())
    learner.framing = pm.Framing.of_features(3, origin=(1e9, 0.0, 0.0))
    vectors = torch.randn(20, 3, generator=create_generator(0)).double() + torch.tensor([1e9, 0, 0])
    posterior = learner.adapt(vectors[:6], [0, 0, 0, 1, 1, 1])
    pm.export_onnx(posterior, tmp_path / "model.onnx")
    assert_matches_predict(tmp_path / "model.onnx", posterior, vectors)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "task_name"),
    [("abpml", "equal"), ("abpml", "unequal"), ("e3bm-abpml", "equal"), ("features-default", "unequal")],
)
def test_stored_posterior_matches_predict(method, task_name, tmp_path):
    directory = unpack_archive(2, tmp_path) / method
    posterior, queries = (
        load_posterior(directory, task_name),
        read_format_2_tasks(directory)[task_name]["queries"],
    )
    pm.export_onnx(posterior, tmp_path / "model.onnx")
    inputs = queries if queries.dim() == 2 else posterior.batched(queries)[0]
    assert_matches_predict(tmp_path / "model.onnx", posterior, inputs)


@pytest.mark.slow
def test_averaged_views_match_predict(tmp_path):
    images = create_toy_split().images(slice(None))
    learner = create_tiny_learner(
        prior=pm.TwoCovariancePrior(), inner=pm.InnerLoop(0), mirror_average=True, shift_average=2
    )
    posterior = learner.adapt(images[:24:4], [0, 0, 1, 1, 2, 2])
    pm.export_onnx(posterior, tmp_path / "model.onnx")
    assert_matches_predict(tmp_path / "model.onnx", posterior, images)


@pytest.mark.slow
def test_metadata_reproduces_preprocessing(small_model, tmp_path):
    directory = write_class_directories(tmp_path / "images", ["a", "b", "c"], size=32)
    posterior = pm.adapt_to_files(pm.EmpiricalBayes(pm.Pretrained(small_model[0])), directory)
    pm.export_onnx(posterior, tmp_path / "model.onnx")
    paths = sorted(write_class_directories(tmp_path / "queries", ["d", "e"], size=32).rglob("*.png"))
    steps = assert_matches_predict(tmp_path / "model.onnx", posterior, posterior.batched(paths)[0])[
        "preprocessing"
    ]
    assert (steps["layout"], steps["range"], steps["center_crop"]) == ("NCHW", [0, 1], steps["resize"])
    resampling = Image.Resampling[steps["interpolation"].upper()]
    pixels = [
        Image.open(path).convert(steps["color"]).resize([steps["resize"]] * 2, resampling) for path in paths
    ]
    actual = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 255
    torch.testing.assert_close(actual, posterior.batched(paths)[0])


@pytest.mark.slow
def test_wrong_conversion_is_not_written(table_posterior, tmp_path, monkeypatch):
    forward = onnx_export._PosteriorModule.forward
    monkeypatch.setattr(
        onnx_export._PosteriorModule, "forward", lambda self, inputs: forward(self, inputs + 1)
    )
    with pytest.raises(pm.IncompatibleError, match="differs from `predict`"):
        pm.export_onnx(table_posterior, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("create_parts", "reason"),
    [
        (lambda: {"likelihood": pm.StudentT()}, "no closed form"),
        (lambda: {"normalisation": "query"}, "transductive"),
    ],
)
def test_posterior_without_closed_form_is_refused(create_parts, reason, tmp_path):
    learner = create_tiny_learner(inner=pm.InnerLoop(0), **create_parts())
    posterior = learner.adapt(torch.rand(2, *TOY_IMAGE_SHAPE, generator=create_generator(0)), [0, 1])
    with pytest.raises(pm.IncompatibleError, match=reason):
        pm.export_onnx(posterior, tmp_path / "model.onnx")


def test_batch_of_tasks_is_refused(tmp_path):
    posterior = pm.EmpiricalBayes(pm.Features()).adapt(torch.eye(4).view(2, 2, 4, 1, 1), [[0, 1], [0, 1]])
    with pytest.raises(pm.InputError, match="batch of 2 tasks"):
        pm.export_onnx(posterior, tmp_path / "model.onnx")


def test_posterior_file_is_not_overwritten(table_posterior, tmp_path):
    pm.save_posterior(table_posterior, path := tmp_path / "mine.posterior")
    assert "will not be overwritten" in get_cli_error("export", path, "--out", path)
    assert pm.load_posterior(path).classes == table_posterior.classes


def test_missing_package_names_the_extra(table_posterior, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(pm.InputError, match=r"needs onnxscript\. .*\[onnx\] extra"):
        pm.export_onnx(table_posterior, tmp_path / "model.onnx")
