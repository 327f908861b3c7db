"""Indexed writes: `x.at[subscripts].set(v)` and its relatives, which give a changed copy of `x`."""

from collections.abc import Callable, Sequence
from typing import Any

from einkern.autodiff.extremes import attains
from einkern.errors import ShapeError, TraceError
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.dtypes import BOOL, INT64
from einkern.ir.nodes import Axis, Combiner, Expr, Load, Scatter, Stage, Tensor, Update, in_order
from einkern.language import extents
from einkern.language.binding import bind, free_indices, positional
from einkern.language.operands import lift, spread_over, subscripts_of
from einkern.language.promotion import astype, convert, converted, settled_type, stored
from einkern.language.ranges import require_ends_free, spans_of
from einkern.language.sites import error
from einkern.language.subscripts import picker, select
from einkern.language.value import Value

_ON_BOOLS: dict[Update, Update] = {"add": "maximum", "mul": "minimum"}


class Places:
    """`x.at`, which has to be subscripted."""

    __iter__ = None  # Python would otherwise subscript it for ever

    def __init__(self, value: Value) -> None:
        self._value = value

    def __getitem__(self, key: Any) -> "Writes":
        return Writes(self._value, key)

    def __repr__(self) -> str:
        return f"{self._value}.at"


def _method(combiner: Update, doc: str) -> Callable[..., Value]:
    def method(self: "Writes", values: Any, *, over: Any = (), mode: str = "raise") -> Value:
        return _update(lift(self._value), self._key, combiner, lift(values), over, mode)

    method.__doc__ = doc
    return method


class Writes:
    """`x.at[subscripts]`. Each value of the indices in `over` is one write. With `mode="drop"`, a write that is out of
    bounds is ignored."""

    def __init__(self, value: Value, key: Any) -> None:
        self._value, self._key = value, key

    set = _method("set", "The last write to a place wins, and alone gets its gradient.")
    add = _method("add", "Adds `values` in.")
    multiply = _method("mul", "Multiplies by `values`.")
    max = _method("maximum", "Keeps the greatest. The first of them gets the gradient, `x` counting first.")
    min = _method("minimum", "Keeps the least. The first of them gets the gradient, `x` counting first.")

    def __repr__(self) -> str:
        return f"{self._value}.at[...]"


def scatter_add(shape: Any, subscripts: Any, value: Any, *, over: Any = ()) -> Value:
    """Zeros of `shape`, with `value` added at `subscripts` for every value of the indices in `over`.

    Axes of `shape` that `subscripts` leave over are matched with the positional axes of `value`.
    """
    sizes, items, term = extents.shape(shape), extents.several(subscripts), lift(value)
    if len(items) > len(sizes):
        raise error(ShapeError, f"{len(items)} subscripts are too many for the shape {extents.show_shape(sizes)}")
    owner = f"the shape {extents.show_shape(sizes)}"
    pickers = [picker(item, sizes[n], f"axis {n} of {owner}").value for n, item in enumerate(items)]
    if any(item.ndim for item in pickers):
        raise error(ShapeError, "a subscript of scatter_add cannot have positional axes; subscript it with an index")
    term = converted(term, INT64) if term.element is BOOL else term
    rest = sizes[len(items) :]
    if extents.broadcast([term.extents, rest]) != rest:
        raise error(ShapeError, f"{term} does not fit the axes {extents.show_shape(rest)} that the subscripts leave")
    zeros = term.like(build.const(0, term.expr.dtype), sizes, frozenset())
    inner, free = term.trace.axes(rest), term.free.union(*(item.free for item in pickers))
    return _write(zeros, [*(convert(item, INT64) for item in pickers), *inner], "add", term.expr, free, over, inner)


def _update(x: Value, key: Any, combiner: Update, values: Value, over: Any, mode: str) -> Value:
    if mode not in ("raise", "drop"):
        raise error(TraceError, f'mode must be "raise" or "drop", not {mode!r}')
    x = converted(x, settled_type(x))
    if values.element.is_float and not x.element.is_float:
        raise error(TraceError, f"cannot write the float {values} into {x}; convert one of them with .astype")
    subscripts, shape, free, _ = select(x, key, padded=mode == "drop", writes=True)
    extra = max(values.ndim - len(shape), 0)
    if all(size == 1 for size in values.extents[:extra]):  # as in NumPy
        values = values.like(values.expr, values.extents[extra:])
    pairs = zip(values.extents[::-1], shape[::-1], strict=False)
    if values.ndim > len(shape) or not all(extents.is_unit(own) or extents.agree(own, size) for own, size in pairs):
        raise error(
            ShapeError, f"{values} does not broadcast to {extents.show_shape(shape)}, which the subscripts select"
        )
    values = astype(values, x.element)
    term, inner = spread_over(shape, values.expr, values), [axis for axis in x.trace.axes(shape) if axis.extent != 1]
    combiner = _ON_BOOLS.get(combiner, combiner) if x.element is BOOL else combiner
    return _write(x, subscripts, combiner, term, free | values.free, over, inner)


def _write(
    x: Value,
    subscripts: Sequence[Expr],
    combiner: Update,
    term: Expr,
    free: frozenset[Axis],
    over: Any,
    inner: Sequence[Axis],
) -> Value:
    """One write for each point of `over` and `inner`. `free` are the indices of the subscripts and the term."""
    bound = bind(over, "over=")
    if shared := in_order(x.free.intersection(bound)):
        raise error(
            ShapeError, f"over= binds index {shared[0].name}, but the array that is written, {x}, depends on it"
        )
    spans = [span for span in spans_of(bound) if span.axis in bound]
    free = free.union(x.free, *(x.trace.ranges[span.axis].free for span in spans))
    require_ends_free(free, bound, "over=")
    outer = free_indices(free.difference(bound))
    points = (*ranges.rows_first(bound, {span.axis: span.rows for span in spans}), *inner)
    witnesses = {requirement.witness for requirement in x.trace.requirements}
    places = [build.where(_is_meant(at, witnesses), at, affine.index(-1)) for at in subscripts]
    running = x.trace.is_running
    chosen = [dim for dim, at in enumerate(places) if not isinstance(at, Axis)]
    if is_masked := bool(chosen) and bool(running.axes) and running.axes <= set(outer):
        # Cheaper than a copy of the carry.
        places[chosen[0]] = build.where(running, places[chosen[0]], affine.index(-1))
    if any(axis.is_ragged for axis in outer):
        return x.like(_by_searching(x, outer, points, places, combiner, term), free=frozenset(outer))
    initial, is_half = x.expr, x.element.is_half and isinstance(stored(x, x.element), Load)
    if is_half and combiner == "set":  # what lies in memory as halves stays so, and can be updated there
        initial, term = stored(x, x.element), stored(x.like(term), x.element)
    scatter = Scatter(
        (*outer, *x.axes), initial, (*outer, *points), (*outer, *places), combiner, ranges.within(spans, term)
    )
    if is_masked:
        x.trace.masked[scatter] = running
    result: Tensor = scatter
    if is_half and combiner != "set":
        result = build.elementwise(scatter.axes, build.cast(Load(scatter, scatter.axes, False), x.element))
    return x.like(build.cast(Load(result, (*outer, *subscripts_of(x)), False), x.expr.dtype), free=frozenset(outer))


def _is_meant(subscript: Expr, witnesses: set[Expr], depth: int = 4) -> Expr:
    """Whether the gathers that make `subscript` are in bounds. One that is not gives 0, a place that nobody named."""
    tests = []
    for load in traverse.loads(subscript):
        pairs = zip(load.subscripts, load.tensor.shape, strict=True) if load.guarded else ()
        tests += [build.inside([at], [size]) for at, size in pairs if at in witnesses]
        match load.tensor:
            case Stage(axes, (), None, body) if depth and not load.guarded:
                tests.append(
                    traverse.substitute(
                        _is_meant(body, witnesses, depth - 1), dict(zip(axes, load.subscripts, strict=True))
                    )
                )
    return build.all_of(tests)


def _by_searching(
    x: Value, outer: Sequence[Axis], points: Sequence[Axis], places: Sequence[Expr], combiner: Update, term: Expr
) -> Expr:
    """A value with a range free has no memory to write to, so each of its elements looks for its own writes."""
    target = build.fresh_axes(x.extents)
    hits = build.all_of(build.apply("eq", *pair) for pair in zip(target, places, strict=True))

    def combined(combiner: Combiner, value: Expr, wanted: Expr = hits) -> Stage:
        body = build.where(wanted, value, build.identity(combiner, value.dtype))
        return ranges.reduction((*outer, *target), points, combiner, body, spans_of(points))

    def element(stage: Stage) -> Expr:
        return Load(stage, (*outer, *positional(x.extents)), False)

    if combiner == "set":
        last = hits
        for axis in points:
            latest = Load(combined("maximum", axis, last), (*outer, *target), False)
            last = build.apply("and", last, build.apply("eq", latest, axis))
        return build.where(element(combined("maximum", build.TRUE)), element(combined("maximum", term, last)), x.expr)
    written = element(combined(combiner, term))
    result = build.apply(combiner, x.expr, written)
    return result if combiner in ("add", "mul") else build.where(attains(x.expr, result), x.expr, written)
