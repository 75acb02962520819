"""Discrete latents of a task, a class and an image are marginalised exactly."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppl_meta as pm
from ppl_meta.diagnostics.frozen_tasks import FrozenTasks
from tests.helpers import build_vector_learner
from tests.inference.helpers import create_task, nested_discrete_model


def class_mean_guide(support):
    with pyro.plate("tasks", support.tasks, dim=-3), pyro.plate("classes", support.ways, dim=-2):
        pyro.sample("z", dist.Delta(support.class_mean(support.loc)[:, :, None], event_dim=1))


def test_nested_discrete_latents_are_marginalized():
    images, labels, queries = create_task()
    posterior = build_vector_learner(3, program=pm.PyroPair(nested_discrete_model, class_mean_guide)).adapt(
        images, labels
    )
    tasks = FrozenTasks.of(posterior)
    pyro_elbo = pyro.infer.TraceEnum_ELBO(max_plate_nesting=3)
    log_joint = -pyro_elbo.loss(
        pyro.infer.config_enumerate(nested_discrete_model), class_mean_guide, tasks.support
    )
    assert float(tasks.log_ratios(1, 0)) == pytest.approx(log_joint)

    classes = [images[torch.tensor(labels) == c].numpy() for c in range(3)]

    def compute_joint(extra=(), query_class=None):
        def compute_class_joint(c, is_wide, component):
            z, points = classes[c].mean(0), [*classes[c], *(extra if c == query_class else ())]
            scale = (1 + is_wide) * (1 + component / 2)
            densities = [
                0.8 * stats.norm(z, scale).pdf(x).prod() + 0.2 * stats.norm(z, 3 * scale).pdf(x).prod()
                for x in points
            ]
            return (component + 1) / 6 * stats.norm(component - 1).pdf(z).prod() * np.prod(densities)

        return sum(
            probability
            * np.prod(
                [sum(compute_class_joint(c, is_wide, component) for component in range(3)) for c in range(3)]
            )
            for is_wide, probability in enumerate([0.7, 0.3])
        )

    assert np.log(compute_joint()) == pytest.approx(log_joint)
    expected = np.array([[compute_joint([x], c) for c in range(3)] for x in queries[:2].numpy()])
    np.testing.assert_allclose(posterior.predict(queries[:2]), expected / expected.sum(1, keepdims=True))


def test_oversized_enumeration_raises_before_allocation():
    with pytest.raises(pm.InputError, match="Use fewer classes"):
        build_vector_learner(64, likelihood=pm.Mislabelled()).adapt(
            torch.randn(1000, 64), range(1000)
        ).predict(torch.ones(1, 64))
