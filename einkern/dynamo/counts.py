"""Operators whose size depends on data. A count comes first, so that the size is known when they run."""

from typing import Any

import torch
from torch.fx import Graph, Node

from einkern.dynamo.nodes import name_of, obstacle, value_of

aten = torch.ops.aten


def with_counts(graph: Graph) -> Graph:
    for node in list(graph.nodes):
        if node.op == "call_function" and (found := _counted(node)) and not obstacle(node):
            counter, terms, axis = found
            with graph.inserting_before(node):
                count = graph.call_function(counter, (terms,))
                number = graph.call_function(aten._local_scalar_dense.default, (count,))
            count.meta = node.meta | {"val": value_of(terms).new_empty((), dtype=torch.int64)}
            number.meta = node.meta | {"val": value_of(node).shape[axis]}
            # What the graph asserts of the size must see the true count.
            for user in list(node.users):
                if user.target is aten.sym_size.int and user.args[1] == axis:
                    user.replace_all_uses_with(number)
    return graph


def _counted(node: Node) -> tuple[Any, Node, int] | None:
    """The operator that counts, what it counts, and the axis whose size that gives."""
    args: Any = node.args
    match name_of(node):
        case "aten::nonzero":
            return aten.count_nonzero.default, args[0], 0
        case "aten::masked_select":
            return aten.count_nonzero.default, args[1], 0
        case "aten::repeat_interleave.Tensor":
            return aten.sum.default, args[0], 0
        case "aten::index.Tensor":
            axis, mask = next((axis, item) for axis, item in enumerate(args[1]) if item is not None)
            if value_of(mask).dtype in (torch.bool, torch.uint8) and sum(item is not None for item in args[1]) == 1:
                return aten.count_nonzero.default, mask, axis
    return None
