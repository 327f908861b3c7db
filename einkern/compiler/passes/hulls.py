"""Reductions over a range, as dense stages over the hull of a block of rows' ranges.

    s[i, t] = sum(d) q[i, d] * k[a[i] + t, d]
    m[i] = max(t in range i) s[i, t]

becomes, for each block of rows from `first` on, whose ranges lie between `low` and `low + width`:

    s[r, j < width] = sum(d) q[first + r, d] * k[low + j, d]
    m[first + r] = max(j < width) where(inside[r, j], s[r, j], -inf)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from functools import cached_property, partial, reduce

from einkern.compiler import costs
from einkern.compiler.measures import elements, expressions_of, known, length, round_up, volume
from einkern.compiler.passes import stored
from einkern.ir import affine, build, control, ranges, traverse
from einkern.ir.dtypes import INT32, INT64
from einkern.ir.nodes import Apply, Axis, Combiner, Expr, Extent, Load, LoopCounter, Scatter, Size, Stage, Tensor
from einkern.ir.ranges import Range

_WIDEST = 512  # a schedule takes a hull for no wider than this
_SMALL = 1 << 20  # elements that a block may hold, however small the operands are

Member = Stage | Scatter
Roles = dict[Axis, Axis]  # from each row of the range to the axis of a stage that stands for it


class Hull:
    """One step of a sweep: `height` values of the `blocked` row, if there is one, at one point of the other rows."""

    def __init__(self, span: Range, rows: Sequence[Axis], height: int, most: Extent) -> None:
        self.span, self.rows, self.blocked = span, rows, rows[-1] if height > 1 else None
        self.grid = [Axis(row.name, affine.pieces(row.extent, height)) if row is self.blocked else row for row in rows]
        self.block = Axis("block", affine.product(*(axis.extent for axis in self.grid)))
        self.step, self.low = LoopCounter("block", self.block.bounds), Size("low", INT64.limits)
        self.width = Size("width", (0, affine.greatest(most)), min(length(span.axis), _WIDEST), most)
        self.row, self.column = Axis("row", height), Axis(span.axis.name, self.width)
        self.origin = self.low if span.start.axes or span.start.reads else span.start
        self.parts: dict[Tensor, tuple[Stage, list[int]]] = {}  # each member's, and which of its dimensions that has
        self.writes: list[Scatter] = []
        self.risked: set[Member] = set()  # the sums that a NaN outside the range would spoil
        self.pays, self.tables = self._measure()

    @staticmethod
    def of(span: Range, rows: Sequence[Axis], members: Sequence[Member]) -> Hull | None:
        """None if no read bounds the range, or a block would be too large to hold or too small to pay."""
        loads = [x for member in members for x in traverse.loads(*terms_of(member)) if not ranges.is_ragged(x.tensor)]
        absolute = {span.axis: affine.subtract(span.axis, span.start)}
        bounds = [
            (
                bool(rows) and rows[-1] not in traverse.substitute(load, absolute).axes,
                affine.product(size, math.ceil(1 / pace)),
            )
            for load in loads
            for at, size in zip(load.subscripts, load.tensor.shape, strict=True)
            if not load.guarded and (pace := ranges.pace(at, span.axis))
        ]
        if not bounds:
            return None
        is_shared, most = max(bounds, key=lambda bound: bound[0])  # by neighbouring rows
        inner = [stage for stage in members if isinstance(stage, Stage) and stage.over and ranges.is_ragged(stage)]
        widths = [volume(axis for axis in stage.axes if axis not in rows and not axis.is_ragged) for stage in inner]
        points = max(width * volume(stage.over) for width, stage in zip(widths, inner, strict=True)) * length(span.axis)
        room = max(_SMALL, *(elements(load.tensor) for load in loads)) // max(max(widths) * known(most), 1)
        height, fewest = min(room, 1), costs.FEWEST_SWEPT_ROWS
        if is_shared and room >= fewest and 2 * length(rows[-1]) >= fewest:
            height = min(costs.SWEPT_ROWS, room // fewest * fewest, round_up(length(rows[-1]), fewest))
        return Hull(span, rows, height, most) if height * points >= costs.SWEPT_POINTS else None

    def add(self, member: Member, roles: Roles | None, by_row: Container[Load], is_exit: bool) -> None:
        """A member with no `roles` sums over the rows, or scatters. The loads `by_row` read other members' parts."""
        rows, names = self._rows_at(self.step), roles or {row: row for row in self.rows}
        own = {names[row]: self.row if row is self.blocked else None for row in self.rows} | {
            self.span.axis: self.column
        }
        step = affine.combine([(self.origin, 1), (self.column, 1), (self.span.start, -1)])

        def from_part(load: Load) -> Expr:
            stage, dims = self.parts[load.tensor]
            subscripts = [load.subscripts[dim] for dim in dims]
            return build.load(
                stage, [(own.get(at) or at) if isinstance(at, Axis) else at for at in subscripts], load.guarded
            )

        def moved(root: Expr) -> Expr:
            root = traverse.substitute(redirected(root, by_row, from_part), {self.span.axis: step})
            root = traverse.substitute(root, {names[row]: at for row, at in rows.items()})
            return traverse.transform(root, lambda node, _: self._guarded(node) if isinstance(node, Load) else None)

        is_scatter, (spans, term) = isinstance(member, Scatter), ranges.unwrap(member.body)
        places = tuple(map(moved, member.subscripts if isinstance(member, Scatter) else member.axes))
        points = [new for axis in (*(() if is_scatter else member.axes), *member.over) if (new := own.get(axis, axis))]
        kept = tuple(axis for axis in points if any(axis in at.axes for at in places))
        if not is_scatter:
            kept = tuple(new for axis in member.axes if (new := own.get(axis, axis)))
        over, body = tuple(axis for axis in points if axis not in kept), moved(term)
        if spans and self.blocked:
            body = self._masked(member, body, may_risk=is_exit)
        part = Stage(kept, over, combiner_of(member) if over else None, body)
        self.parts[member] = part, [dim for dim, axis in enumerate(member.axes) if own.get(axis, axis)]
        if is_exit and roles is not None:
            zero = build.const(0, member.dtype)
            self.writes.append(
                Scatter(build.fresh_axes(member.shape), zero, kept, places, "set", Load(part, kept, False))
            )
        elif is_exit:
            self.writes.append(build.scatter(member.shape, kept, places, Load(part, kept, False), combiner_of(member)))

    def sweep(self) -> list[Tensor]:
        first, following = affine.index(0), affine.add(self.step, 1)
        sizes = {
            size: (build.load(table, [first], True), build.load(table, [following], True))
            for size, table in self.tables.items()
        }
        return control.sweep(self.step, self.block.extent, sizes, (self.pays, build.TRUE), self.writes)

    def _measure(self) -> tuple[Expr, dict[Size, Stage]]:
        """Whether the hulls are near enough to the ranges, and the hull of every block."""
        block, (start, count) = self.block, self._range_at(self.block)
        if not self.blocked:
            return build.TRUE, {
                self.width: build.elementwise([block], count),
                self.low: build.elementwise([block], start),
            }

        def over_rows(combiner: Combiner, value: Expr) -> Expr:
            body = build.where(build.apply("lt", affine.index(0), count), value, build.identity(combiner, INT64))
            return Load(Stage((block,), (self.row,), combiner, body), (block,), False)

        def over_blocks(combiner: Combiner, value: Expr) -> Expr:
            return Load(Stage((), (block,), combiner, value), (), False)

        low, high = over_rows("minimum", start), over_rows("maximum", build.apply("add", start, count))
        width = build.where(build.apply("lt", low, high), build.apply("sub", high, low), affine.index(0))
        waste = affine.combine([(width, length(self.row)), (over_rows("add", count), -costs.SWEPT_WASTE)])
        fits = over_blocks("minimum", build.inside([width], [affine.add(self.width.most, 1)]))
        pays = build.apply("and", build.apply("le", over_blocks("add", waste), affine.index(0)), fits)
        return pays, {self.width: build.elementwise([block], width), self.low: build.elementwise([block], low)}

    def _rows_at(self, step: Expr) -> dict[Axis, Expr]:
        corner = build.unravel(step, self.grid)
        values = {row: corner[axis] for row, axis in zip(self.rows, self.grid, strict=True)}
        if self.blocked:
            values[self.blocked] = affine.combine([(values[self.blocked], length(self.row)), (self.row, 1)])
        return values

    def _range_at(self, step: Expr) -> tuple[Expr, Expr]:
        """The start and the length of each row's range. The last block may have rows that do not exist."""
        values = self._rows_at(step)
        start, count = (
            traverse.guard_loads(traverse.substitute(end, values)) for end in (self.span.start, self.span.steps)
        )
        exists = build.inside([values[self.blocked]], [self.blocked.extent]) if self.blocked else build.TRUE
        return start, build.where(exists, count, affine.index(0))

    def _guarded(self, load: Load) -> Load:
        """A subscript that is in bounds in every range is so in their hull, unless it differs from row to row."""
        dims = [dim for dim, at in enumerate(load.subscripts) if self.row in at.axes]
        inside = build.inside([load.subscripts[dim] for dim in dims], [load.tensor.shape[dim] for dim in dims])
        return Load(load.tensor, load.subscripts, load.guarded or inside is not build.TRUE)

    @cached_property
    def _inside(self) -> Expr:
        start, count = self._range_at(self.step)
        first, dtype = affine.subtract(start, self.origin), INT32 if self.width.bounds[1] < INT32.limits[1] else INT64
        first, last = (build.cast(build.clamp(end, 0, self.width), dtype) for end in (first, affine.add(first, count)))
        first, last, column = stored(first, [self.row]), stored(last, [self.row]), build.cast(self.column, dtype)
        return build.apply("and", build.apply("le", first, column), build.apply("lt", column, last))

    def _masked(self, member: Member, term: Expr, may_risk: bool) -> Expr:
        """A factor that rows or columns share stays outside the mask, so that the sum is still a contraction."""
        combiner, times = combiner_of(member), partial(build.apply, "mul")
        factors = _factors(term) if may_risk and combiner == "add" and term.dtype.is_float else [term]
        own = [factor for factor in factors if factor.axes >= self._inside.axes]
        shared = [factor for factor in factors if factor not in own]
        if not own or all(factor.axes <= own[0].axes for factor in shared):
            return build.where(self._inside, term, build.identity(combiner, term.dtype))
        self.risked.add(member)
        return reduce(times, shared, build.where(self._inside, reduce(times, own), build.const(0, term.dtype)))


def terms_of(member: Member) -> tuple[Expr, ...]:
    """Its expressions, but for a scatter's initial value."""
    return expressions_of(member)[isinstance(member, Scatter) :]


def combiner_of(member: Member) -> Combiner:
    assert member.combiner and member.combiner != "set"
    return member.combiner


def redirected(root: Expr, loads: Container[Load], load_of: Callable[[Load], Expr]) -> Expr:
    return traverse.transform(root, lambda new, old: load_of(new) if isinstance(new, Load) and old in loads else None)


def _factors(term: Expr, depth: int = 4) -> list[Expr]:
    is_product = isinstance(term, Apply) and term.op == "mul" and depth
    return [factor for operand in term.operands for factor in _factors(operand, depth - 1)] if is_product else [term]
