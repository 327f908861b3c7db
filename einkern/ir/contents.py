"""What the integers in a tensor can be, from how it is made. A subscript that is so proved needs no check."""

import weakref
from collections.abc import Sequence

from einkern.ir import affine, intervals, traverse
from einkern.ir.intervals import Interval
from einkern.ir.nodes import Affine, Apply, Expr, Extent, Load, Node, Scatter, Sort, Stage, Tensor

_known: weakref.WeakKeyDictionary[Node, Interval] = weakref.WeakKeyDictionary()


def lies_within(subscript: Expr, size: Extent) -> bool:
    if isinstance(source := _origin(subscript), Sort) and source.along.settled and source.along.extent is size:
        return True
    start: list[Node] = [subscript]
    for node in traverse.postorder(start, lambda node: () if node in _known else _parts(node)):
        if node not in _known:
            _known[node] = _bounds(node, [_known[part] for part in _parts(node)])
    low, high = _known[subscript]
    return low >= 0 and high < affine.index(size).bounds[0]


def _origin(node: Node) -> Node:
    """What the elements of `node` are copies of."""
    while True:
        match node:
            case Load(source, _, False) | Stage(_, (), None, source):
                node = source
            case _:
                return node


def _parts(node: Node) -> Sequence[Node]:
    """Those whose bounds decide its own."""
    match node:
        case Load(tensor):
            return [tensor]
        case Stage(_, (), None, body):
            return [body]
        case Scatter(_, initial, _, _, "set" | "maximum" | "minimum", body):
            return [initial, body]
        case Affine() | Apply() if not any(operand.dtype.is_float for operand in node.operands):
            return node.operands
    return ()


def _bounds(node: Node, parts: Sequence[Interval]) -> Interval:
    match node:
        case Sort(_, along):
            return along.bounds
        case Affine(terms, offset):
            return intervals.of_sum([(part, factor) for part, (_, factor) in zip(parts, terms, strict=True)], offset)
        case Apply(op) if parts and not node.dtype.is_float:
            return intervals.of_operator(op, parts, node.dtype)
        case Load() | Stage() | Scatter() if parts:
            ends = [end for part in parts for end in part] + [0] * (isinstance(node, Load) and node.guarded)
            return min(ends), max(ends)
    assert isinstance(node, Expr | Tensor)
    return node.bounds if isinstance(node, Expr) else node.dtype.limits
