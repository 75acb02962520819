"""The learners with a point-estimate classifier."""

import pytest
import torch

import ppl_meta as pm
from tests.helpers import clone_state, create_toy_split, invoke_cli
from tests.learners.helpers import SMALL_RESNET_OPTIONS, build_base_learner


@pytest.mark.parametrize("method", ["mtl", "e3bm-sib"])
def test_transfer_updates_only_trainable_weights_and_resumes_exactly(method, pretrained_run, tmp_path):
    options = (
        "--method",
        method,
        *SMALL_RESNET_OPTIONS,
        "--inner-steps",
        2,
        "--queries",
        2,
        "--init",
        pretrained_run,
    )
    invoke_cli("train", *options, "--iterations", 4, "--out", tmp_path / "uninterrupted")
    invoke_cli("train", *options, "--iterations", 2, "--out", tmp_path / "resumed")
    invoke_cli("train", "--resume", "--iterations", 4, "--device", "cpu", "--out", tmp_path / "resumed")
    assert (tmp_path / "uninterrupted" / "last.safetensors").read_bytes() == (
        tmp_path / "resumed" / "last.safetensors"
    ).read_bytes()

    before, learner = (
        clone_state(pm.load_run(pretrained_run).learner.backbone),
        pm.load_run(tmp_path / "uninterrupted").learner,
    )
    changed = {
        name for name, value in clone_state(learner.backbone).items() if not torch.equal(value, before[name])
    }
    norms = {name for name, value in learner.backbone.named_parameters() if value.dim() == 1}
    assert changed == (norms | {"running_moments"} if method == "mtl" else set())
    assert (
        all((scale != 1).any() for scale in learner.scales.values())
        if method == "mtl"
        else learner.head.scale != 10
    )


def test_fixed_classifier_raises_on_other_ways():
    with pytest.raises(pm.InputError, match="built for 3 classes, not 4"):
        pm.evaluate(build_base_learner("maml"), create_toy_split(), 2, ways=4)
