"""`Mtl` with the published encoders."""

import pytest
import torch

import ppl_meta as pm
from ppl_meta.acceleration.execution import Execution
from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.training.step import compute_meta_gradient
from tests.helpers import sample_toy_episode
from tests.learners.helpers import build_base_learner, count_elements, create_active_hyperprior


@pytest.mark.parametrize(
    ("encoder", "total", "trainable_count"),
    [
        (pm.NarrowConv4, 28_896, None),
        (pm.ResNet12, 12_424_320, 1_625_728),
        (pm.ResNet25, 36_579_360, 4_321_440),
        (pm.WideResNet, 36_472_784, None),
    ],
)
def test_encoders_have_published_parameter_counts(encoder, total, trainable_count):
    learner = pm.Mtl(encoder()).build((3, 16, 16))
    assert count_elements(learner.backbone.parameters()) == total
    assert trainable_count in (
        None,
        count_elements(weight for weight in learner.parameters() if weight.requires_grad),
    )


def test_resnet_traces_with_bfloat16_convolutions():
    learner, episode = (
        build_base_learner("mtl", create_active_hyperprior(), 2, pm.ResNet12(40)).float(),
        sample_toy_episode(dtype=torch.float32),
    )
    execution = TracedExecution(torch.bfloat16)
    bfloat16_result, float32_result = (
        compute_meta_gradient(learner, episode, source)[0] for source in (execution, Execution())
    )
    assert execution.is_fully_traced and bfloat16_result.log_probs.dtype == torch.float32
    assert bfloat16_result.loss != float32_result.loss and float(bfloat16_result.loss) == pytest.approx(
        float(float32_result.loss), abs=0.05
    )
