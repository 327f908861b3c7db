"""Evaluates a scalar expression over a register tile: unrolled along some axes, across lanes along one.

Each access becomes whatever its offsets allow: a broadcast, a contiguous load, a few loads and a shuffle, a
transposed block, or at worst a gather.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from typing import NamedTuple

from einkern.compiler.cpu import shuffles
from einkern.compiler.elementary import expand
from einkern.compiler.measures import ceil_div, length
from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import BOOL, INT32, INT64, DType
from einkern.ir.loops import Buffer, Fetch, Lanes, Write
from einkern.ir.nodes import Affine, Apply, Axis, Const, Expr, Load, Tensor
from einkern.ir.operators import COMPARISONS, External
from einkern.ir.target import Target

MOST_WINDOWS = 4  # loads that one shuffled vector may be made from
SHORTEST_TRANSPOSE = 4

Point = tuple[int, ...]  # a value for each unrolled axis, then which vector
Locate = Callable[[Tensor, Sequence[Expr]], tuple[Buffer, Expr]]


class _Access(NamedTuple):
    buffer: Buffer
    offset: Expr
    guard: Expr


class _Index(NamedTuple):
    """An integer across lanes: `base + steps[lane] + rest[lane]`."""

    base: Expr
    steps: tuple[int, ...]
    rest: Expr | None


@dataclass
class Vectoriser:
    rows: tuple[Axis, ...]
    lane: Axis | None
    lanes: int
    locate: Locate
    target: Target
    limit: Expr | None = None  # how many lanes there really are, if that is known only at run time
    _values: dict[tuple[Expr, Point], Expr] = field(default_factory=dict, init=False)
    _projections: dict[frozenset[Axis], dict[Point, Point]] = field(default_factory=dict, init=False)
    _moves: dict[Expr, list[int] | None] = field(default_factory=dict, init=False)  # for a step along each row
    _corners: dict[tuple[Expr, int], _Index] = field(default_factory=dict, init=False)  # in the first row, by vector
    _accesses: dict[Load, _Access] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.axes = (*self.rows, self.lane)
        self.within = build.apply("lt", self.lane, self.limit) if self.lane and self.limit else build.TRUE
        self.limited = self.lane
        self.local = frozenset(axis for axis in self.axes if axis)
        vectors = ceil_div(length(self.lane), self.lanes) if self.lane else 1
        self.counts = (*map(length, self.rows), vectors)
        self.points: list[Point] = list(itertools.product(*map(range, self.counts)))

    def define(self, node: Expr, values: Sequence[Expr]) -> None:
        for point, value in zip(self.points, values, strict=True):
            self._values[node, self._seen_by(node)[point]] = value

    def evaluate(self, root: Expr) -> list[Expr]:
        """`root` at each point: a scalar where it does not depend on the lane."""
        # Operands go first, so that the recursion in `_at` stays shallow.
        for node in traverse.postorder([root], self._unevaluated_operands):
            if isinstance(node, Apply) and (node.reads or node.dtype.is_float or not affine.as_division(node)):
                for point in dict.fromkeys(self._seen_by(node).values()):
                    self._at(node, point)
        return [self._at(root, point) for point in self.points]

    def streaming_order(self, loads: Sequence[Load]) -> list[int]:
        """The points, so that each value of the load with the most is needed only briefly, and takes no register."""
        seen = [list(self._seen_by(load).values()) for load in loads]
        busiest = max(sorted(seen, reverse=True), key=lambda parts: len(set(parts)), default=self.points)
        return sorted(range(len(self.points)), key=busiest.__getitem__)

    def is_uniform(self, value: Expr) -> bool:
        """Whether `value` is the same all over the tile, and no store can change it."""
        return not value.reads and self.local.isdisjoint(value.axes)

    def active(self, point: Point) -> Expr:
        """Which lanes are inside the tile."""
        return _both(self._at(self.within, point), _prefix(self._count(point), self.lanes))

    def writes(self, tensor: Tensor, subscripts: Sequence[Expr], guard: Expr, values: Sequence[Expr]) -> list[Write]:
        access = _Access(*self.locate(tensor, subscripts), _both(guard, self.within))
        return self._writes(access, dict(zip(self.points, values, strict=True)))

    def addresses(self, load: Load) -> list[tuple[Buffer, Expr]]:
        """Where the first lane of `load` lies, at each point."""
        buffer, offset = self.locate(load.tensor, load.subscripts)
        return [(buffer, self._index(offset, point).base) for point in dict.fromkeys(self._seen_by(load).values())]

    def narrowed(self, node: Expr) -> Vectoriser:
        """The part of the tile that `node` varies over."""
        rows = tuple(row for row in self.rows if row in node.axes)
        if self.lane in node.axes:
            return replace(self, rows=rows)
        return Vectoriser(rows, None, 1, self.locate, self.target)

    def adopt(self, node: Expr, values: Sequence[Expr]) -> None:
        """As `define`, given the values at the points of `narrowed(node)`."""
        points = dict.fromkeys(self._seen_by(node).values())
        self._values.update({(node, point): value for point, value in zip(points, values, strict=True)})

    def _unevaluated_operands(self, node: Expr) -> Sequence[Expr]:
        return () if (node, self.points[0]) in self._values else node.operands

    def _seen_by(self, node: Expr) -> dict[Point, Point]:
        """Each point, with 0 along the axes that `node` does not depend on."""
        if node.axes not in self._projections:
            uses = tuple([axis in node.axes for axis in self.axes])
            self._projections[node.axes] = _projections(self.counts, uses)
        return self._projections[node.axes]

    def _count(self, point: Point) -> int:
        return min(length(self.lane) - point[-1] * self.lanes, self.lanes) if self.lane else 1

    def _at(self, node: Expr, point: Point) -> Expr:
        if type(node) is Const:
            return node
        key = (node, self._seen_by(node)[point])
        if (value := self._values.get(key)) is None:
            value = self._values[key] = self._compute(*key)
        return value

    def _compute(self, node: Expr, point: Point) -> Expr:
        if isinstance(node, Load):
            if node not in self._accesses:
                guard = build.inside(node.subscripts, node.tensor.shape) if node.guarded else build.TRUE
                guard = _both(guard, self.within) if self.limited in node.axes else guard
                self._accesses[node] = _Access(*self.locate(node.tensor, node.subscripts), guard)
            return self._fetch(self._accesses[node], node, point)
        if isinstance(node, Axis | Affine):
            return self._integer(node, point, INT64)
        if not isinstance(node, Apply):
            return node
        if self.lane in node.axes and all(_is_small_index(arg) for arg in node.args):
            if node.op in COMPARISONS:
                return self._compare(node, point)
            if node.op == "cast" and node.dtype is not BOOL:
                return build.cast(self._integer(node.args[0], point, INT32), node.dtype)
        args = [self._at(arg, point) for arg in node.args]
        if node.op == "and" and node.dtype is BOOL and not node.reads:
            return _both(*args)
        if isinstance(node.op, External):
            # A user's function sees only real arguments: the spare lanes repeat the first.
            args = [build.where(self.active(point), arg, _reorder(arg, [0] * self.lanes)) for arg in args]
        value = traverse.with_operands(node, args)
        if value.lanes > 1 and isinstance(value, Apply) and affine.as_division(value):
            return expand(value.op, value.args, value.dtype, self.target) or value
        return value

    def _index(self, value: Expr, point: Point) -> _Index:
        """Most integers only move by a constant from one point to another, so those are worked out once."""
        if value not in self._moves:
            terms = dict(affine.terms(value)[0])
            is_linear = all(term in self.local or self.local.isdisjoint(term.axes) for term in terms)
            self._moves[value] = [terms.get(row, 0) for row in self.rows] if is_linear else None
        if (moves := self._moves[value]) is None:
            return self._index_at(value, point)
        if (value, point[-1]) not in self._corners:
            self._corners[value, point[-1]] = self._index_at(value, (*[0] * len(moves), point[-1]))
        base, steps, rest = self._corners[value, point[-1]]
        return _Index(affine.shifted(base, sum(map(operator.mul, moves, point))), steps, rest)

    def _index_at(self, value: Expr, point: Point) -> _Index:
        terms, offset = affine.terms(value)
        scalars: list[tuple[Expr | int, int]] = []
        steps, rest = [0] * self.lanes, None
        start, count = point[-1] * self.lanes, self._count(point)
        lanes = [*range(start, start + count), *[start + count - 1] * (self.lanes - count)]
        for term, factor in terms:
            if term in self.rows:
                offset += factor * point[self.rows.index(term)]
            elif self.lane not in term.axes:
                scalars.append((term if isinstance(term, Axis) else self._at(term, point), factor))
            elif (known := self._across_lanes(term, point, lanes)) is not None:
                steps = [step + factor * n for step, n in zip(steps, known, strict=True)]
            else:
                part = self._at(term, point)
                part = part if factor == 1 else build.apply("mul", part, affine.index(factor))
                rest = part if rest is None else build.apply("add", rest, part)
        first = steps[0]
        return _Index(affine.combine(scalars, offset + first), tuple(INT64.wrap(n - first) for n in steps), rest)

    def _across_lanes(self, term: Expr, point: Point, lanes: list[int]) -> list[int] | None:
        """The values of `term` in each lane, if they are known now."""
        if term is self.lane:
            return lanes
        if self.lane is None or term.reads or not term.axes <= self.local:
            return None
        fixed = traverse.substitute(term, {row: affine.index(n) for row, n in zip(self.rows, point, strict=False)})
        values = [traverse.substitute(fixed, {self.lane: affine.index(lane)}) for lane in lanes]
        return [value.bounds[0] for value in values] if all(isinstance(value, Const) for value in values) else None

    def _integer(self, value: Expr, point: Point, dtype: DType) -> Expr:
        """`value` in `dtype`, which is known to hold it."""
        base, steps, rest = self._index(value, point)
        total = build.cast(base, dtype)
        if any(steps):
            total = build.apply("add", total, Lanes(tuple(map(dtype.wrap, steps)), dtype))
        return total if rest is None else build.apply("add", total, build.cast(rest, dtype))

    def _compare(self, node: Apply, point: Point) -> Expr:
        difference = affine.subtract(*node.args)
        base, steps, rest = self._index(difference, point)
        if rest is None and isinstance(base, Const):
            zero = affine.index(0)
            tests = [build.apply(node.op, affine.add(base, step), zero) is build.TRUE for step in steps]
            return Lanes(tuple(map(int, tests)), BOOL) if len(set(tests)) > 1 else build.const(tests[0], BOOL)
        if rest is None and any(steps):
            return Apply(node.op, (Lanes(steps, INT32), build.cast(affine.multiply(base, -1), INT32)), BOOL)
        return Apply(node.op, (self._integer(difference, point, INT32), build.const(0, INT32)), BOOL)

    def _mask(self, access: _Access, point: Point) -> Expr:
        return _both(self._at(access.guard, point), _prefix(self._count(point), self.lanes))

    def _fetch(self, access: _Access, node: Load, point: Point) -> Expr:
        buffer, offset, guard = access
        if self.lane not in node.axes:
            return _fetch(buffer, self._index(offset, point).base, self._at(guard, point), 1)
        index = self._index(offset, point)
        base, steps, rest = index
        count = self._count(point)
        if rest is None and steps[:count] == tuple(range(count)):
            return _fetch(buffer, base, self._mask(access, point), self.lanes)
        if rest is None and (value := self._fetch_windows(access, index, point)):
            return value
        if row := self._transposable(offset):
            self._fetch_transposed(access, node, row, point)
            return self._values[node, point]
        return _fetch(buffer, self._offsets(access, point), self._mask(access, point), self.lanes)

    def _offsets(self, access: _Access, point: Point) -> Expr:
        narrow = _is_small_index(access.offset)
        return shuffles.broadcast(self._integer(access.offset, point, INT32 if narrow else INT64), self.lanes)

    def _fetch_windows(self, access: _Access, index: _Index, point: Point) -> Expr | None:
        """Loads the few stretches of memory that hold all the lanes, and shuffles them into place."""
        steps, starts = index.steps[: self._count(point)], list[int]()
        for step in sorted(steps):
            if not starts or step >= starts[-1] + self.lanes:
                starts.append(step)
        if len(starts) > 1:  # ending on the last lane's element, it needs no mask
            starts[-1] = max(steps) + 1 - self.lanes
        guard = self._at(access.guard, point)
        repeats = max(map(steps.count, steps))
        if len(starts) > MOST_WINDOWS or (guard.lanes > 1 and repeats > MOST_WINDOWS):
            return None
        windows = []
        for start in starts:
            if guard.lanes > 1:  # an element is read if any lane that takes it is within the guard
                users = [[lane for lane, step in enumerate(steps) if step == start + n] for n in range(self.lanes)]
                wanted = (
                    _reorder(guard, [some[n % len(some)] if some else 0 for some in users]) for n in range(repeats)
                )
                mask = _both(reduce(_either, wanted), Lanes(tuple(int(bool(some)) for some in users), BOOL))
            else:
                mask = _both(guard, _prefix(max(n for n in steps if n < start + self.lanes) - start + 1, self.lanes))
            window = _fetch(access.buffer, affine.add(index.base, start), mask, self.lanes)
            windows.append(shuffles.broadcast(window, self.lanes))
        homes = [max(n for n, start in enumerate(starts) if start <= step) for step in index.steps]
        value = shuffles.pick(windows, [(n, step - starts[n]) for n, step in zip(homes, index.steps, strict=True)])
        return build.where(guard, value, build.const(0, value.dtype)) if guard.lanes > 1 < repeats else value

    def _transposable(self, offset: Expr) -> Axis | None:
        rows = [row for row in self.rows if length(row) >= SHORTEST_TRANSPOSE and affine.coefficient(offset, row) == 1]
        return rows[0] if rows and self.lanes > 1 else None

    def _swapped(self, row: Axis) -> Vectoriser:
        """The same tile with its lanes along `row`."""
        assert self.lane
        lanes = min(1 << (length(row) - 1).bit_length(), self.lanes)
        other = Vectoriser(tuple(self.lane if a is row else a for a in self.rows), row, lanes, self.locate, self.target)
        other.within, other.limited = self.within, self.limited  # for the loads within a subscript
        return other

    def _block(self, swapped: Vectoriser, point: Point) -> tuple[list[Point], list[Point]]:
        """The points here, and those in `swapped`, of the block of the tile that `point` lies in."""
        assert swapped.lane
        at = self.rows.index(swapped.lane)
        block, vector = point[at] // swapped.lanes, point[-1]
        there = [(*point[:at], vector * self.lanes + n, *point[at + 1 : -1], block) for n in range(self._count(point))]
        here = [(*point[:at], block * swapped.lanes + n, *point[at + 1 :]) for n in range(swapped._count(there[0]))]
        return here, there

    def _fetch_transposed(self, access: _Access, node: Load, row: Axis, point: Point) -> None:
        swapped = self._swapped(row)
        here, there = self._block(swapped, point)
        rows = [
            _fetch(access.buffer, swapped._index(access.offset, p).base, swapped._mask(access, p), swapped.lanes)
            for p in there
        ]
        columns = shuffles.transpose(_filled(rows, self.lanes, swapped.lanes))
        self._values.update({(node, p): column for p, column in zip(here, columns, strict=False)})

    def _writes(self, access: _Access, values: dict[Point, Expr]) -> list[Write]:
        writes: list[Write] = []
        while values:
            point = next(iter(values))
            base, steps, rest = self._index(access.offset, point)
            is_contiguous = rest is None and steps[: self._count(point)] == tuple(range(self._count(point)))
            if not is_contiguous and (row := self._transposable(access.offset)):
                swapped = self._swapped(row)
                here, there = self._block(swapped, point)
                columns = shuffles.transpose(_filled([values.pop(p) for p in here], swapped.lanes, self.lanes))
                writes += swapped._writes(access, dict(zip(there, columns, strict=False)))
                continue
            value, mask = shuffles.broadcast(values.pop(point), self.lanes), self._mask(access, point)
            offset = base if is_contiguous else self._offsets(access, point)
            if mask is not build.FALSE:
                writes.append(Write(access.buffer, offset, value, _spread(mask, self.lanes)))
        return writes


def vector_lanes(root: Expr, vector: Axis | None, target: Target, is_product: bool = False) -> int:
    """As many as its widest type allows. What is wider within the factors of a contraction is left to their copies."""
    if vector is None:
        return 1
    nodes = [root] if is_product else traverse.subexpressions(root)
    varying = [node for node in nodes if vector in node.axes and (node.reads or node is root)]
    floats = [node.dtype.size for node in varying if node.dtype.is_float]
    widest = max([4, *(floats or [node.dtype.size for node in varying])])
    return min(target.vector_bytes // widest, 1 << (length(vector) - 1).bit_length())


@lru_cache(maxsize=256)
def _projections(counts: tuple[int, ...], uses: tuple[bool, ...]) -> dict[Point, Point]:
    return {point: tuple(map(operator.mul, point, uses)) for point in itertools.product(*map(range, counts))}


def _is_small_index(value: Expr) -> bool:
    return value.dtype is INT64 and value.bounds[0] > -(1 << 30) and value.bounds[1] < 1 << 30


def _fetch(buffer: Buffer, offset: Expr, mask: Expr, lanes: int) -> Expr:
    return build.const(0, buffer.dtype) if mask is build.FALSE else Fetch(buffer, offset, _spread(mask, lanes), lanes)


def _spread(mask: Expr, lanes: int) -> Expr | None:
    return None if mask is build.TRUE else shuffles.broadcast(mask, lanes)


def _prefix(count: int, lanes: int) -> Expr:
    return build.TRUE if count == lanes else Lanes(tuple(int(lane < count) for lane in range(lanes)), BOOL)


def _both(first: Expr, second: Expr) -> Expr:
    """What is known of each lane comes last, as one constant."""
    match first, second:
        case Lanes(), Lanes():
            return Lanes(tuple(map(min, first.values, second.values)), BOOL)
        case Apply("and", (rest, Lanes() as known)), Lanes():
            return _both(rest, _both(known, second))
        case Apply("and", (rest, Lanes() as known)), _:
            return _both(_both(rest, second), known)
        case _, Apply("and", (rest, Lanes() as known)):
            return _both(_both(first, rest), known)
        case Lanes(), _:
            return build.apply("and", second, first)
    return build.apply("and", first, second)


def _either(first: Expr, second: Expr) -> Expr:
    if isinstance(first, Lanes) and isinstance(second, Lanes):
        return Lanes(tuple(map(max, first.values, second.values)), BOOL)
    return build.apply("or", first, second)


def _reorder(value: Expr, picks: list[int]) -> Expr:
    """A shuffle, done on the constants where `value` is a test of indices."""
    if value.lanes == 1:
        return value
    if isinstance(value, Lanes):
        return Lanes(tuple(value.values[n] for n in picks), value.dtype)
    if isinstance(value, Apply) and value.dtype is BOOL and not value.reads:
        return Apply(value.op, tuple(_reorder(arg, picks) for arg in value.args), value.dtype)
    return shuffles.pick([value], [(0, n) for n in picks])


def _filled(vectors: list[Expr], count: int, lanes: int) -> list[Expr]:
    """`count` vectors of `lanes` lanes, repeating the last."""
    return [shuffles.broadcast(vectors[min(n, len(vectors) - 1)], lanes) for n in range(count)]
