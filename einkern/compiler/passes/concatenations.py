"""A sum of terms that lie apart along an axis, as the gradients of its slices do, selects one of them.

    where(i < 4, a[i], 0) + where(4 <= i, b[i - 4], 0)    becomes    where(i < 4, a[i], where(4 <= i, b[i - 4], 0))

A tile that lies within one slice then computes no other.
"""

from einkern.compiler.passes import local_pass
from einkern.ir import affine, build
from einkern.ir.dtypes import INT64
from einkern.ir.nodes import Apply, Axis, Const, Expr, Node

_Span = tuple[Axis, int, int]  # inclusive


@local_pass
def select_disjoint_terms(node: Node) -> Node | None:
    if not (isinstance(node, Apply) and node.op == "add" and node.dtype.is_float):
        return None
    left, right = map(_cases, node.args)
    if not (left and right and all(_are_apart(one[0], other[0]) for one in left for other in right)):
        return None
    total: Expr = build.const(0, node.dtype)
    for _, test, value in reversed(left + right):
        total = build.where(test, value, total)
    return total


def _cases(value: Expr) -> list[tuple[_Span, Expr, Expr]]:
    """The span, the test and the value of each, if `value` is zero where there is none."""
    found = []
    while isinstance(value, Apply) and value.op == "where" and (span := span_of(value.args[0])):
        found.append((span, value.args[0], value.args[1]))
        value = value.args[2]
    return found if isinstance(value, Const) and value.value == 0 else []


def span_of(test: Expr) -> _Span | None:
    """The values of one axis for which `test` holds."""
    match test:
        case Apply("and", (first, second)) if (one := span_of(first)) and (other := span_of(second)):
            return (one[0], max(one[1], other[1]), min(one[2], other[2])) if one[0] is other[0] else None
        case Apply("lt" | "le" as op, (left, right)) if len(test.axes) == 1 and not test.reads and left.dtype is INT64:
            terms, offset = affine.terms(affine.combine([(left, 1), (right, -1)], op == "lt"))  # this is at most 0
            match terms:
                case ((Axis() as axis, 1),):
                    return axis, 0, -offset
                case ((Axis() as axis, -1),):
                    return axis, offset, axis.bounds[1]
    return None


def _are_apart(one: _Span, other: _Span) -> bool:
    return one[0] is other[0] and (one[2] < other[1] or other[2] < one[1])
