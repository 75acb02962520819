import pytest
import torch

from ppl_meta import available
from ppl_meta.acceleration.execution import Execution
from ppl_meta.testing.cases import create_selftest_cases, select_cases
from ppl_meta.training.step import TrainingStep
from tests.dispatch_modes import MixedDevices
from tests.helpers import CPU

CASES, META = create_selftest_cases(CPU), torch.device("meta")


def test_default_cases_are_a_subset_only_on_gpu():
    gpu = torch.device("cuda")
    assert set(available()["methods"]) <= select_cases(CPU, (), False).keys()
    assert CASES.keys() < select_cases(gpu, (), True).keys()
    assert len(select_cases(gpu, (), False)) <= 8
    assert list(select_cases(gpu, ["dkt", "imp", "dkt"], False)) == ["dkt", "imp"]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.is_streamed])
def test_case_has_no_host_synchronization_or_host_tensors(name):
    learner, training = CASES[name].build_learner(META, "eager")
    step = TrainingStep(learner, CASES[name].create_sampler(learner, training, True), training, Execution())
    with MixedDevices() as mixed:
        step._accumulate_gradients()
        step._apply_update()
    assert step.latest_loss_and_gradient[1].is_meta and not mixed.found
