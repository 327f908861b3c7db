"""Indices that run between two ends, which may be known only when the op runs."""

from collections.abc import Iterable
from typing import Any

from einkern.errors import ShapeError, TraceError
from einkern.ir import affine, build, formulas, ranges, traverse
from einkern.ir.dtypes import BOOL, INT64
from einkern.ir.nodes import Axis, Const, Expr, Extent, Load, Node, Ragged, Stage, in_order
from einkern.ir.ranges import Range
from einkern.language import context
from einkern.language.operands import lift
from einkern.language.sites import error
from einkern.language.value import Index, Value

_SHORT = 16  # a schedule takes a range for no shorter than this

Scope = tuple[frozenset[Node], ...]


class RangeIndex(Index):
    """`start <= e < stop`. It has the free indices of its ends."""

    __slots__ = ("_is_piece", "_limits", "_range")

    def __init__(self, name: str, start: Any, stop: Any) -> None:
        ends = [_end(given, f"the {role} of index {name}") for given, role in ((start, "start"), (stop, "stop"))]
        first, last = (build.cast(end.expr, INT64) for end in ends)
        super().__init__(name, Ragged.about(name, _SHORT))
        self._range = span = Range.between(self.axis, first, last)
        self._is_piece = first.reads and last.reads  # such ends mostly cut an axis into pieces, one for each row
        self._limits: dict[Expr, Scope] = {}  # what must hold for it to stay in bounds, and inside which scans
        self.expr, self.free = affine.add(span.start, span.axis), span.axis.axes.union(*(end.free for end in ends))
        self.trace.ranges[span.axis] = self
        if isinstance(span.length, Const):
            self._expect(int(span.length.value))

    @property
    def extent(self) -> Any:
        raise error(
            TraceError, f"index {self.name} is a range, and has no extent; its length is ek.sum(1, over={self.name})"
        )

    def span(self, scope: Scope) -> Range:
        limits = [limit for limit, inside in self._limits.items() if inside == scope[: len(inside)]]
        return self._range._replace(valid=build.all_of(limits))

    def confine(self, subscript: Expr, size: Extent) -> tuple[Expr, Expr] | None:
        """Empties the range wherever it would take `subscript` outside `size`, if its ends alone can tell.

        Gives a test that it does not, and the value to report where it does. Neither depends on the range.
        """
        span = self._range
        others = in_order(subscript.axes - span.rows - span.axis.axes)
        pace = ranges.pace(subscript, span.axis)
        if not pace or any(axis.is_ragged or not axis.settled or self.trace.running is not None for axis in others):
            return None
        first, last = (
            traverse.substitute(subscript, {span.axis: at}) for at in (affine.index(0), affine.add(span.length, -1))
        )
        begins = build.inside([first], [size])
        stays = build.apply("and", begins, build.inside([last], [size]))
        holds = valid = build.apply("or", build.apply("eq", span.length, affine.index(0)), stays)
        if over := tuple(axis for axis in others if axis in holds.axes):
            rows = in_order(ranges.with_rows(holds.axes.difference(over), spans_of(span.rows)))
            valid = Load(Stage(rows, over, "minimum", holds), rows, False)
        if not self._limits and not isinstance(span.length, Const):
            rows_known = [formulas.typical(axis.extent) for axis in span.rows if axis.settled]
            cuts = max(rows_known, default=1) if self._is_piece else 2
            self._expect(int(formulas.typical(size) / pace / max(cuts, 1)))
        self._limits.setdefault(valid, self.trace.scope)
        return holds, build.where(begins, build.clamp(last, -1, size) if pace <= 1 else last, first)

    def _expect(self, length: int) -> None:
        assert isinstance(self.axis.extent, Ragged)
        self.axis.extent.typical = max(length, _SHORT)


def spans_of(axes: Iterable[Axis], scope: Scope | None = None) -> list[Range]:
    """The ranges among `axes`, and those that their ends depend on."""
    trace = context.current()
    found = {axis for each in axes if each in trace.ranges for axis in trace.ranges[each].free if axis.is_ragged}
    return [trace.ranges[axis].span(trace.scope if scope is None else scope) for axis in in_order(found)]


def with_rows(axes: frozenset[Axis]) -> frozenset[Axis]:
    return ranges.with_rows(axes, spans_of(axes))


def require_no_range(value: Value, role: str) -> None:
    if ragged := [axis for axis in in_order(value.free) if axis.is_ragged]:
        name = ragged[0].name
        raise error(
            ShapeError, f"{role} cannot have the range {name} free, as {value} does; reduce it with over={name}"
        )


def require_ends_free(free: frozenset[Axis], bound: Iterable[Axis], binder: str) -> None:
    """No range that stays `free` may lose an index of its ends."""
    trace, gone = context.current(), frozenset(bound)
    for axis in in_order(free - gone):
        if axis in trace.ranges and (lost := in_order(trace.ranges[axis].free & gone)):
            raise error(
                ShapeError,
                f"{binder} binds index {lost[0].name}, but the range {axis.name}, whose ends depend on it, is still "
                f"free. Reduce {axis.name} first, or both with over=({lost[0].name}, {axis.name})",
            )


def _end(given: Any, role: str) -> Value:
    value = lift(given)
    if value.element.is_float or value.element is BOOL:
        raise error(TraceError, f'{role} must be an integer, not {value}; convert it with .astype("int64")')
    if value.ndim:
        raise error(ShapeError, f"{role} cannot have positional axes, as {value} does; subscript it with an index")
    if (isinstance(value.expr, Load) and not any(at.reads for at in value.expr.subscripts)) or not value.expr.reads:
        return value
    # As a stage, it is worked out once for each row, and is one term in every subscript.
    rows = in_order(with_rows(value.expr.axes))
    return value.like(Load(build.elementwise(rows, build.cast(value.expr, INT64)), rows, False))
