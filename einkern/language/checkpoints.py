"""`checkpoint`, inside a trace."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from einkern.autodiff import calls
from einkern.ir import ranges, traverse
from einkern.ir.nodes import Node, Tensor
from einkern.language import context, tree
from einkern.language.binding import close, reopen, used_indices
from einkern.language.operands import lift
from einkern.language.sites import relay
from einkern.language.value import Value


def checkpoint(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls `function` once, and marks where its IR begins and ends. Only a gradient heeds the marks."""
    trace, keeping = context.current(), calls.Keeping()

    def argument(leaf: Any) -> Any:
        return _reading(calls.keepable(_closed(leaf), keeping), leaf) if _is_marked(leaf) else leaf

    args, kwargs = tree.map_leaves(argument, (tuple(args), dict(kwargs)))
    rule, earlier = calls.Checkpoint(keeping), len(trace.made)
    with trace.nested():
        leaves, structure = tree.flatten(relay(function, *args, **kwargs))
    places = [place for place, leaf in enumerate(leaves) if _is_marked(leaf)]
    results = [_closed(leaves[place]) for place in places]
    rule.results = len(results)
    call = calls.Call(rule, (), (*results, *_closure(results, earlier)))
    for position, place in enumerate(places):
        leaves[place] = _reading(calls.Output(call, position), leaves[place])
    return tree.unflatten(structure, leaves)


def _is_marked(leaf: Any) -> bool:
    """A value with a free range is never stored, and an integer would lose what is known of its bounds."""
    if not isinstance(leaf, Value):
        return False
    return lift(leaf).element.is_float and leaf.expr.reads and not any(axis.is_ragged for axis in leaf.free)


def _closed(value: Value) -> Tensor:
    return close(value, used_indices(value))


def _reading(tensor: Tensor, value: Value) -> Value:
    """`value`, read from a tensor like `_closed(value)`."""
    return value.like(reopen(tensor, used_indices(value), value).expr)


def _closure(results: Sequence[Node], earlier: int) -> list[Tensor]:
    """The tensors that `results` take from the first so many values of the trace."""
    trace = context.current()
    first_use = trace.first_use
    for number in range(trace.dated, earlier):
        start: list[Node] = [trace.made[number]]
        for node in traverse.postorder(start, lambda node: () if node in first_use else node.children):
            first_use.setdefault(node, number)
    trace.dated = max(trace.dated, earlier)

    def is_outside(node: Node) -> bool:
        return isinstance(node, Tensor) and first_use.get(node, earlier) < earlier and not ranges.is_ragged(node)

    order = traverse.postorder(results, lambda node: () if is_outside(node) else node.children)
    return [node for node in order if isinstance(node, Tensor) and is_outside(node)]
