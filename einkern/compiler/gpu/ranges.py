"""Ranges on a GPU. Threads share out one that begins a reduction. Any other is a loop within one thread."""

import math
from collections.abc import Mapping

from einkern.compiler.gpu.accumulators import Accumulators
from einkern.compiler.gpu.emitter import Emitter
from einkern.compiler.measures import LONGEST_CONTRACTION, LONGEST_SUM, length
from einkern.compiler.nests import Nest, loops_within, with_stops
from einkern.compiler.passes import local_pass, needs
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.dtypes import INT64
from einkern.ir.nodes import MAX_EXTENT, Axis, Expr, Node, Reduce, Stage, Within

_RUN = 4  # terms that an inner loop fetches at once


@needs(Within)
@local_pass
def nest_ranges(node: Node) -> Node | None:
    """Leaves a reduction the axes that come before its first range, or if there are none, that range."""
    if not (isinstance(node, Stage) and node.combiner and any(axis.is_ragged for axis in node.over)):
        return None
    cut = next(n for n, axis in enumerate(node.over) if axis.is_ragged) or 1
    if cut == len(node.over):
        return None
    spans, term = ranges.unwrap(node.body)
    outer, inner = ([span for span in spans if span.axis in axes] for axes in (node.over[:cut], node.over[cut:]))
    rest = Reduce(node.over[cut:], node.combiner, ranges.within(inner, term), None)
    return node.with_loops(node.axes, node.over[:cut], ranges.within(outer, rest))


def length_of_range(code: Emitter, nest: Nest, values: Mapping[Axis, Expr]) -> Expr | None:
    """Of the one that `nest` reduces over, if there is one, at these values of its axes."""
    for stop in nest.stops.values():
        steps = code.registers("steps", INT64, ())
        code.assign(steps, run_inner_loops(code, traverse.substitute(stop, values)))
        return build.clamp(steps, 0, MAX_EXTENT)
    return None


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
    is_plain = not (inner or loops_within([term]))
    lane = Axis("lane", math.gcd(affine.common_factor(axis.extent), _RUN) if is_plain else 1)
    step = Axis(axis.name, affine.quotient(axis.extent, length(lane))) if length(lane) > 1 else axis
    longest = LONGEST_SUM if axis.is_ragged else LONGEST_CONTRACTION
    sums = Accumulators(code, node.combiner, node.dtype, (), step.extent, length(lane), longest)
    with code.loop(step, run_inner_loops(code, stops[axis]) if axis in stops else None):
        if step is not axis:
            term = traverse.substitute(term, {axis: affine.combine([(step, length(lane)), (lane, 1)])})
        sums.take(_total(code, node, tuple(inner), term, stops) if inner else run_inner_loops(code, term), [lane])
        sums.end_step(step)
    return build.cast(sums.finish(), node.dtype)
