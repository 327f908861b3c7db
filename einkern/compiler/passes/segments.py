"""A scatter as a sort and a segmented reduction.

    t = scatter(n, d) [ids[n], d] += v[n, d]    becomes    order = sort(n) by ids[n]
                                                           t[i, d] = sum(p in the run of i) v[order[p], d]

Each place is then a sum like any other: it has its own task, accumulators in registers, and blocked additions.
"""

from collections.abc import Sequence
from functools import cached_property

from einkern.compiler.measures import extent_of, known
from einkern.compiler.passes import stored
from einkern.ir import affine, build, ordering, ranges, traverse
from einkern.ir.dtypes import INT64, DType, counting_to
from einkern.ir.nodes import Apply, Axis, Carry, Disjoint, Expr, Load, Ragged, Recurrence, Scatter, Stage, Tensor


class Sorted:
    """The points of `axes` in order of their keys. A key numbers one of `places`, or is one more than the last."""

    def __init__(self, axes: Sequence[Axis], subscripts: Sequence[Expr], places: Sequence[Axis]) -> None:
        self.axes, self.point, self.last = axes, Axis("point", extent_of(axes)), extent_of(places)
        chosen = [traverse.substitute(subscript, build.unravel(self.point, axes)) for subscript in subscripts]
        lands = build.inside(chosen, [place.extent for place in places])
        self.dtype = counting_to(affine.greatest(self.last))
        key = build.cast(build.where(lands, build.ravel(chosen, places), affine.index(self.last)), self.dtype)
        # The clamp shows how few digits it has.
        self.key = build.clamp(build.cast(stored(key, [self.point]), INT64), 0, self.last)
        self.order = ordering.sort((), self.point, self.point.extent, build.cast(self.key, self.dtype))

    def at(self, value: Expr, rank: Expr) -> Expr:
        """`value` at the point with this rank."""
        return traverse.substitute(value, build.unravel(Load(self.order, (rank,), False), self.axes))

    def key_at(self, rank: Expr) -> Expr:
        return traverse.substitute(self.key, {self.point: Load(self.order, (rank,), False)})

    @cached_property
    def counts(self) -> Tensor:
        return build.scatter([affine.extent(affine.add(self.last, 1))], [self.point], [self.key], affine.index(1))

    @cached_property
    def starts(self) -> Tensor:
        """The first rank with each key."""
        key = Axis("key", self.counts.shape[0])
        return sums_before((), key, build.load(self.counts, [key]))


def sums_before(axes: Sequence[Axis], along: Axis, value: Expr) -> Recurrence:
    """The exclusive prefix sums of integers."""
    before = Carry(value.dtype)
    return Recurrence(
        tuple(axes), along, before, build.const(0, value.dtype), Apply("add", (before, value), value.dtype)
    )


class Segments:
    """The axes of `row` go straight through to the result. All others decide the place, and are sorted by it."""

    def __init__(self, scatter: Scatter, wide: DType | None = None) -> None:
        """`wide` is the type in which to combine each run, unless that is a contraction."""
        self.scatter, self.wide, subscripts = scatter, wide, scatter.subscripts
        self.row: dict[Axis, Expr] = {
            at: own
            for at, own in zip(subscripts, scatter.axes, strict=True)
            if isinstance(at, Axis) and at.extent == own.extent and sum(at in other.axes for other in subscripts) == 1
        }
        self.dims = [dim for dim, at in enumerate(subscripts) if at not in self.row]
        self.places = [scatter.axes[dim] for dim in self.dims]
        keyed = [axis for axis in scatter.over if axis not in self.row]
        self.sorted = Sorted(keyed, [subscripts[dim] for dim in self.dims], self.places)

    def by_place(self) -> Tensor:
        """Every place looks up its run."""
        key = [build.ravel(self.places, self.places)]
        start, count = (build.load(table, key) for table in (self.sorted.starts, self.sorted.counts))
        totals = self._totals(self.places, start, count, known(self.sorted.last))
        return build.onto_initial(self.scatter, Load(totals, (*self.places, *self.row.values()), False))

    def by_run(self) -> Scatter:
        """Every run writes once to its place, so the places that get nothing cost nothing."""
        point, scatter = self.sorted.point, self.scatter
        key = stored(self.sorted.key_at(point), [point])

        def key_at(at: Expr) -> Expr:
            return traverse.guard_loads(traverse.substitute(key, {point: at}))

        is_first = build.apply("eq", point, affine.index(0))
        begins = build.apply("or", is_first, build.apply("ne", key_at(affine.add(point, -1)), key))
        stop = ordering.bisect([point], point.extent, lambda at: build.apply("le", key_at(at), key))
        count = build.where(begins, affine.subtract(stop, point), affine.index(0))
        totals = self._totals([point], point, count, known(point.extent))
        subscripts = list(scatter.subscripts)
        for dim in self.dims:
            subscripts[dim] = build.where(begins, self.sorted.at(subscripts[dim], point), affine.index(-1))
        total = Load(totals, totals.axes, False)
        return Disjoint(scatter.axes, scatter.initial, totals.axes, tuple(subscripts), scatter.combiner, total)

    def last_of_each_run(self) -> Scatter:
        """For a scatter that sets."""
        point, scatter = self.sorted.point, self.scatter
        key = stored(self.sorted.key_at(point), [point])
        following = traverse.guard_loads(traverse.substitute(key, {point: affine.add(point, 1)}))
        is_last = build.apply("eq", affine.add(point, 1), affine.index(point.extent))
        ends = build.apply("or", is_last, build.apply("ne", following, key))
        subscripts = [self.sorted.at(subscript, point) for subscript in scatter.subscripts]
        subscripts[self.dims[0]] = build.where(ends, subscripts[self.dims[0]], affine.index(-1))
        body = self.sorted.at(scatter.body, point)
        return Disjoint(scatter.axes, scatter.initial, (point, *self.row), tuple(subscripts), "set", body)

    def _totals(self, runs: list[Axis], start: Expr, count: Expr, how_many: int) -> Stage:
        scatter, point = self.scatter, self.sorted.point
        assert scatter.combiner != "set"
        step = Axis("run", Ragged.about("run", max(known(point.extent) // how_many, 2)))
        term, wide = self.sorted.at(scatter.body, point), self.wide
        match term:
            case Apply("mul", factors) if all(
                not factor.axes.issuperset(self.row) and not factor.axes.isdisjoint(self.row) for factor in factors
            ):
                term = build.apply("mul", *(stored(factor, [point, *self.row]) for factor in factors))  # a contraction
                wide = None
        # What is the same along a row is put in order first: a chain of loads would hold up the row's own.
        row = self.row.keys()
        parts = traverse.postorder([term], lambda node: () if row.isdisjoint(node.axes) else node.operands)
        chained = [part for part in parts if row and row.isdisjoint(part.axes) and len(traverse.loads(part)) > 1]
        term = traverse.replace(term, {part: stored(part, [point]) for part in chained})
        body = traverse.substitute(term, {point: affine.add(start, step)})
        span = ranges.Range(step, start, build.clamp(count, 0, point.extent))
        body = ranges.within([span], build.cast(body, wide or body.dtype))
        totals = Stage((*runs, *self.row), (step,), scatter.combiner, body)
        return (
            build.elementwise(totals.axes, build.cast(Load(totals, totals.axes, False), term.dtype)) if wide else totals
        )
