"""A graph of PyTorch operators as plain data, which can be hashed, stored and sent to another process."""

import json
import math
import operator
from collections.abc import Collection, Sequence
from importlib import import_module
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, fx

from ppl_meta.utils import torch_private

aten = torch.ops.aten
_MAX_SMALL_MATMUL_SIZE = 2**20  # multiplications
_NAMED_CONSTANT_TYPES = torch.dtype, torch.layout, torch.memory_format


class UntraceableError(Exception):
    """A function cannot be recorded as a static graph."""

    pass


class TensorLayout(NamedTuple):
    shape: list[int]
    strides: list[int]
    dtype: str
    device: str

    @classmethod
    def from_tensor(cls, value: Tensor) -> Self:
        return cls(
            list(value.shape),
            list(value.stride()),
            str(value.dtype).removeprefix("torch."),
            str(value.device),
        )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * getattr(torch, self.dtype).itemsize


class SerializedGraph(NamedTuple):
    input_layouts: list[TensorLayout]
    operations: list[tuple[str, list[Any], dict[str, Any]]]
    """A name and arguments. `{"value": i}` stands for the i-th of the inputs and then the results."""
    output_indices: list[int]
    small_matmul_indices: list[int]
    """The operations that multiply matrices too small to be worth a library call."""

    @classmethod
    def from_fx_nodes(
        cls, inputs: Sequence[fx.Node], body: Sequence[fx.Node], outputs: Sequence[fx.Node]
    ) -> Self:
        """Serialise the nodes `body`, which compute `outputs` from `inputs`."""
        node_indices = {node: index for index, node in enumerate([*inputs, *body])}

        def serialize(argument: Any) -> Any:
            if isinstance(argument, fx.Node):
                return {"value": node_indices[argument]}
            if isinstance(argument, list | tuple):
                return [serialize(item) for item in argument]
            if isinstance(argument, torch.device):
                return {"device": str(argument)}
            if isinstance(argument, _NAMED_CONSTANT_TYPES):
                return {"torch": str(argument).removeprefix("torch.")}
            if argument is None or isinstance(argument, bool | int | float | str):
                return argument
            raise UntraceableError(f"an operation takes a {type(argument).__name__}")

        return cls(
            [node.meta["layout"] for node in inputs],
            [
                (
                    _get_operator_name(node.target),
                    serialize(node.args),
                    {key: serialize(value) for key, value in node.kwargs.items()},
                )
                for node in body
            ],
            [node_indices[node] for node in outputs],
            [index for index, node in enumerate(body) if _is_small_matmul(node)],
        )

    @classmethod
    def from_json_data(cls, data: list[Any]) -> Self:
        """Rebuild a graph from `data`, the parsed result of `to_json`."""
        inputs, *rest = data
        return cls([TensorLayout(*layout) for layout in inputs], *rest)

    def to_json(self) -> str:
        return json.dumps(self)

    def lift_scalars(self, candidates: Collection[float]) -> tuple[Self, list[Tensor]]:
        """Replace each literal factor that is in `candidates` with a scalar input.

        Returns:
            The graph, whose new inputs precede the others, and the values of those inputs.
        """
        factors = {
            index: args[1]
            for index, (name, args, _) in enumerate(self.operations)
            if name == "aten.mul.Tensor" and isinstance(args[1], float) and args[1] in candidates
        }
        if not (factors and self.input_layouts):
            return self, []
        is_double = any(layout.dtype == "float64" for layout in self.input_layouts)
        values = list(dict.fromkeys(factors.values()))
        options: dict[str, Any] = {
            "dtype": torch.float64 if is_double else torch.float32,
            "device": self.input_layouts[0].device,
        }
        scalars = [torch.full((), value, **options) for value in values]

        def shift_references(argument: Any) -> Any:
            match argument:
                case {"value": index}:
                    return {"value": index + len(values)}
                case list():
                    return [shift_references(item) for item in argument]
            return argument

        operations = [
            (name, shift_references(args), {key: shift_references(value) for key, value in kwargs.items()})
            for name, args, kwargs in self.operations
        ]
        for index, factor in factors.items():
            operations[index][1][1] = {"value": values.index(factor)}
        return self._replace(
            input_layouts=[*map(TensorLayout.from_tensor, scalars), *self.input_layouts],
            operations=operations,
            output_indices=[index + len(values) for index in self.output_indices],
        ), scalars

    def to_graph_module(self, for_fusion: bool = False) -> fx.GraphModule:
        """Return an executable module. `for_fusion` rewrites small matmuls as sums, which a GPU can fuse."""
        graph = fx.Graph()
        values = [graph.placeholder(f"in_{index}") for index in range(len(self.input_layouts))]

        def deserialize(argument: Any) -> Any:
            match argument:
                case {"value": index}:
                    return values[index]
                case {"device": name}:
                    return torch.device(name)
                case {"torch": name} if isinstance(getattr(torch, name), _NAMED_CONSTANT_TYPES):
                    return getattr(torch, name)
                case list():
                    return [deserialize(item) for item in argument]
            return argument

        for index, (name, args, kwargs) in enumerate(self.operations):
            if not all(key.isidentifier() for key in kwargs):  # they become Python source
                raise ValueError(f"{name} has a malformed argument")
            keywords = {key: deserialize(value) for key, value in kwargs.items()}
            if for_fusion and index in self.small_matmul_indices:
                values.append(_decompose_matmul(graph, *deserialize(args)))
            else:
                values.append(
                    graph.call_function(_resolve_operator(name), tuple(deserialize(args)), keywords)
                )
        graph.output([values[index] for index in self.output_indices])
        return fx.GraphModule(torch.nn.Module(), graph)

    def create_zero_inputs(self) -> list[Tensor]:
        """Return zero tensors with the inputs' layouts. As indices, zeros are always in range."""
        return [
            torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device).zero_()
            for shape, strides, dtype, device in self.input_layouts
        ]


def _is_small_matmul(node: fx.Node) -> bool:
    if node.target not in (aten.mm.default, aten.bmm.default, aten.addmm.default) or node.kwargs:
        return False
    result, right = node.meta["layout"], cast(fx.Node, node.args[-1]).meta["layout"]
    multiplication_count = math.prod(result.shape) * right.shape[-2]
    return (
        result.device != "cpu"
        and result.dtype == "float32"
        and multiplication_count <= _MAX_SMALL_MATMUL_SIZE
    )


def _decompose_matmul(graph: fx.Graph, *operands: fx.Node) -> fx.Node:
    *bias, left, right = operands
    broadcastable = [graph.call_function(aten.unsqueeze.default, pair) for pair in ((left, -1), (right, -3))]
    total = graph.call_function(
        aten.sum.dim_IntList, (graph.call_function(aten.mul.Tensor, tuple(broadcastable)), [-2])
    )
    return graph.call_function(aten.add.Tensor, (total, *bias)) if bias else total


def _get_operator_name(target: Any) -> str:
    if target is operator.getitem:
        return "getitem"
    if not isinstance(target, torch_private.OpOverload):
        raise UntraceableError(f"{target} is not an ATen or custom operator")
    return str(target)


def _resolve_operator(name: str) -> Any:
    if name == "getitem":
        return operator.getitem
    library, function, overload = name.split(".")
    if library == "ppl_meta":
        import_module("ppl_meta.acceleration.kernels.block_in_triton")
    target = getattr(getattr(getattr(torch.ops, library), function), overload)
    _get_operator_name(target)
    return target
