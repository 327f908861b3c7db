"""Runs the reductions over one range a block of rows at a time, as dense stages over the hull of the block's ranges.

    s[i, t] = sum(d) q[i, d] * k[a[i] + t, d]                  for each block of rows, whose ranges lie in lo to lo + W:
    m[i] = max(t) s[i, t]                           becomes        s[r, j < W] = sum(d) q[first + r, d] * k[lo + j, d]
    o[i, c] = sum(t) exp(s[i, t] - m[i]) * v[.., c]                m[r] = max(j) where(inside[r, j], s[r, j], -inf) ...

A ragged reduction such as `s` is then computed once for all its readers, and rows share their loads in register tiles.
Rows that share nothing go one at a time, if each is long.

A product is masked by a zero in one factor, so a NaN outside a row's range could reach its sum. If a sum is NaN, or
the hulls are much larger than the ranges, the reductions run again as they were written.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce

from einkern.compiler import costs
from einkern.compiler.measures import elements, expressions_of, has_reuse, length, readers, volume
from einkern.compiler.passes import stored
from einkern.ir import affine, build, control, ranges, traverse
from einkern.ir.dtypes import INT32, INT64
from einkern.ir.nodes import (
    Apply,
    Axis,
    Combiner,
    Expr,
    Extent,
    Load,
    LoopCounter,
    Node,
    Program,
    Scatter,
    Size,
    Stage,
    Tensor,
    Within,
)
from einkern.ir.ranges import Range

_WIDEST = 512  # a schedule takes a hull for no wider than this
_SMALL = 1 << 20  # elements that a block may hold, however small the operands are

Member = Stage | Scatter
Roles = dict[Axis, Axis]  # from each row of the range to the axis of a tensor that stands for it


def sweep_ranges(program: Program) -> Program:
    tried: set[Node] = set()
    while True:
        order = traverse.tensors(*program.results)
        families: dict[tuple[Expr, ...], list[Member]] = defaultdict(list)
        for node in order:
            if (
                isinstance(node, Member)
                and len(spans := ranges.unwrap(node.body)[0]) == 1
                and not ranges.is_ragged(node)
            ):
                families[spans[0][:3]] += [node] if spans[0].axis not in tried and _ragged_reductions(node) else []
        binders = next(filter(None, families.values()), None)
        if binders is None:
            return program
        family = _Family(binders, order)
        swept = family.swept(program)
        if swept is None:
            tried.add(family.span.axis)
        else:
            program = replace(program, results=traverse.rewrite(program.results, lambda *_: None, swept))
            tried.add(family.spare)


def _terms(node: Member) -> Sequence[Expr]:
    return node.children[isinstance(node, Scatter) :]  # type: ignore[return-value]


def _sources(node: Member) -> list[Tensor]:
    return [load.tensor for load in traverse.loads(*_terms(node))]


def _ragged_sources(*roots: Member) -> list[Stage]:
    def ragged(node: Member) -> list[Stage]:
        return [source for source in _sources(node) if isinstance(source, Stage) and ranges.is_ragged(source)]

    return [node for node in traverse.postorder(roots, ragged) if isinstance(node, Stage) and node not in roots]


def _ragged_reductions(*roots: Member) -> list[Stage]:
    return [stage for stage in _ragged_sources(*roots) if stage.over]


class _Family:
    """Those of `binders` that can run together, with the row statistics that pass between them."""

    def __init__(self, binders: Sequence[Member], order: Sequence[Tensor]) -> None:
        self.span = ranges.unwrap(binders[0].body)[0][0]
        self.rows = sorted(self.span.rows, key=length)
        self.roles: dict[Tensor, Roles] = {}  # of the tensors that can be computed a few rows at a time
        late: set[Node] = set()  # what needs more than its own rows of some binder, and so waits for the sweep to end
        self.binders: list[Member] = []
        for node in traverse.nodes(*order):
            if not isinstance(node, Member):
                late.update(
                    [node]
                    if any(
                        child in late or (child in self.roles and not isinstance(node, Load)) for child in node.children
                    )
                    else ()
                )
                continue
            loads = [load for load in traverse.loads(*_terms(node)) if load.tensor in self.roles]
            is_own = node in binders or (ranges.is_ragged(node) and self.span.axis in node.axes)
            roles = {row: row for row in self.rows} if is_own else self._inherited(node, loads)
            fits = (
                roles is not None
                and all(self._reads_own_rows(load, roles) for load in loads)
                and late.isdisjoint(_terms(node))
            )
            if fits and node in binders:
                self.binders.append(node)
            if fits and roles is not None and isinstance(node, Stage) and set(roles.values()) <= set(node.axes):
                self.roles[node] = roles
            elif (
                is_own
                or not late.isdisjoint(node.children)
                or any(load.tensor in self.roles for load in traverse.loads(*expressions_of(node)))
            ):
                late.add(node)
        self.spare = Axis(self.span.axis.name, self.span.axis.extent)  # marks what has been swept already

    def _inherited(self, node: Member, loads: Sequence[Load]) -> Roles | None:
        if (
            not loads
            or not isinstance(node, Stage)
            or has_reuse(node.body, node.axes + node.over)
            or isinstance(node.body, Within)
        ):
            return None
        source = loads[0].tensor
        assert isinstance(source, Stage)
        places = {row: loads[0].subscripts[source.axes.index(axis)] for row, axis in self.roles[source].items()}
        roles = {row: at for row, at in places.items() if isinstance(at, Axis) and at.extent == row.extent}
        return roles if len(set(roles.values())) == len(self.rows) and not ranges.is_ragged(node) else None

    def _reads_own_rows(self, load: Load, roles: Roles) -> bool:
        assert isinstance(load.tensor, Stage)
        wanted = {axis: roles[row] for row, axis in self.roles[load.tensor].items()} | {self.span.axis: self.span.axis}
        return all(wanted.get(axis, at) is at for axis, at in zip(load.tensor.axes, load.subscripts, strict=True))

    def swept(self, program: Program) -> dict[Node, Node] | None:
        """What replaces each tensor that is needed outside the sweep."""
        if not self.binders or any(row.is_ragged or not length(row) for row in self.rows):
            return None
        members = traverse.postorder(
            self.binders, lambda node: [t for t in _sources(node) if t in self.roles and isinstance(t, Stage)]
        )
        spans = [span for member in members for span in ranges.unwrap(member.body)[0]]
        span = self.span._replace(valid=build.all_of(dict.fromkeys(each.valid for each in spans)))
        is_plain = all(each.axis is span.axis for each in spans) and span.rows == self.span.rows
        if (
            not is_plain
            or any(member.combiner == "set" for member in members)
            or not set(members).isdisjoint(traverse.nodes(*span))
        ):
            return None
        if not (block := _Block.of(span, self.rows, members)):
            return None
        used_by = readers(program.results)
        exits = [
            m
            for m in members
            if not ranges.is_ragged(m) and any(user not in members or m not in _sources(user) for user in used_by[m])
        ]
        totals: Sequence[Tensor] = block.sweep(members, exits, self.roles)
        if block.blocked:
            risky = [total for total in totals if total.dtype.is_float]
            works = build.all_of([block.is_efficient, *map(_has_no_nan, risky)])
            totals = control.unless(works, totals, partial(self._as_written, members, exits))
        return {old: _finished(old, total) for old, total in zip(exits, totals, strict=True)}

    def _as_written(self, members: Sequence[Member], exits: Sequence[Member], true: Expr) -> list[Tensor]:
        copies: dict[Tensor, Tensor] = {}
        moves: dict[Axis, Expr] = {self.span.axis: self.spare}

        def copied(node: Expr, _: Expr) -> Expr | None:
            if isinstance(node, Load) and node.tensor in copies:
                return Load(copies[node.tensor], node.subscripts, node.guarded)
            return (
                Within(node.axis, node.start, node.length, build.apply("and", node.valid, true), node.term)
                if isinstance(node, Within)
                else None
            )

        for member in members:
            *subscripts, body = (
                traverse.substitute(traverse.transform(term, copied), moves) for term in _terms(member)
            )
            axes, over = (
                [self.spare if axis is self.span.axis else axis for axis in group]
                for group in (member.axes, member.over)
            )
            if isinstance(member, Scatter):
                copies[member] = build.scatter(member.shape, over, subscripts, body, _combiner(member))
            else:
                copies[member] = Stage(tuple(axes), tuple(over), member.combiner, body)
        return [copies[member] for member in exits]


def _combiner(member: Member) -> Combiner:
    assert member.combiner and member.combiner != "set"
    return member.combiner


def _finished(member: Member, total: Tensor) -> Stage:
    element = build.load(total, member.axes)
    return (
        build.onto_initial(member, element) if isinstance(member, Scatter) else build.elementwise(member.axes, element)
    )


def _factors(term: Expr, depth: int = 4) -> list[Expr]:
    is_product = isinstance(term, Apply) and term.op == "mul" and depth
    return [factor for operand in term.operands for factor in _factors(operand, depth - 1)] if is_product else [term]


def _has_no_nan(tensor: Tensor) -> Expr:
    axes = build.fresh_axes(tensor.shape)
    element = build.load(tensor, axes)
    peak = Load(Stage((), axes, "maximum" if axes else None, element), (), False)
    return build.apply("eq", peak, peak)


class _Block:
    """One step of the sweep: `height` values of the `blocked` row, if there is one, at one point of the other rows."""

    def __init__(self, span: Range, rows: Sequence[Axis], height: int, most: Extent) -> None:
        self.span, self.blocked = span, rows[-1] if height > 1 else None
        self.grid = [Axis(row.name, affine.pieces(row.extent, height)) if row is self.blocked else row for row in rows]
        self.rows, self.row, steps = rows, Axis("row", height), affine.product(*(axis.extent for axis in self.grid))
        self.step, self.steps = LoopCounter("block", (0, max(affine.greatest(steps) - 1, 0))), steps
        self.width = Size("width", (0, affine.greatest(most)), min(length(span.axis), _WIDEST), most)
        self.low, self.column = Size("low", INT64.limits), Axis(span.axis.name, self.width)
        # The hull of every block is found beforehand.
        which = Axis("block", steps)
        start, count = self._range_at(which)

        def over_rows(combiner: Combiner, value: Expr) -> Expr:
            body = build.where(build.apply("lt", affine.index(0), count), value, build.identity(combiner, INT64))
            return Load(Stage((which,), (self.row,), combiner, body), (which,), False)

        low, high = over_rows("minimum", start), over_rows("maximum", build.apply("add", start, count))
        width = build.where(build.apply("lt", low, high), build.apply("sub", high, low), affine.index(0))
        waste = affine.combine([(width, height), (over_rows("add", count), -costs.SWEPT_WASTE)])
        fits = build.inside([width], [affine.add(most, 1)])
        tests = Stage((), (which,), "add", waste), Stage((), (which,), "minimum", fits)
        self.is_efficient = build.apply(
            "and", build.apply("le", Load(tests[0], (), False), affine.index(0)), Load(tests[1], (), False)
        )
        if not self.blocked:
            self.is_efficient, width, low = (
                build.TRUE,
                *(traverse.substitute(end, {self.row: affine.index(0)}) for end in (count, start)),
            )
        self.origin: Expr = self.low if span.start.axes or span.start.reads else span.start
        self.tables = {self.width: build.elementwise([which], width), self.low: build.elementwise([which], low)}

    @staticmethod
    def of(span: Range, rows: Sequence[Axis], members: Sequence[Member]) -> "_Block | None":
        """None if no read bounds the range, or a block would be too large to hold or too small to pay."""
        position = Axis("position", span.axis.extent)
        absolute = {span.axis: affine.subtract(position, span.start)}
        loads = [
            load for member in members for load in traverse.loads(*_terms(member)) if not ranges.is_ragged(load.tensor)
        ]
        bounds: dict[Extent, bool] = {}  # each with whether neighbouring rows share the read
        for load in (load for load in loads if not load.guarded):
            for at, size in zip(load.subscripts, load.tensor.shape, strict=True):
                if pace := ranges.pace(at, span.axis):
                    most = affine.product(size, math.ceil(1 / pace))
                    bounds[most] = bounds.get(most, False) or (
                        bool(rows) and rows[-1] not in traverse.substitute(load, absolute).axes
                    )
        if not bounds:
            return None
        most = max(bounds, key=bounds.__getitem__)
        inner = [stage for stage in members if isinstance(stage, Stage) and stage.over and ranges.is_ragged(stage)]
        across = [[axis for axis in stage.axes if axis not in rows and not axis.is_ragged] for stage in inner]
        held = max(map(volume, across)) * length(Axis("", most))
        points = max(volume([*axes, *stage.over]) for axes, stage in zip(across, inner, strict=True)) * length(
            span.axis
        )
        room = max(_SMALL, *(elements(load.tensor) for load in loads)) // max(held, 1)
        fewest = costs.FEWEST_SWEPT_ROWS
        height = (
            min(costs.SWEPT_ROWS, room // fewest * fewest, -(-length(rows[-1]) // fewest) * fewest)
            if bounds[most] and length(rows[-1]) >= fewest // 2
            else 1
        )
        height = height or min(room, 1)
        return _Block(span, rows, height, most) if height * points >= costs.SWEPT_POINTS else None

    def _rows_at(self, step: Expr) -> dict[Axis, Expr]:
        corner = build.unravel(step, self.grid)
        return {
            row: affine.combine([(corner[axis], length(self.row)), (self.row, 1)])
            if row is self.blocked
            else corner[axis]
            for row, axis in zip(self.rows, self.grid, strict=True)
        }

    def _range_at(self, step: Expr) -> tuple[Expr, Expr]:
        """The start and the length of each row's range. The last block may have rows that do not exist."""
        values = self._rows_at(step)
        start, count = (
            traverse.guard_loads(traverse.substitute(end, values)) for end in (self.span.start, self.span.steps)
        )
        exists = build.inside([values[self.blocked]], [self.blocked.extent]) if self.blocked else build.TRUE
        return start, build.where(exists, count, affine.index(0))

    def sweep(self, members: Sequence[Member], exits: Sequence[Member], roles: dict[Tensor, Roles]) -> list[Tensor]:
        blocks, writes = dict[Tensor, tuple[Stage, list[int]]](), []
        for member in members:
            block, places = self._block(member, roles.get(member) or {row: row for row in self.rows}, blocks)
            if member in exits:
                element, axes = build.load(block, block.axes), build.fresh_axes(member.shape)
                rows = Scatter(axes, build.const(0, member.dtype), block.axes, places, "set", element)
                writes.append(
                    rows
                    if member in roles
                    else build.scatter(member.shape, block.axes, places, element, _combiner(member))
                )
        at = affine.index(0), affine.add(self.step, 1)
        sizes = {
            size: (build.load(table, at[:1], True), build.load(table, at[1:], True))
            for size, table in self.tables.items()
        }
        return control.sweep(self.step, self.steps, sizes, (self.is_efficient, build.TRUE), writes)

    def _block(
        self, member: Member, roles: Roles, blocks: dict[Tensor, tuple[Stage, list[int]]]
    ) -> tuple[Stage, tuple[Expr, ...]]:
        """The block's part of `member`, which it also notes in `blocks`, and where that part goes."""
        span, rows = self.span, self._rows_at(self.step)
        own = {roles[row]: self.row if row is self.blocked else None for row in self.rows} | {span.axis: self.column}
        offset = affine.combine([(self.origin, 1), (self.column, 1), (span.start, -1)])
        values = {roles[row]: at for row, at in rows.items()}

        def from_block(node: Expr, _: Expr) -> Expr | None:
            if not (isinstance(node, Load) and node.tensor in blocks):
                return None
            stage, dims = blocks[node.tensor]
            subscripts = (node.subscripts[dim] for dim in dims)
            return build.load(
                stage, [(own.get(at) or at) if isinstance(at, Axis) else at for at in subscripts], node.guarded
            )

        def guarded(node: Expr, _: Expr) -> Expr | None:
            """The hull is in bounds, if the subscript is the same for every row."""
            if isinstance(node, Load) and any(self.row in at.axes for at in node.subscripts):
                pairs = [
                    (at, size)
                    for at, size in zip(node.subscripts, node.tensor.shape, strict=True)
                    if self.row in at.axes
                ]
                return Load(
                    node.tensor,
                    node.subscripts,
                    node.guarded or build.inside(*zip(*pairs, strict=True)) is not build.TRUE,
                )
            return None

        def moved(root: Expr) -> Expr:
            root = traverse.substitute(traverse.transform(root, from_block), {span.axis: offset})
            return traverse.transform(traverse.substitute(root, values), guarded)

        spans, term = ranges.unwrap(member.body)
        places = tuple(map(moved, member.subscripts if isinstance(member, Scatter) else member.axes))
        everything = member.over if isinstance(member, Scatter) else (*member.axes, *member.over)
        points = [new for axis in everything if (new := own.get(axis, axis))]
        kept = (
            {axis for at in places for axis in at.axes}
            if isinstance(member, Scatter)
            else {own.get(axis, axis) for axis in member.axes}
        )
        axes, over = ([axis for axis in points if (axis in kept) == keeps] for keeps in (True, False))
        body = self._masked(moved(term), _combiner(member)) if spans and self.blocked else moved(term)
        stage = Stage(tuple(axes), tuple(over), _combiner(member) if over else None, body)
        blocks[member] = stage, [dim for dim, axis in enumerate(member.axes) if own.get(axis, axis)]
        return stage, places

    @cached_property
    def _inside(self) -> Expr:
        start, count = self._range_at(self.step)
        first = affine.subtract(start, self.origin)
        dtype = INT32 if self.width.bounds[1] < INT32.limits[1] else INT64
        first, last = (
            stored(build.cast(build.clamp(end, 0, self.width), dtype), [self.row])
            for end in (first, affine.add(first, count))
        )
        column = build.cast(self.column, dtype)
        return build.apply("and", build.apply("le", first, column), build.apply("lt", column, last))

    def _masked(self, term: Expr, combiner: Combiner) -> Expr:
        inside = self._inside
        factors = _factors(term) if combiner == "add" and term.dtype.is_float else [term]
        shared = [factor for factor in factors if not factor.axes >= inside.axes]
        own = [factor for factor in factors if factor not in shared]
        if not own or all(factor.axes <= own[0].axes for factor in shared):
            own, shared = [term], []
        times = partial(build.apply, "mul")
        return reduce(times, shared, build.where(inside, reduce(times, own), build.identity(combiner, term.dtype)))
