"""The removal of redundant operations from a trace."""

from collections import Counter

import torch

from ppl_meta.acceleration.traced_execution import TracedExecution
from ppl_meta.utils.random import fork_seeded_rng
from tests.helpers import CPU


def count_recorded_operations(function, values):
    """Assert that the recording of `function` matches it on `values`. Return the count of each operator."""
    execution = TracedExecution()
    execution(function)(torch.ones_like(values))
    results = []
    for callee in (execution(function), function):
        with fork_seeded_rng(0, CPU):
            results.append(callee(values))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    ((recording, _),) = execution.recordings.values()
    return Counter(name.split(".")[1] for name, *_ in recording.stages[0].graph.operations)


def test_repeated_operations_and_inverse_views_are_removed():
    def add_sines(values):
        return values.sin() + values.T.T.view(-1).view(3, 3).sin() + values.T.sin()

    counts = count_recorded_operations(add_sines, torch.arange(9.0).view(3, 3))
    assert (counts["sin"], counts["permute"], counts["view"]) == (2, 1, 0)


def test_random_draws_offsets_and_scalar_types_stay_distinct():
    def compute_similar_values(values):
        noise = torch.rand(3) - torch.rand(3)
        return noise, values[0].view(3) - values[1].view(3), values * 1, values * 1.0

    counts = count_recorded_operations(compute_similar_values, torch.arange(9).view(3, 3))
    assert (counts["rand"], counts["mul"]) == (2, 2)
