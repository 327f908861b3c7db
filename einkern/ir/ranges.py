"""Ranges whose ends are known only at run time.

The index `start <= e < stop` is `start + t`, for a ragged axis `t` that counts from 0. The rows of a range are the
axes that its ends depend on. Whatever has `t` among its axes has those too.

    out[n] = sum(t < ragged) within(t, pointer[n], length[n], valid[n], x[pointer[n] + t])
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import INT64
from einkern.ir.nodes import MAX_EXTENT, Axis, Combiner, Expr, Load, Node, Precision, Ragged, Stage, Tensor, Within

_STEEPEST = 1 << 12  # a subscript that moves no faster cannot wrap round between the ends of a range


class Range(NamedTuple):
    """The fields of a `Within`, but its term."""

    axis: Axis
    start: Expr
    length: Expr
    valid: Expr = build.TRUE

    @staticmethod
    def between(axis: Axis, start: Expr, stop: Expr) -> "Range":
        span = affine.subtract(stop, start)
        length = build.clamp(span, 0, MAX_EXTENT)
        if not affine.cannot_overflow(start, stop):
            wrapped = build.where(build.apply("lt", span, affine.index(0)), affine.index(MAX_EXTENT), length)
            length = build.where(build.apply("lt", start, stop), wrapped, affine.index(0))
        return Range(axis, start, length)

    @property
    def steps(self) -> Expr:
        return build.where(self.valid, self.length, build.const(0, INT64))

    @property
    def rows(self) -> frozenset[Axis]:
        return self.start.axes | self.length.axes | self.valid.axes

    def only_if(self, condition: Expr) -> "Range":
        return self._replace(valid=build.apply("and", self.valid, condition))

    def substituted(self, values: Mapping[Axis, Expr]) -> "Range":
        axis, *rest = (traverse.substitute(part, values) for part in self)
        assert isinstance(axis, Axis)
        return Range(axis, *rest)


def within(ranges: Sequence[Range], term: Expr) -> Expr:
    for each in reversed(ranges):
        term = Within(*each, term)
    return term


def unwrap(body: Expr) -> tuple[tuple[Range, ...], Expr]:
    """The inverse of `within`."""
    ranges = []
    while isinstance(body, Within):
        ranges.append(Range(body.axis, body.start, body.length, body.valid))
        body = body.term
    return tuple(ranges), body


def with_rows(axes: Iterable[Axis], ranges: Sequence[Range]) -> frozenset[Axis]:
    """`axes`, and the rows of the ranges among them. A range comes after any that its ends depend on."""
    found = frozenset(axes)
    for each in reversed(ranges):
        found |= each.rows if each.axis in found else frozenset()
    return found


def rows_first(axes: Sequence[Axis], rows: Mapping[Axis, frozenset[Axis]]) -> tuple[Axis, ...]:
    """`axes` in their order, except that a range has to wait for its rows."""
    return tuple(traverse.postorder(axes, lambda axis: [row for row in axes if row in rows.get(axis, ())]))


def reduction(
    axes: Sequence[Axis],
    over: Sequence[Axis],
    combiner: Combiner,
    body: Expr,
    ranges: Sequence[Range],
    precision: Precision = "highest",
) -> Stage:
    """A stage that combines `body` over `over`, some of which are the axes of `ranges`.

    Only a sum takes a range together with other axes. Any other is nested, so that its terms have plain positions.
    """
    own = [each for each in ranges if each.axis in over]
    if not own:
        return Stage(tuple(axes), tuple(over), combiner, body, precision)
    over = rows_first(over, {each.axis: each.rows for each in own})
    if combiner == "add" or len(over) == 1:
        return Stage(tuple(axes), over, combiner, within(own, body), precision)
    cut = max(min(n + 1, len(over) - 1) for n, axis in enumerate(over) if axis.is_ragged)
    inner = reduction((*axes, *over[:cut]), over[cut:], combiner, body, own)
    return reduction(axes, over[:cut], combiner, Load(inner, inner.axes, False), own)


def is_ragged(node: Node) -> bool:
    """Whether `node` has a value for each step of some range."""
    if isinstance(node, Expr | Stage):
        return any(axis.is_ragged for axis in node.axes)
    return isinstance(node, Tensor) and any(isinstance(size, Ragged) for size in node.shape)


def pace(subscript: Expr, axis: Axis) -> float:
    """How far `subscript` moves in a step of `axis`, if it goes steadily one way; or else 0."""
    moving = [(term, factor) for term, factor in affine.terms(subscript)[0] if axis in term.axes]
    if len(moving) != 1:
        return 0
    (term, factor), divisor = moving[0], 1
    step: int | None = factor if term is axis else None
    match affine.as_division(term):
        case "floordiv", dividend, divisor if abs(factor) == 1:
            step = affine.coefficient(dividend, axis)
    return abs(step) / divisor if step and max(abs(step), divisor) <= _STEEPEST else 0
