"""Ranges on a GPU: each is a loop within one thread, inside whatever else its nest does."""

from einkern.compiler.gpu.accumulators import Accumulators
from einkern.compiler.gpu.emitter import Emitter
from einkern.compiler.nests import Nest, loops_within, with_stops
from einkern.compiler.passes import local_pass
from einkern.ir import build, ranges, traverse
from einkern.ir.nodes import Axis, Expr, Node, Reduce, Stage


@local_pass
def nest_ranges(node: Node) -> Node | None:
    """Leaves a reduction only the axes that come before its first range, which threads can share out."""
    if not (isinstance(node, Stage) and node.combiner and any(axis.is_ragged for axis in node.over)):
        return None
    cut = next(n for n, axis in enumerate(node.over) if axis.is_ragged)
    inner = Reduce(node.over[cut:], node.combiner, node.body, None)
    return Stage(node.axes, node.over[:cut], node.combiner if cut else None, inner)


def has_inner_loops(nest: Nest) -> bool:
    return bool(loops_within(nest.expressions))


def run_inner_loops(code: Emitter, root: Expr) -> Expr:
    """Writes the loops of the reductions within `root`, and gives `root` in terms of their totals."""
    while loops := loops_within([root]):
        node = loops[0]
        term, stops = with_stops(node.body)
        over = ranges.rows_first(node.over, {axis: stop.axes for axis, stop in stops.items()})
        root = traverse.replace(root, {node: _total(code, node, over, term, stops)})
    return root


def _total(code: Emitter, node: Reduce, over: tuple[Axis, ...], term: Expr, stops: dict[Axis, Expr]) -> Expr:
    axis, *inner = over
    sums = Accumulators(code, node.combiner, node.dtype, (), axis.extent, 1)
    with code.loop(axis, run_inner_loops(code, stops[axis]) if axis in stops else None):
        sums.take(_total(code, node, tuple(inner), term, stops) if inner else run_inner_loops(code, term))
        sums.end_step(axis)
    return build.cast(sums.finish(), node.dtype)
