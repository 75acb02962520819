"""Record the operators that a function runs.

PyTorch's `make_fx` does the same, but builds a fake tensor for every result, and takes several times as long.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakTensorKeyDictionary

from ppl_meta.acceleration.graph import TensorLayout, UntraceableError
from ppl_meta.utils.torch_private import create_dispatch_mode

aten = torch.ops.aten
_INDEXING_OPS = aten.index.Tensor, aten.index_put_.default, aten.index_put.default
_FILL_VALUES_BY_OP = {
    **dict.fromkeys([aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default], 0),
    **dict.fromkeys([aten.ones.default, aten.ones_like.default, aten.new_ones.default], 1),
    **dict.fromkeys([aten.scalar_tensor.default, aten.full_like.default, aten.new_full.default]),
}
"""The fill value of each operator, or None if it is the last argument."""


class FunctionTrace(NamedTuple):
    graph: fx.Graph
    """Each tensor's node has its layout in `meta["layout"]`."""
    constants: dict[fx.Node, Tensor]
    """The tensors that the function captured, rather than received as inputs."""
    has_mutation: bool


class _GraphRecorder:
    def __init__(self) -> None:
        self.graph, self.nodes_by_tensor, self.has_mutation = fx.Graph(), WeakTensorKeyDictionary(), False
        self.constants: dict[fx.Node, Tensor] = {}
        self.literal_nodes: set[fx.Node] = set()  # computed from Python literals alone

    def register_value(self, value: Any, node: fx.Node) -> None:
        if isinstance(value, Tensor):
            self.nodes_by_tensor[value], node.meta["layout"] = node, TensorLayout.from_tensor(value)
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                self.register_value(item, self.graph.call_function(operator.getitem, (node, index)))

    def get_or_create_node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in self.nodes_by_tensor:
            self.register_value(value, node := self.graph.create_node("get_attr", "constant"))
            self.constants[node] = value
        return self.nodes_by_tensor[value]

    def record_operation(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the operator `func` on `args` and `kwargs`, and add it to the graph."""
        if func is aten.lift_fresh.default:  # `torch.tensor(...)`, whose result the function may change
            func = aten.lift_fresh_copy.default
            self.literal_nodes.add(self.get_or_create_node(args[0]))
        if func in _INDEXING_OPS:
            has_dynamic_shape = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            has_dynamic_shape = torch.Tag.dynamic_output_shape in func.tags
        if has_dynamic_shape:
            raise UntraceableError(f"the shape of {func} depends on the data, as with a boolean index")
        if func in _FILL_VALUES_BY_OP and (result := func(*args, **kwargs)).is_contiguous():
            # As `full` it has no inputs, so it need not be stored on the tape.
            value = args[-1] if _FILL_VALUES_BY_OP[func] is None else _FILL_VALUES_BY_OP[func]
            options = {"dtype": result.dtype, "device": result.device}
            func, args, kwargs = aten.full.default, (list(result.shape), value), options
        node = self.graph.call_function(func, *fx.node.map_aggregate((args, kwargs), self.get_or_create_node))
        if torch.Tag.nondeterministic_seeded not in func.tags and self.literal_nodes.issuperset(
            node.all_input_nodes
        ):
            self.literal_nodes.add(node)
        elif torch.Tag.data_dependent_output in func.tags:
            raise UntraceableError("it reads a tensor's value on the host, as .item() and `if` do")
        self.has_mutation |= func._schema.is_mutable
        self.register_value(result := func(*args, **kwargs), node)
        return result


def _record_operations(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> FunctionTrace:
    recorder = _GraphRecorder()
    for value in inputs:
        recorder.register_value(value, recorder.graph.placeholder("input"))
    with create_dispatch_mode(recorder.record_operation):
        outputs = function(*inputs)
    recorder.graph.output([recorder.get_or_create_node(output) for output in outputs])
    return FunctionTrace(recorder.graph, recorder.constants, recorder.has_mutation)


def trace_function(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> FunctionTrace:
    """Return the trace of `function(*inputs)`, functionalised so that data flow defines its order."""
    trace = _record_operations(function, inputs)
    if not trace.has_mutation:
        return trace

    def replay(*values: Tensor) -> list[Tensor]:
        environment = (
            dict(zip(trace.graph.find_nodes(op="placeholder"), values, strict=True)) | trace.constants
        )
        return fx.Interpreter(torch.nn.Module(), graph=trace.graph).run(
            initial_env=environment, enable_io_processing=False
        )

    with torch.no_grad():
        return _record_operations(torch.func.functionalize(replay), inputs)
