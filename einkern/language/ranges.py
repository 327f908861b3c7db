"""Indices that run between two ends, which may be known only when the op runs."""

from collections.abc import Iterable, Sequence
from typing import Any

from einkern.errors import ShapeError, TraceError
from einkern.ir import affine, build, formulas, ranges, traverse
from einkern.ir.dtypes import BOOL, INT64
from einkern.ir.nodes import Axis, Const, Expr, Load, Node, Ragged, Tensor, Within, in_order
from einkern.ir.ranges import Range
from einkern.language import context
from einkern.language.operands import lift
from einkern.language.sites import error
from einkern.language.value import Index, Value

_SHORT = 16  # a schedule takes a range for no shorter than this

Scope = tuple[frozenset[Node], ...]


class RangeIndex(Index):
    """`start <= e < stop`. It has the free indices of its ends."""

    __slots__ = ("_ends", "_limits", "_range")

    def __init__(self, name: str, start: Any, stop: Any) -> None:
        ends = [_end(given, f"the {role} of index {name}") for given, role in ((start, "start"), (stop, "stop"))]
        first, last = (build.cast(end.expr, INT64) for end in ends)
        super().__init__(name, Ragged.about(name, _SHORT))
        self._range = span = Range.between(self.axis, first, last)
        self._ends = first, last
        self._limits: list[tuple[Expr, Scope]] = []  # what must hold for it to stay in bounds, and inside which scans
        self.expr, self.free = affine.add(span.start, span.axis), span.axis.axes.union(*(end.free for end in ends))
        self.trace.ranges[span.axis] = self
        if isinstance(span.length, Const):
            self._expect(int(span.length.value))

    @property
    def extent(self) -> Any:
        raise error(
            TraceError, f"index {self.name} is a range, and has no extent; its length is ek.sum(1, over={self.name})"
        )

    def span(self, scope: Scope, running: Expr = build.TRUE) -> Range:
        """As it is in the scans of `scope`. Where a while loop has stopped, its ends may be anything: it is empty."""
        limits = [limit for limit, inside in self._limits if inside == scope[: len(inside)]]
        limits += [running] if running.axes <= self._range.rows else []
        return self._range._replace(valid=build.all_of(dict.fromkeys(limits)))

    def at_ends(self, holds: Expr, witness: Expr) -> tuple[Expr, Expr]:
        """Whether `holds` is true at the first step and the last, if there are any, and `witness` where it is not."""
        steps = affine.index(0), affine.add(self._range.length, -1)
        begins, ends, first, last = (
            traverse.guard_loads(traverse.substitute(value, {self.axis: at}))
            for value in (holds, witness)
            for at in steps
        )
        is_empty = build.apply("eq", self._range.length, affine.index(0))
        return build.apply("or", is_empty, build.apply("and", begins, ends)), build.where(begins, last, first)

    def limit(self, holds: Expr) -> bool:
        """Empties the range wherever `holds` fails, for any value of its other indices. Says whether it could."""
        kept = with_rows(self._range.rows)
        over = in_order(with_rows(holds.axes) - kept)
        if over and self.trace.is_running is not build.TRUE:  # a lane that has stopped must not empty it for the others
            return False
        rows = in_order(kept)
        valid = Load(ranges.reduction(rows, over, "minimum", holds, spans_of(over)), rows, False) if over else holds
        self._limits.append((valid, self.trace.scope))
        return True

    def expect_within(self, steps: float) -> None:
        """Guesses its length, from the first subscript that allows it so many steps.

        Two ends that are data mostly cut that axis into a piece for each row, if it is long enough for that.
        """
        if self._limits or isinstance(self._range.length, Const):
            return
        (first, last), rows = self._ends, self._range.rows
        count = max([1, *(formulas.typical(row.extent) for row in rows if row.settled)])
        adjoins = any(traverse.substitute(first, {row: affine.add(row, 1)}) is last for row in rows)
        is_piece = first.reads and last.reads and (adjoins or steps >= 2 * count)
        self._expect(int(steps / (count if is_piece else 2)))

    def _expect(self, length: int) -> None:
        assert isinstance(self.axis.extent, Ragged)
        self.axis.extent.typical = max(length, _SHORT)


def spans_of(axes: Iterable[Axis], where: tuple[Scope, Expr] | None = None) -> list[Range]:
    """The ranges among `axes`, and those that their ends depend on."""
    trace = context.current()
    found = {axis for each in axes if each in trace.ranges for axis in trace.ranges[each].free if axis.is_ragged}
    return [trace.ranges[axis].span(*(where or (trace.scope, trace.is_running))) for axis in in_order(found)]


def with_every_limit(roots: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`roots`, where a reduction also skips a range that only a later subscript showed to be out of bounds."""
    spans = {axis: index.span(()) for axis, index in context.current().ranges.items()}

    def is_circular(span: Range) -> bool:
        return any(isinstance(node, Within) and node.axis is span.axis for node in traverse.nodes(span.valid))

    late = {axis: span.valid for axis, span in spans.items() if not is_circular(span)}

    def rule(node: Node, original: Node) -> Node | None:
        if not (isinstance(node, Within) and isinstance(original, Within)):
            return None
        valid = late.get(node.axis, original.valid)
        if valid is original.valid or original.length is not spans[node.axis].length:
            return None
        is_plain = original.valid in traverse.subexpressions(valid, build.TRUE)
        return Within(node.axis, node.start, node.length, valid, node.term) if is_plain else None

    return traverse.rewrite(roots, rule) if late else tuple(roots)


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
