"""A reduction over a range whose terms hold a contraction, as a masked one in tiles over the hull of their ranges.

    out[i, o] = sum(j in range i) exp(sum(d; q[i, d] * k[j, d])) * v[j, o]

A scatter at the positions of such ranges, as their gradient is, becomes a sum over the rows. The mask goes round the
whole term, so nothing outside a range reaches a result. Tiles add in the order of a plain loop, so other readers of the
same contraction get the same bits.
"""

from einkern.compiler.gpu.chains import SIDE
from einkern.compiler.gpu.sweeps import in_tiles
from einkern.compiler.measures import length
from einkern.compiler.nests import loops_within
from einkern.compiler.passes import needs, rewritten
from einkern.compiler.passes.cse import merge_common_subexpressions
from einkern.compiler.passes.disjoint_ranges import pieces_of
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.barriers import Kept
from einkern.ir.dtypes import INT64, counting_to
from einkern.ir.nodes import (
    Axis,
    Combiner,
    Expr,
    Load,
    Node,
    Program,
    Recomputed,
    Reduce,
    Scatter,
    Stage,
    Within,
    in_order,
)

_SHORTEST = 32  # rows, and steps in a typical range


@needs(Within)
def tile_ranges(program: Program) -> Program:
    tiled = rewritten(program, lambda node, _: _tiled(node))
    return program if tiled is program else merge_common_subexpressions(tiled)  # readers of one range share its hulls


def _tiled(node: Node) -> Node | None:
    if not isinstance(node, Stage | Scatter) or not node.combiner or node.combiner == "set":
        return None
    spans, term = ranges.unwrap(node.body)
    loops = loops_within([term])
    if len(spans) != 1 or not loops or any(len(loop.over) != 1 or loop.over[0].is_ragged for loop in loops):
        return None
    span, loads = spans[0], traverse.loads(term)
    position = affine.add(span.start, span.axis)
    read = next((load for load in loads if position in load.subscripts), None)
    row = max(in_order(span.rows), key=length, default=None)
    if not (read and row) or min(length(row), length(span.axis)) < _SHORTEST or pieces_of(span, loads, ()):
        return None
    if any(axis.is_ragged for axis in span.rows) or loops_within(span[1:]):
        return None
    column = Axis(span.axis.name, read.tensor.shape[read.subscripts.index(position)])
    ends = _Ends(span, row, column)

    def moved(value: Expr) -> Expr:
        return traverse.substitute(value, {span.axis: affine.subtract(column, span.start)})

    def marked(node: Expr, _: Expr) -> Expr | None:
        return Recomputed(node.over, node.combiner, node.body, None, None) if isinstance(node, Reduce) else None

    term = traverse.transform(traverse.guard_loads(moved(term)), marked)
    body = build.where(ends.inside, term, build.identity(node.combiner, term.dtype))
    over = [column if axis is span.axis else axis for axis in node.over]
    if isinstance(node, Stage):
        return in_tiles(node.with_loops(node.axes, over, body), row, column, ends.of_rows) if not read.guarded else None
    places = list(map(moved, node.subscripts))
    axes = [
        axis for axis, size in zip(places, node.shape, strict=True) if isinstance(axis, Axis) and axis.extent == size
    ]
    if len(set(axes)) < len(places) or column not in axes or row in axes or read.guarded:
        return None
    total = Stage(tuple(axes), tuple(axis for axis in over if axis not in axes), node.combiner, body)
    tiled = in_tiles(total, column, row, ends.of_columns)
    return tiled and build.onto_initial(node, Load(tiled, node.axes, False))


class _Ends:
    """Of each row's range, and of the hull of each tile's."""

    def __init__(self, span: ranges.Range, row: Axis, column: Axis) -> None:
        self.row, self.column, self.batch = row, column, in_order(span.rows - {row})
        is_used, dtype = build.apply("lt", affine.index(0), span.steps), counting_to(affine.greatest(column.extent))
        first = build.where(is_used, span.start, affine.index(column.extent))
        last = build.where(is_used, build.apply("add", span.start, span.steps), affine.index(0))
        axes = (*self.batch, row)
        self.first, self.last = (
            Load(Kept(axes, (), None, build.cast(build.clamp(end, 0, column.extent), dtype)), axes, False)
            for end in (first, last)
        )
        at = build.cast(column, dtype)
        self.inside = build.apply("and", build.apply("le", self.first, at), build.apply("lt", at, self.last))

    def of_rows(self, tile: Axis) -> tuple[Expr, Expr]:
        member = Axis("member", SIDE)
        at = build.in_piece(tile, member, self.row.extent)
        low, high = (
            self._over(tile, member, combiner, build.cast(traverse.substitute(end, {self.row: at}), INT64))
            for combiner, end in zip(_WIDEST, (self.first, self.last), strict=True)
        )
        return affine.floordiv(low, SIDE), affine.floordiv(affine.add(high, SIDE - 1), SIDE)

    def of_columns(self, tile: Axis) -> tuple[Expr, Expr]:
        other = Axis("rows", affine.pieces(self.row.extent, SIDE))
        low, high = self.of_rows(other)
        meets = build.apply("and", build.apply("le", low, tile), build.apply("lt", tile, high))
        first = build.where(meets, other, affine.index(other.extent))
        last = build.where(meets, affine.add(other, 1), affine.index(0))
        return self._over(tile, other, "minimum", first), self._over(tile, other, "maximum", last)

    def _over(self, tile: Axis, axis: Axis, combiner: Combiner, value: Expr) -> Expr:
        return Load(Stage((*self.batch, tile), (axis,), combiner, value), (*self.batch, tile), False)


_WIDEST: tuple[Combiner, Combiner] = ("minimum", "maximum")
