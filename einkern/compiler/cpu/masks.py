"""Finds the tiles whose totals a test on indices throws away, as a triangular or banded mask does."""

from collections.abc import Set

from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import BOOL, INT64
from einkern.ir.nodes import Apply, Axis, Expr

_DEPTH = 8  # how far into a test to look


def may_use(value: Expr, total: Expr, local: Set[Axis]) -> Expr:
    """A test of the other axes, which holds wherever `value` depends on `total` for any values of the `local` ones."""
    used: dict[Expr, Expr] = {total: build.TRUE}
    for node in traverse.postorder([value], lambda node: () if node is total else node.operands):
        parts = [used.get(operand, build.FALSE) for operand in node.operands]
        if isinstance(node, Apply) and node.op == "where" and not node.args[0].reads:
            for branch, outcome in ((1, True), (2, False)):
                parts[branch] = build.apply("and", parts[branch], _may_be(node.args[0], outcome, local, _DEPTH))
        for part in dict.fromkeys(parts):
            used[node] = build.apply("or", used.get(node, build.FALSE), part)
    return used.get(value, build.FALSE)


def _may_be(test: Expr, outcome: bool, local: Set[Axis], depth: int) -> Expr:
    if local.isdisjoint(test.axes):
        return test if outcome else build.apply("not", test)
    match test:
        case Apply("not", (inner,)) if depth:
            return _may_be(inner, not outcome, local, depth - 1)
        case Apply("and" | "or" as op, args, dtype) if depth and dtype is BOOL:
            parts = (_may_be(arg, outcome, local, depth - 1) for arg in args)
            return build.apply("and" if (op == "and") == outcome else "or", *parts)
        case Apply("lt" | "le" as op, (left, right)) if left.dtype is INT64 and affine.cannot_overflow(left, right):
            gap = affine.subtract(left, right) if outcome else affine.subtract(right, left)
            if affine.cannot_overflow(least := _least(gap, local)):
                return build.apply("lt" if (op == "lt") == outcome else "le", least, affine.index(0))
    return build.TRUE


def _least(value: Expr, local: Set[Axis]) -> Expr:
    terms, offset = affine.terms(value)
    parts = [(term if local.isdisjoint(term.axes) else term.bounds[factor < 0], factor) for term, factor in terms]
    return affine.combine(parts, offset)
