"""The gradient of a scatter: which of its writes count, and by how much."""

import itertools
from collections.abc import Callable, Sequence

from einkern.autodiff.extremes import attains, narrow_position
from einkern.autodiff.terms import Term
from einkern.ir import affine, build, ranges
from einkern.ir.dtypes import FLOAT64, INT64
from einkern.ir.nodes import Axis, Combiner, Expr, Load, Scatter, Stage


def pull_back(scatter: Scatter, cotangent: Callable[[Sequence[Expr], bool], Expr]) -> tuple[Term, Term]:
    """What its initial value and its body get. `cotangent(subscripts, guarded)` reads the scatter's own."""
    spans, term = ranges.unwrap(scatter.body)
    lands = build.inside(scatter.subscripts, scatter.shape)
    kept = Term(scatter.axes, cotangent(scatter.axes, False))
    written = Term(scatter.over, cotangent(scatter.subscripts, True), lands, ranges=spans)
    if scatter.combiner == "add":
        return kept, written
    if scatter.combiner != "mul":
        survives, wins = _winners(scatter)
        return kept.only(survives), written.only(wins)

    def combined(combiner: Combiner, value: Expr) -> Scatter:
        return build.scatter(scatter.shape, scatter.over, scatter.subscripts, ranges.within(spans, value), combiner)

    others = product_of_others(term, lambda *how: build.load(combined(*how), scatter.subscripts, True))
    before = build.load(Stage(scatter.axes, (), None, scatter.initial), scatter.subscripts, True)
    return kept.times(Load(combined("mul", term), scatter.axes, False)), written.times(before).times(others)


def product_of_others(factor: Expr, combined: Callable[[Combiner, Expr], Expr]) -> Expr:
    """The product of a group without `factor`, where `combined` reduces an expression over that group.

    Zeros are counted apart, so that nothing is divided by them. A lone other zero keeps its own derivative.
    """
    wide = build.cast(factor, FLOAT64)
    zero, one = build.const(0, FLOAT64), build.const(1, FLOAT64)
    is_zero = build.apply("eq", wide, zero)

    def without_own(combiner: Combiner, value: Expr) -> Expr:
        return build.apply("div" if combiner == "mul" else "sub", combined(combiner, value), value)

    zeros = without_own("add", build.cast(is_zero, INT64))
    lone = build.where(
        build.apply("eq", zeros, affine.index(1)), without_own("add", build.where(is_zero, wide, zero)), zero
    )
    rest = build.where(build.apply("eq", zeros, affine.index(0)), one, lone)
    return build.cast(build.apply("mul", without_own("mul", build.where(is_zero, one, wide)), rest), factor.dtype)


def _winners(scatter: Scatter) -> tuple[Expr, Expr]:
    """Where the initial value is the result, and which writes are: the last for "set", or else the first extreme."""
    spans, term = ranges.unwrap(scatter.body)
    dims, over, is_set = range(len(scatter.axes)), scatter.over, scatter.combiner == "set"
    used = [*scatter.subscripts, *(row for span in spans for row in span.rows)]
    whole = [
        at
        for at, size in zip(scatter.subscripts, scatter.shape, strict=True)
        if isinstance(at, Axis) and at.extent == size and sum(at in other.axes for other in used) == 1
    ]
    colliding = [axis for axis in over if axis not in whole]
    places = [dim for dim in dims if not (is_set and scatter.subscripts[dim] in whole)]  # a row is set as one
    axes, subscripts = tuple(scatter.axes[dim] for dim in places), tuple(scatter.subscripts[dim] for dim in places)
    if is_set:
        over, survives, wins = tuple(colliding), build.FALSE, build.TRUE
    else:
        survives = attains(scatter.initial, Load(scatter, scatter.axes, False))
        wins = attains(term, build.load(scatter, subscripts, True))
    # A range has no place in a row-major position, so it is a further round of the contest.
    rounds = [tuple(run) for _, run in itertools.groupby(colliding, lambda axis: axis.is_ragged and axis)] or [()]
    for number, run in enumerate(rounds):
        position = narrow_position(run)
        combiner: Combiner = "maximum" if is_set else "minimum"
        nobody, first = build.identity(combiner, position.dtype), build.const(-1, position.dtype)
        body = ranges.within(spans, build.where(wins, position, nobody))
        initial = nobody if is_set else build.where(survives, first, nobody)
        best = Scatter(axes, initial, over, subscripts, combiner, body)
        is_best = build.apply("eq", build.load(best, subscripts, True), position)
        wins = build.apply("and", wins, is_best) if len(rounds) > 1 else is_best
        if is_set and not number:
            unwritten = build.apply("eq", Load(best, axes, False), nobody)
    return unwritten if is_set else survives, wins
