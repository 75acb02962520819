"""End-to-end runs of the methods with an inner loop."""

import json

import pytest

import ppl_meta as pm
from tests.helpers import invoke_cli, write_class_directories
from tests.learners.helpers import SMALL_RESNET_OPTIONS


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        name
        for name in pm.available()["methods"]
        if name.endswith(("maml", "ensemble", "mtl", "sib", "-abpml", "imprinting")) and name != "bmaml"
    ],
)
def test_cli_trains_evaluates_predicts_and_diagnoses(method, pretrained_run, tmp_path):
    encoder = (
        (*SMALL_RESNET_OPTIONS, "--init", pretrained_run)
        if method.endswith(("mtl", "sib", "imprinting"))
        else (*SMALL_RESNET_OPTIONS[:6], "--set", "encoder.width=4")
    )
    run, support_directory = (
        tmp_path / "run",
        write_class_directories(tmp_path / "photos", list("abcde"), each=1),
    )
    options = "--iterations", 2, "--inner-steps", 2, "--tasks", 2, "--queries", 2
    assert invoke_cli("train", "--method", method, *encoder, *options, "--out", run).exit_code == 0
    evaluation = json.loads(invoke_cli("evaluate", run, "--episodes", 2, "--json").stdout)
    assert evaluation["transductive"] == method.endswith("sib")
    assert (
        len(
            json.loads(
                invoke_cli("predict", run, "--support", support_directory, support_directory, "--json").stdout
            )
        )
        == 5
    )
    assert invoke_cli("diagnose", run, "--episodes", 4, "--queries", 2, "--nuts-draws", 10).exit_code == 0
    assert ("The hyperprior" in (run / "report.html").read_text()) == method.startswith("e3bm")
    assert (run / "posterior.nc").exists()
