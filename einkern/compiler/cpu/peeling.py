"""Keeps tests on indices out of inner loops. Padding, clipping and a short last chunk matter only at an axis's ends."""

from dataclasses import replace

from einkern.compiler.measures import is_static, length
from einkern.compiler.nests import Nest
from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import INT64
from einkern.ir.nodes import Apply, Axis, Const, Expr, Load, identity_of

_TESTS = ("lt", "le", "minimum", "maximum", "abs", "mod")


def in_the_middle(root: Expr, axis: Axis, period: int = 1, phase: int = 0) -> Expr:
    """`root` as it simplifies at every `period`th value of `axis`, far from its ends. Only good for costing."""
    if axis not in root.axes:
        return root
    steps = length(axis) // period
    middle = Axis(axis.name, steps - steps // 3 * 2)
    position = affine.combine([(middle, period)], steps // 3 * period + phase)
    return traverse.substitute(traverse.substitute(root, {axis: position}), {middle: axis})


def plain_tiles(root: Expr, axis: Axis, start: int, size: int, count: int) -> range:
    """Of `count` tiles from `start`, those to loop over. The first and last go apart if that simplifies the others."""

    def tests(tiles: range) -> int:
        position = affine.add(Axis(axis.name, len(tiles) * size), start + tiles.start * size)
        return _count_tests(traverse.substitute(root, {axis: position}))

    if count < 2 or not _count_tests(root):
        return range(count)
    return min((range(count), range(1, count), range(count - 1), range(1, max(count - 1, 2))), key=tests)


def _count_tests(root: Expr) -> int:
    nodes = traverse.subexpressions(root)
    guards = [build.inside(n.subscripts, n.tensor.shape) for n in nodes if isinstance(n, Load) and n.guarded]
    parts = traverse.subexpressions(root, *guards)
    return sum(isinstance(n, Apply) and not n.reads and n.op in _TESTS for n in parts)


def stopping_early(nest: Nest) -> Nest:
    """A reduction over chunks of which the last is cut short by a test, with that test as the end of its loop."""
    reduction = nest.reduction
    match not nest.stops and reduction and reduction.body:
        case Apply("where", (Apply("lt", (position, end)) as test, term, Const(nothing))) if reduction:
            steps = [axis for axis in nest.over if axis in test.axes]
        case _:
            return nest
    if test.reads or end.axes or len(steps) != 1 or nothing != identity_of(reduction.combiner, term.dtype):
        return nest
    if position.dtype is not INT64 or not affine.cannot_overflow(position, end):
        return nest
    step = steps[0]
    first = affine.subtract(position, step)
    if step in first.axes or not is_static(step) or not first.axes or affine.common_factor(first) < length(step):
        return nest

    def unguarded(node: Expr, _: Expr) -> Expr | None:
        is_covered = isinstance(node, Load) and build.inside(node.subscripts, node.tensor.shape) is test
        return build.load(node.tensor, node.subscripts) if is_covered and isinstance(node, Load) else None

    stop = build.smaller(build.larger(affine.subtract(end, first), 0), step.extent)
    body = traverse.transform(term, unguarded)
    return replace(nest, reduction=replace(reduction, body=body), stops={step: affine.index(stop)})
