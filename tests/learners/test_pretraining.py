"""Pretraining from the command line."""

import pytest

import ppl_meta as pm
from tests.helpers import disable_optimizer, get_cli_error, invoke_cli
from tests.learners.helpers import SMALL_RESNET_OPTIONS


def test_pretraining_outperforms_the_untrained_encoder(pretrained_run, tmp_path):
    with disable_optimizer():
        invoke_cli(
            "pretrain", *SMALL_RESNET_OPTIONS, "--iterations", 4, "--set", "tasks=8", "--out", tmp_path
        )
    before, after = (
        pm.evaluate(run.learner, run.dataset.test, 50) for run in map(pm.load_run, (tmp_path, pretrained_run))
    )
    assert after.accuracy > before.accuracy + 0.05 and after.shape.ways == 5


@pytest.mark.parametrize("method", ["mtl", "sib"])
def test_missing_pretraining_error_suggests_the_command(method, tmp_path):
    message = get_cli_error("train", "--method", method, *SMALL_RESNET_OPTIONS, "--out", tmp_path / "run")
    assert (
        "ppl-meta pretrain --dataset glyphs --encoder resnet12 --out" in message
        and not (tmp_path / "run").exists()
    )
