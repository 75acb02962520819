"""Partition one traced graph into stages that run at different times and pass values through a tape."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from ppl_meta.acceleration.graph import SerializedGraph
from ppl_meta.acceleration.recorder import FunctionTrace

Tape = dict[str, Tensor]

_UNTAGGED_POINTWISE_OPS = (
    "aten._to_copy.default",
    "aten.clone.default",
    "aten.full.default",
    "aten.arange.default",
)


@dataclass
class Stage:
    """A part of a traced graph. Calling it returns its results and the tape for the next stage."""

    graph: SerializedGraph
    input_names: list[str]
    """The names of the tensors that the caller passes to this stage."""
    read_names: list[str]
    write_names: list[str]
    """The names of the graph's extra outputs, which follow the stage's results and go on the tape."""
    live_out_names: set[str]
    """The names that later stages read."""

    def __post_init__(self) -> None:
        self.forward_function: Callable[..., Sequence[Tensor]] = self.graph.to_graph_module().forward

    def has_computation(self) -> bool:
        """Return whether the stage does more than forward its inputs."""
        return any(name != "aten.detach.default" for name, *_ in self.graph.operations)

    def __call__(self, tape: Tape, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tape]:
        tape = tape | dict(zip(self.input_names, inputs, strict=True))
        arguments = zip(self.read_names, self.graph.input_layouts, strict=True)
        values = list(
            self.forward_function(
                *(_ensure_strides(tape[name], layout.strides) for name, layout in arguments)
            )
        )
        result_count = len(values) - len(self.write_names)
        tape.update(zip(self.write_names, values[result_count:], strict=True))
        return values[:result_count], {
            name: value for name, value in tape.items() if name in self.live_out_names
        }


def _ensure_strides(value: Tensor, strides: list[int]) -> Tensor:
    """Return `value` with the recorded `strides`. Fused and unfused stages can differ in their layouts."""
    if all(
        size == 1 or actual == expected
        for size, actual, expected in zip(value.shape, value.stride(), strides, strict=True)
    ):
        return value
    return value.new_empty_strided(value.shape, strides).copy_(value)


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or str(node.target) == "aten._unsafe_view.default"


def _get_node_nbytes(node: fx.Node) -> int:
    return node.meta["layout"].nbytes if "layout" in node.meta else 0


def _find_recomputable_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Return the views in `graph`, and the elementwise results that are larger than their inputs."""
    recomputable: set[fx.Node] = set()
    stored_bytes: dict[fx.Node, int] = {}
    for node in graph.nodes:
        input_bytes = sum(stored_bytes[source] for source in node.all_input_nodes)
        tags = getattr(node.target, "tags", ())
        is_elementwise = torch.Tag.pointwise in tags or str(node.target) in _UNTAGGED_POINTWISE_OPS
        if _is_view(node) or (is_elementwise and input_bytes < _get_node_nbytes(node)):
            recomputable.add(node)
        stored_bytes[node] = input_bytes if node in recomputable else _get_node_nbytes(node)
    return recomputable


def partition_into_stages(
    trace: FunctionTrace, input_counts: Sequence[int], output_counts: Sequence[int]
) -> tuple[list[Stage], Tape]:
    """Partition `trace`, so that stage i has the next `input_counts[i]` inputs and `output_counts[i]`
    outputs.

    Each operation runs in the first stage that needs it. Those that no output needs are dropped.

    Returns:
        The stages, and the initial tape of the tensors that the function captured.
    """
    graph, constants, _ = trace
    order = {node: index for index, node in enumerate(graph.nodes)}
    placeholders = graph.find_nodes(op="placeholder")
    outputs: Any = graph.output_node().args[0]
    recomputable = _find_recomputable_nodes(graph)

    @cache
    def get_tuple_items(node: fx.Node) -> list[fx.Node]:
        """Return the items of the tuple `node`, which its stage extracts because a tape holds tensors."""
        return [user for user in node.users if user.target is operator.getitem and node not in recomputable]

    available = set(constants)
    plans = []
    for inputs, results in zip(
        _split_by_counts(placeholders, input_counts), _split_by_counts(outputs, output_counts), strict=True
    ):
        available.update(inputs)
        computed: set[fx.Node] = set()
        reads: set[fx.Node] = set()
        pending = list(results)
        while pending:
            node = pending.pop()
            if node in available:
                reads.add(node)
            elif node not in computed:
                assert node.op != "placeholder", "a stage needs an input that arrives later"
                computed.add(node)
                pending += node.all_input_nodes + get_tuple_items(node)
        available |= computed - recomputable
        plans.append(
            (inputs, results, *(sorted(nodes, key=order.__getitem__) for nodes in (reads, computed)))
        )

    stages: list[Stage] = []
    live_out: set[fx.Node] = set()
    for inputs, results, read_nodes, body in reversed(plans):
        writes = [node for node in body if node in live_out]
        stage_graph = SerializedGraph.from_fx_nodes(read_nodes, body, results + writes)
        stages.insert(
            0,
            Stage(
                stage_graph,
                _get_node_names(inputs),
                _get_node_names(read_nodes),
                _get_node_names(writes),
                {node.name for node in live_out},
            ),
        )
        live_out.update(read_nodes)
    return stages, {node.name: value for node, value in constants.items() if node in live_out}


def _get_node_names(nodes: Sequence[fx.Node]) -> list[str]:
    return [node.name for node in nodes]


def _split_by_counts(items: Sequence[fx.Node], counts: Sequence[int]) -> list[list[fx.Node]]:
    remaining = iter(items)
    return [[next(remaining) for _ in range(count)] for count in counts]
