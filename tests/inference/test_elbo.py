"""Each site contributes to the right term of the ELBO."""

import pyro
import pytest
import torch
from pyro import poutine

import ppl_meta as pm
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from ppl_meta.inference.traces import estimate_elbo_terms
from tests.helpers import build_vector_learner
from tests.inference.helpers import create_task, exact_guide, image_plate_model


@pytest.mark.parametrize("role", ["likelihood", "prior"])
def test_factor_role_is_independent_of_site_order(role):
    def compute_terms(is_factor_first):
        def add_factor(support):
            with (
                pyro.plate("all", support.tasks, dim=-2),
                pm.as_prior() if role == "prior" else poutine.scale(scale=1),
            ):
                pyro.factor("extra", support.loc.new_full((), -7.0))

        def model(support):
            for part in (
                [add_factor, image_plate_model]
                if is_factor_first
                else [image_plate_model]
                if is_factor_first is None
                else [image_plate_model, add_factor]
            ):
                part(support)

        tasks = FrozenTasks.of(
            build_vector_learner(3, program=pm.PyroPair(model, exact_guide)).adapt(*create_task()[:2])
        )
        return torch.stack(
            tasks.running(lambda: estimate_elbo_terms(tasks.program, tasks.support, tasks.keys, 2, True))[:2]
        )

    change = torch.tensor([-7.0, 0] if role == "likelihood" else [0, 7.0]).double()[:, None, None]
    for is_factor_first in (True, False):
        torch.testing.assert_close(compute_terms(is_factor_first), compute_terms(None) + change)
