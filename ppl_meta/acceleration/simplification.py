"""Remove redundant operations from a trace, as compile time grows with their number."""

import operator
from collections.abc import Hashable

import torch
from torch import fx

aten = torch.ops.aten
_RESHAPING_OPS = aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim
_VIEW_OPS = (
    *_RESHAPING_OPS,
    aten.alias.default,
    aten.detach.default,
    aten.expand.default,
    aten.permute.default,
    aten.t.default,
    aten.transpose.int,
)
"""Views with the storage offset of their input. Within a chain of them, the layout identifies the value."""


def _get_value_key(node: fx.Node, view_bases: dict[fx.Node, fx.Node]) -> Hashable:
    """Return a key that is equal for nodes with the same values and layout."""
    if node.target in _VIEW_OPS:
        source = node.all_input_nodes[0]
        view_bases[node] = view_bases.get(source, source)
        return view_bases[node], repr(node.meta["layout"])
    is_deterministic = node.target is operator.getitem or (
        node.op == "call_function" and torch.Tag.nondeterministic_seeded not in node.target.tags  # type: ignore[union-attr]
    )
    # `repr` distinguishes 1 from 1.0 and True, and names each node uniquely.
    return (node.target, repr((node.args, node.kwargs))) if is_deterministic else node


def simplify_graph(graph: fx.Graph) -> None:
    """Eliminate common subexpressions and redundant views in the functional `graph`, in place.

    The graph's outputs are kept, so that they remain distinct tensors. The partition drops the nodes
    that this leaves unused.
    """
    outputs = set(graph.output_node().all_input_nodes)
    nodes_by_key: dict[Hashable, fx.Node] = {}
    view_bases: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node in outputs or node.op == "output":
            continue
        if (original := nodes_by_key.setdefault(_get_value_key(node, view_bases), node)) is not node:
            node.replace_all_uses_with(original)
        elif "layout" in node.meta and node not in view_bases:
            nodes_by_key[node, repr(node.meta["layout"])] = node
