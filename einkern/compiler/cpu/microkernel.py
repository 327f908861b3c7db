"""The statements of one register tile: accumulate over the reduction, finish, store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from einkern.compiler import measures
from einkern.compiler.cpu import shuffles
from einkern.compiler.cpu.loops import let, repeat, tails, when
from einkern.compiler.cpu.masks import may_use
from einkern.compiler.cpu.padding import Edge, edges_of
from einkern.compiler.cpu.polyphase import evaluate_in_phases
from einkern.compiler.cpu.prefetch import Distances, ahead_of, before_reducing, can_stream, gathered_ahead, requests_for
from einkern.compiler.cpu.sliding_windows import find_windows, sliding_order
from einkern.compiler.cpu.task_prefetch import TaskPrefetch
from einkern.compiler.cpu.vectorise import Locate, Vectoriser, vector_lanes
from einkern.compiler.elementary import expand
from einkern.compiler.measures import ceil_div, is_static, length, volume
from einkern.compiler.nests import Nest, Reduction, Tile, fused_operator, loops_within, with_stops
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.dtypes import FLOAT32
from einkern.ir.loops import Assign, Block, Register, Reload, Statement, Store, When
from einkern.ir.nodes import Apply, Axis, Const, Expr, Extent, Load, Reduce, Tensor
from einkern.ir.target import Target

_UNROLLED_INSTRUCTIONS = 160
_UNROLLED_CONTRACTION = 170  # even if it fills the registers: loops of a few steps would add a fifth to its work
_INNER_VECTORS = 4  # the accumulators of a reduction within another
_SMALL_WINDOW = 9  # a reduction this short is always unrolled, so that its tests on indices fold

Values = dict[Axis, Expr]


@dataclass(frozen=True)
class _Level:
    """One loop of a reduction: `axis` moves by `stride` for `count` steps, or until it gets to its end."""

    axis: Axis
    stride: int
    count: int
    is_outermost: bool = True  # of those for this axis, and so runs until it gets there, whatever `count` is
    restarts: bool = False  # each step sums into fresh accumulators


class Microkernel:
    def __init__(
        self,
        nest: Nest,
        locate: Locate,
        target: Target,
        distances: Distances,
        streaming: bool,
        prefetch: TaskPrefetch | None,
    ) -> None:
        self.nest, self.locate, self.target = nest, locate, target
        self.streaming, self.prefetch = streaming, prefetch
        self.totals: dict[Expr, list[Expr]] = {}  # of the reductions that ran before this one began
        self.value = self.expanded(nest.value)
        self.subscripts = [self.expanded(subscript) for subscript in nest.subscripts]
        self.gathers = [load for load in map(self.expanded, gathered_ahead(nest, target)) if isinstance(load, Load)]
        self.distances = {} if self.gathers else distances  # gathered rows need every miss that a core can have open
        if nest.reduction:
            body, self.fused = nest.reduction.body, fused_operator(nest.reduction)
            self.terms = [self.expanded(term) for term in (body.operands[:2] if self.fused else (body,))]

    def tile(self, starts: Values, sizes: dict[Axis, int], active: Expr | None) -> tuple[Values, Vectoriser]:
        """The tile that covers `sizes[axis]` values of each axis from `starts[axis]` on, but only `active` lanes."""
        nest, tile = self.nest, self.nest.tile
        local = {axis: Axis(axis.name, size) for axis, size in sizes.items() if size > 1 or axis is tile.vector}
        values = {axis: affine.add(start, local.get(axis, 0)) for axis, start in starts.items()}
        rows = tuple(local[axis] for axis in nest.axes if axis in local and axis is not tile.vector)
        lane = local.get(tile.vector) if tile.vector else None
        return values, Vectoriser(rows, lane, tile.lanes if lane else 1, self.locate, self.target, active)

    def write(self, starts: Values, sizes: dict[Axis, int], active: Expr | None) -> Block:
        nest, tile, (values, vectors) = self.nest, self.nest.tile, self.tile(starts, sizes, active)

        statements: Block = ()
        value = traverse.substitute(self.value, values)
        subscripts = [traverse.substitute(subscript, values) for subscript in self.subscripts]
        guard = lands = build.TRUE
        inner = (
            ()
            if nest.reduction
            else (*requests_for(self.gathers, values, vectors), *self.inner_loops([value, *subscripts], vectors))
        )
        if nest.reduction:
            total = traverse.substitute(nest.reduction.total, values)
            (needed, *_) = vectors.evaluate(may_use(value, total, vectors.local))
            statements, totals = _Accumulation(self, nest.reduction, vectors, starts).run(values, needed)
            vectors.define(total, totals)
        if nest.colliding is not None:
            guard = build.inside(subscripts, nest.tensor.shape)
            is_whole = vectors.local.isdisjoint(guard.axes)  # the tile lands, or is dropped, as one
            lands, guard = (vectors.evaluate(guard)[0], build.TRUE) if is_whole else (build.TRUE, guard)
            if nest.update != "set":
                value = build.apply(nest.update, build.load(nest.tensor, subscripts, not is_whole), value)

        def store(value: Expr) -> Block:
            """Where the whole tile takes one branch, as in a concatenation, the other is not computed."""
            match value:
                case Apply("where", (test, one, other)) if not nest.reduction and vectors.is_uniform(test):
                    return When(test, store(one)), When(build.apply("not", test), store(other))
            results = (
                evaluate_in_phases(value, vectors, tile.period)
                if tile.period and not active
                else vectors.evaluate(value)
            )
            writes = vectors.writes(nest.tensor, subscripts, guard, results)
            ahead = ahead_of([write.value for write in writes], writes, self.distances)
            last = Store(tuple(writes), self.streaming and all(map(can_stream, writes)))
            return (*before_reducing(nest, writes, self.locate, self.target), *statements, *ahead, last)

        return (*inner, *when(lands, store(value)))

    def with_stop(self, axis: Axis, values: Values, body: Callable[[Expr], Block]) -> Block:
        """`body(length)`, for the length that the range of `axis` has at `values`."""
        stop = self.expanded(traverse.substitute(self.nest.stops[axis], values))
        scalars = Vectoriser((), None, 1, self.locate, self.target)
        return (*self.inner_loops([stop], scalars), *let(f"{axis.name}_stop", scalars.evaluate(stop)[0], body))

    def inner_loops(self, roots: Sequence[Expr], vectors: Vectoriser) -> Block:
        """Runs the reductions within `roots`, each as far out as it can, and gives `vectors` their totals."""
        statements: Block = ()
        totals = dict(self.totals)
        for node in loops_within(roots, totals):
            part = vectors.narrowed(node)
            if node not in totals:
                nest = _as_nest(node, self.nest.tensor, part.lanes, self.target)
                writer = Microkernel(nest, self.locate, self.target, {}, False, None)
                writer.totals = totals
                assert nest.reduction
                loops, totals[node] = _Accumulation(writer, nest.reduction, part, {}).run({}, build.TRUE)
                statements += loops
            vectors.adopt(node, totals[node])
        return statements

    def expanded(self, root: Expr) -> Expr:
        """Divisions of indices stay as they are, since most cancel within a tile."""

        def rule(node: Expr, _: Expr) -> Expr | None:
            if not isinstance(node, Apply) or affine.as_division(node):
                return None
            return expand(node.op, node.args, node.dtype, self.target)

        return traverse.transform(root, rule)


class _Accumulation:
    def __init__(self, writer: Microkernel, reduction: Reduction, finish: Vectoriser, corner: Values) -> None:
        self.writer, self.prefetch, self.corner = writer, writer.prefetch, corner
        self.terms, self.reduction, self.finish, self.nest = writer.terms, reduction, finish, writer.nest
        tile, self.distances = writer.nest.tile, writer.distances
        self.across = tile.vector if tile.vector in reduction.over else None  # lanes along the reduction
        self.copies = ceil_div(tile.size(self.across), tile.lanes) if self.across else 1
        self.count = len(finish.points) * self.copies
        self.tap = next((axis for axis in reduction.over if axis in tile.sizes and not self.across), None)
        self.taps = tile.size(self.tap) if self.tap else 1
        self.rows = (Axis(self.tap.name, self.taps), *finish.rows) if self.tap else finish.rows
        self.skipped: list[Edge] | None = None if reduction.inside else []  # None outside `_versions`
        self.is_crowded = 2 * self.count > finish.target.registers
        self.extents = {axis: affine.index(axis.extent) for axis in reduction.over}

    def run(self, values: Values, needed: Expr) -> tuple[Block, list[Expr]]:
        start, registers = self._fresh()
        stops = {axis: stop for axis, stop in self.nest.stops.items() if not axis.is_ragged}
        self.extents.update({axis: traverse.substitute(stop, values) for axis, stop in stops.items()})
        starts = {**values, **dict.fromkeys(self.reduction.over, affine.index(0))}
        starts |= {self.tap: self.rows[0]} if self.tap else {}
        statements = (start, *when(needed, self._loops(self._levels(), starts, registers)))
        if not self.across:
            return statements, list(registers)
        groups = (registers[n : n + self.copies] for n in range(0, self.count, self.copies))
        return statements, [shuffles.fold(reduce(self._combine, group), self._combine) for group in groups]

    def _combine(self, left: Expr, right: Expr) -> Expr:
        return Apply(self.reduction.combiner, (left, right), left.dtype)

    def _fresh(self) -> tuple[Statement, list[Expr]]:
        dtype = self.reduction.body.dtype
        registers = [Register(dtype, self.nest.tile.lanes) for _ in range(self.count)]
        identity = build.identity(self.reduction.combiner, dtype)
        return Assign(tuple((register, identity) for register in registers)), list(registers)

    def _levels(self) -> list[_Level]:
        """The loops, outermost first, cut so that no float32 accumulator takes too many terms."""
        reduction, tile = self.reduction, self.nest.tile
        limit = measures.LONGEST_CONTRACTION if self.nest.reuses else measures.LONGEST_SUM
        is_short = self.nest.reuses and is_static(*reduction.over) and volume(reduction.over) <= 3 * limit
        blocked = reduction.combiner == "add" and reduction.body.dtype is FLOAT32 and not is_short
        levels, chain = [], self.taps
        for axis in (axis for axis in reversed(reduction.over) if axis is not self.tap):
            size = tile.size(axis)
            count = length(axis) // size if is_static(axis) else max(length(axis) // size, 2 * limit)
            if axis.is_ragged:  # no pass cuts a long one for it
                count = max(count, limit * measures.LONGEST_SUM**3)
            level = _Level(axis, size, count)
            while blocked and chain * level.count > 3 * limit // 2:
                if 4 * chain < limit:
                    pieces = ceil_div(level.count, limit // chain)
                    inner = replace(level, count=ceil_div(level.count, pieces), is_outermost=False)
                    levels.append(inner)
                    level = replace(level, stride=level.stride * inner.count, count=ceil_div(level.count, inner.count))
                level, chain, limit = replace(level, restarts=True), 1, measures.LONGEST_SUM
            levels.append(level)
            chain *= max(level.count, 1)
        return levels[::-1]

    def _loops(self, levels: list[_Level], values: Values, registers: list[Expr]) -> Block:
        inside = self.reduction.inside
        if self.skipped is None and not any(level.axis in test.axes for level in levels for test in inside):
            dimensions = edges_of([traverse.substitute(test, values) for test in inside], {*self.rows})
            return self._versions(dimensions, [], partial(self._loops, levels, values, registers))
        if not levels:
            return self._step(values, registers, self.nest.tile.size(self.across) if self.across else 0)

        def up_to(stop: Expr) -> Block:
            """Most ranges are too short to need a second set of accumulators."""
            self.extents[levels[0].axis], own = stop, [level for level in levels if level.axis is levels[0].axis]
            blocked = self._loop(levels, values, registers)
            if len(own) == 1 or own[-1].restarts or loops_within(self.terms):
                return blocked
            is_short = build.apply("le", stop, affine.index(own[-1].count * own[-1].stride))
            plain = [replace(own[-1], is_outermost=True, count=levels[0].count), *levels[len(own) :]]
            if levels[0].axis is self.reduction.over[0]:
                short = self._loop(plain, values, registers)
            else:
                short = self._apart(partial(self._loop, plain, values), registers)
            return When(is_short, short), When(build.apply("not", is_short), blocked)

        if levels[0].axis.is_ragged and levels[0].is_outermost:
            return self.writer.with_stop(levels[0].axis, values, up_to)
        return self._loop(levels, values, registers)

    def _loop(self, levels: list[_Level], values: Values, registers: list[Expr]) -> Block:
        level, inner = levels[0], levels[1:]
        axis, base, unroll = level.axis, values[level.axis], self._unrolls(levels)
        # With no registers to spare, what one step has in common with the next is cheaper to read again.
        apart = (Reload(),) if unroll and (self.is_crowded or self.tap) and not inner else ()

        def body(step: Expr) -> Block:
            moved = {**values, axis: affine.combine([(base, 1), (step, level.stride)])}
            if not level.restarts:
                return (*apart, *self._requests(levels, moved), *self._loops(inner, moved, registers))
            return self._apart(partial(self._loops, inner, moved), registers)

        size = self.nest.tile.size(axis)
        end = affine.multiply(affine.floordiv(self.extents[axis], size), size)
        remaining = affine.floordiv(affine.add(affine.subtract(end, base), level.stride - 1), level.stride)
        stop = remaining if level.is_outermost else build.apply("minimum", affine.index(level.count), remaining)
        statements = repeat(axis.name, stop, body, unroll)
        if axis is not self.across or not level.is_outermost:
            return statements

        def piece(at: Extent, width: int, active: Expr | None) -> Block:
            return self._step({**values, axis: affine.index(at)}, registers, width, active)

        tile, extent = self.nest.tile, self.extents[axis]
        lengths = [extent.bounds[0]] if isinstance(extent, Const) else None
        return statements + tails(extent, lengths, tile.size(axis), tile.lanes, piece)

    def _versions(
        self, dimensions: list[dict[Expr, list[Edge]]], skipped: list[Edge], loops: Callable[[], Block]
    ) -> Block:
        """A copy of `loops` for each set of the tile's edges that may lie in the padding."""
        if {} in skipped:
            return ()
        if not dimensions:
            self.skipped = skipped
            statements, self.skipped = loops(), None
            return statements
        statements, otherwise = (), build.TRUE
        is_finite = self.finish.evaluate(self.reduction.is_finite)[0]
        for fails, edges in dimensions[0].items():
            skips = build.apply("and", fails, is_finite)
            if version := self._versions(dimensions[1:], skipped + edges, loops):
                statements += when(build.apply("and", otherwise, skips), version)
            otherwise = build.apply("and", otherwise, build.apply("not", skips))
        return statements + when(otherwise, self._versions(dimensions[1:], skipped, loops))

    def _apart(self, loops: Callable[[list[Expr]], Block], registers: list[Expr]) -> Block:
        """Runs `loops` on fresh accumulators, and adds those to `registers`."""
        start, fresh = self._fresh()
        return (start, *loops(fresh), _assign(registers, list(map(self._combine, registers, fresh))))

    def _requests(self, levels: list[_Level], values: Values) -> Block:
        """The prefetches for the next task, if the first of `levels` is the innermost that stays a loop."""
        level, inner = levels[0], levels[1:]
        if not self.prefetch or self._unrolls(levels) or (inner and not self._unrolls(inner)):
            return ()
        outer = self.reduction.over[: self.reduction.over.index(level.axis) + 1]
        return self.prefetch.requests({**values, **self.corner}, [axis for axis in outer if axis is not self.tap])

    def _unrolls(self, levels: list[_Level]) -> bool:
        steps = self.taps
        for level in levels:
            steps *= level.count + (level.axis is self.across)
        if loops_within(self.terms):
            return False
        each = self.count * (1 + sum(map(measures.total_instructions, self.terms)))
        if self.tap or (self.is_crowded and self.nest.reuses):
            return steps * each <= _UNROLLED_CONTRACTION
        is_short = steps * each <= _UNROLLED_INSTRUCTIONS or (is_window(self.nest) and each <= _UNROLLED_INSTRUCTIONS)
        return is_short and not self.is_crowded

    def _step(self, values: Values, registers: list[Expr], width: int, active: Expr | None = None) -> Block:
        finish, lane, rows = self.finish, self.finish.lane, self.rows
        if self.across:
            lane = Axis(self.across.name, width)
            values = {**values, self.across: affine.add(values[self.across], lane)}
        vectors = Vectoriser(rows, lane, self.nest.tile.lanes, finish.locate, finish.target, active or finish.limit)
        terms = [traverse.substitute(term, values) for term in self.terms]
        inner = (*requests_for(self.writer.gathers, values, vectors), *self.writer.inner_loops(terms, vectors))
        factors, loads = list(zip(*map(vectors.evaluate, terms), strict=True)), traverse.loads(*terms)
        if self.tap and lane and (window := next(find_windows(loads, rows[1:], rows[:1]), None)):
            order = sliding_order(window.load, (*rows, lane), vectors.points)
        else:
            order = vectors.streaming_order(loads)
        per_row = len(vectors.points) // len(finish.points) if self.across else 1
        sums, targets, updates = dict(zip(registers, registers, strict=True)), [], []
        for n in order:
            place = dict(zip(rows, vectors.points[n], strict=False)).items()
            if any(edge.items() <= place for edge in self.skipped or ()):
                continue
            register = registers[(n // per_row * self.copies + n % per_row) % self.count]
            before, fused = sums[register], self.writer.fused
            after = Apply(fused, (*factors[n], before), before.dtype) if fused else self._combine(before, *factors[n])
            sums[register] = build.where(vectors.active(vectors.points[n]), after, before) if self.across else after
            targets.append(register)
            updates.append(sums[register])
        return (*inner, *ahead_of(updates, (), self.distances), _assign(targets, updates))


def _as_nest(node: Reduce, tensor: Tensor, lanes: int, target: Target) -> Nest:
    """A nest with no axes. It has the `lanes` of the tile round it, unless it has a vector of its own."""
    (term, stops), across, tile = with_stops(node.body), node.vector, Tile(lanes=lanes)
    if across:
        lanes = vector_lanes(term, across, target)
        tile = Tile({across: lanes * min(ceil_div(length(across), lanes), _INNER_VECTORS)}, across, lanes)
    over = sorted(node.over, key=lambda axis: axis is across)
    rows, total = {axis: stop.axes for axis, stop in stops.items()}, Load(tensor, (), False)
    return Nest(
        tensor,
        (),
        (),
        total,
        Reduction(ranges.rows_first(over, rows), node.combiner, term, total),
        tile=tile,
        stops=stops,
    )


def is_window(nest: Nest) -> bool:
    return volume(nest.over) <= _SMALL_WINDOW and not nest.reuses


def _assign(registers: list[Expr], values: list[Expr]) -> Assign:
    return Assign(tuple((r, value) for r, value in zip(registers, values, strict=True) if isinstance(r, Register)))
