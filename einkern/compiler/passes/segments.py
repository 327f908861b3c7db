"""A scatter as a sort and a segmented reduction.

    t = scatter(n, d) [ids[n], d] += v[n, d]    becomes    order = sort(n) by ids[n]
                                                           t[i, d] = sum(p in the run of i) v[order[p], d]

Each place is then a sum like any other: it has its own task, accumulators in registers, and blocked additions.
"""

from einkern.compiler.measures import extent_of, has_reuse, known
from einkern.compiler.passes import stored
from einkern.ir import affine, build, ordering, ranges, traverse
from einkern.ir.dtypes import INT32, INT64
from einkern.ir.nodes import Apply, Axis, Expr, Load, Ragged, Scatter, Stage, Tensor


class Segments:
    """The axes of `row` go straight through to the result. All others decide the place, and are sorted by it."""

    def __init__(self, scatter: Scatter) -> None:
        self.scatter, subscripts = scatter, scatter.subscripts
        self.row: dict[Axis, Expr] = {
            at: own
            for at, own in zip(subscripts, scatter.axes, strict=True)
            if isinstance(at, Axis) and at.extent == own.extent and sum(at in other.axes for other in subscripts) == 1
        }
        self.dims = [dim for dim, at in enumerate(subscripts) if at not in self.row]
        self.keyed = [axis for axis in scatter.over if axis not in self.row]
        self.places = [scatter.axes[dim] for dim in self.dims]
        self.point, count = Axis("point", extent_of(self.keyed)), extent_of(self.places)
        chosen = [traverse.substitute(subscripts[dim], build.unravel(self.point, self.keyed)) for dim in self.dims]
        lands = build.inside(chosen, [place.extent for place in self.places])
        key = build.clamp(build.where(lands, build.ravel(chosen, self.places), affine.index(count)), 0, count)
        narrow = build.cast(key, INT32 if affine.greatest(count) < INT32.limits[1] else INT64)
        self.key = build.clamp(build.cast(stored(narrow, [self.point]), INT64), 0, count)  # shows how few digits it has
        self.order = ordering.sort((), self.point, self.point.extent, build.cast(self.key, narrow.dtype))
        self.sorted_key = traverse.substitute(self.key, {self.point: Load(self.order, (self.point,), False)})

    def by_place(self) -> Tensor:
        """Every place looks up its run."""
        point, shape, flat = self.point, [extent_of(self.places)], [build.ravel(self.places, self.places)]
        starts = build.scatter(shape, [point], [self.sorted_key], point, "minimum")
        counts = build.scatter(shape, [point], [self.key], affine.index(1))
        totals = self._totals(self.places, build.load(starts, flat), build.load(counts, flat), known(shape[0]))
        subscripts = (*self.places, *self.row.values())
        return build.onto_initial(self.scatter, Load(totals, subscripts, False))

    def by_run(self) -> Tensor:
        """Every run writes once to its place, so the places that get nothing cost nothing."""
        point, scatter = self.point, self.scatter
        key = stored(self.sorted_key, [point])

        def key_at(at: Expr) -> Expr:
            return traverse.guard_loads(traverse.substitute(key, {point: at}))

        is_first = build.apply("eq", point, affine.index(0))
        begins = build.apply("or", is_first, build.apply("ne", key_at(affine.add(point, -1)), key))
        stop = ordering.bisect([point], point.extent, lambda at: build.apply("le", key_at(at), key))
        count = build.where(begins, affine.subtract(stop, point), affine.index(0))
        totals = self._totals([point], point, count, known(point.extent))
        subscripts = list(scatter.subscripts)
        for dim in self.dims:
            subscripts[dim] = build.where(begins, self._at(subscripts[dim], point), affine.index(-1))
        total = Load(totals, totals.axes, False)
        return Scatter(scatter.axes, scatter.initial, totals.axes, tuple(subscripts), scatter.combiner, total)

    def _totals(self, runs: list[Axis], start: Expr, count: Expr, how_many: int) -> Stage:
        scatter, point = self.scatter, self.point
        assert scatter.combiner != "set"
        step = Axis("run", Ragged.about("run", max(known(point.extent) // how_many, 2)))
        term = self._at(scatter.body, point)
        match term:
            case Apply("mul", factors) if has_reuse(scatter.body, scatter.over):
                term = build.apply("mul", *(stored(factor, [point, *self.row]) for factor in factors))  # packed
        body = traverse.substitute(term, {point: affine.add(start, step)})
        span = ranges.Range(step, start, build.clamp(count, 0, point.extent))
        return Stage((*runs, *self.row), (step,), scatter.combiner, ranges.within([span], body))

    def _at(self, value: Expr, rank: Expr) -> Expr:
        """`value` at the point with this rank in the order."""
        return traverse.substitute(value, build.unravel(Load(self.order, (rank,), False), self.keyed))
