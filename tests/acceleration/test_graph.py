"""Serialised graphs."""

import pytest
import torch

from ppl_meta.acceleration.graph import SerializedGraph
from ppl_meta.acceleration.traced_execution import TracedExecution


def test_decomposed_small_matmuls_match_eager():
    def compute_products(a, b):
        return torch.addmm(b[0, 0], a[0], b[0]), a[0] @ b[1], a @ b

    a, b, execution = torch.randn(2, 3, 4), torch.randn(2, 4, 5), TracedExecution()
    execution(compute_products)(a.to("meta"), b.to("meta"))
    ((recording, _),) = execution.recordings.values()
    module = recording.stages[0].graph.to_graph_module(for_fusion=True)
    assert "mm" not in module.code
    torch.testing.assert_close(module(a, b), compute_products(a, b))


@pytest.mark.parametrize(
    "operation", [["os.system.default", [], {}], ["aten.neg.default", [], {"a=print(),b": 1}]]
)
def test_serialized_graph_rejects_non_operators(operation):
    with pytest.raises((AttributeError, ValueError)):
        SerializedGraph([], [operation], [], []).to_graph_module()
