"""Reductions. Each removes the free indices in `over=` and the positional axes in `axis=`.

Given neither, it removes every positional axis, as in NumPy.
"""

import builtins
from collections.abc import Sequence
from typing import Any

from einkern.autodiff import calls
from einkern.autodiff.extremes import first_extreme
from einkern.errors import ShapeError
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.dtypes import BFLOAT16, FLOAT32, INT64
from einkern.ir.nodes import Apply, Axis, Combiner, Expr, Load, Precision, Stage, State, Tensor, in_order
from einkern.language import elementwise, extents
from einkern.language.binding import bind, positional, without_gradient
from einkern.language.context import Settings
from einkern.language.operands import lift
from einkern.language.promotion import astype, converted
from einkern.language.ranges import require_ends_free, spans_of
from einkern.language.sites import error
from einkern.language.value import Origin, Value


def sum(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, over: Any = None) -> Value:
    """Bools and integers are summed as int64. With a `dtype`, the terms and the result are converted to it."""
    if dtype is not None:
        return astype(sum(astype(x, dtype), axis, keepdims=keepdims, over=over), dtype)
    value = widened(x)
    return _Reduction(value, axis, keepdims, over).of(value, "add")


def prod(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, over: Any = None) -> Value:
    """Bools and integers are multiplied as int64. With a `dtype`, the factors and the result are converted to it."""
    if dtype is not None:
        return astype(prod(astype(x, dtype), axis, keepdims=keepdims, over=over), dtype)
    value = widened(x)
    return _Reduction(value, axis, keepdims, over).of(value, "mul")


def max(x: Any, axis: Any = None, *, keepdims: bool = False, over: Any = None, initial: Any = None) -> Value:
    """The greatest element, or NaN if any is. The gradient goes to the first of them, and `initial` counts first."""
    value = lift(x)
    return _extreme(value, _Reduction(value, axis, keepdims, over, "max" * (initial is None)), "maximum", initial)


def min(x: Any, axis: Any = None, *, keepdims: bool = False, over: Any = None, initial: Any = None) -> Value:
    """The least element, or NaN if any is. The gradient goes to the first of them, and `initial` counts first."""
    value = lift(x)
    return _extreme(value, _Reduction(value, axis, keepdims, over, "min" * (initial is None)), "minimum", initial)


def argmax(x: Any, axis: Any = None, *, keepdims: bool = False, over: Any = None) -> Value:
    """The row-major position of the first NaN, or else of the first greatest element."""
    value = lift(x)
    return _Reduction(value, axis, keepdims, over, needs_elements="argmax").position(value, "maximum")


def argmin(x: Any, axis: Any = None, *, keepdims: bool = False, over: Any = None) -> Value:
    """The row-major position of the first NaN, or else of the first least element."""
    value = lift(x)
    return _Reduction(value, axis, keepdims, over, needs_elements="argmin").position(value, "minimum")


def any(x: Any, axis: Any = None, *, keepdims: bool = False, over: Any = None) -> Value:
    value = elementwise.truth(x)
    return _Reduction(value, axis, keepdims, over).of(value, "maximum")


def all(x: Any, axis: Any = None, *, keepdims: bool = False, over: Any = None) -> Value:
    value = elementwise.truth(x)
    return _Reduction(value, axis, keepdims, over).of(value, "minimum")


def mean(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, over: Any = None) -> Value:
    if dtype is not None:
        return astype(mean(astype(x, dtype), axis, keepdims=keepdims, over=over), dtype)
    value = elementwise.floating(x)
    reduction = _Reduction(value, axis, keepdims, over)
    return reduction.of(value, "add") / reduction.count


def var(x: Any, axis: Any = None, *, keepdims: bool = False, over: Any = None, ddof: Any = 0) -> Value:
    """The sum of squared distances from the mean, over the count less `ddof`."""
    value = elementwise.floating(x)
    reduction = _Reduction(value, axis, keepdims, over)
    with value.trace.with_settings(Settings(precision="highest")):
        centred = value - mean(value, axis, keepdims=True, over=over)
    return reduction.of(centred * centred, "add") / elementwise.maximum(reduction.count - ddof, 0)


def std(x: Any, axis: Any = None, *, keepdims: bool = False, over: Any = None, ddof: Any = 0) -> Value:
    """The square root of `var`. Its gradient is 0 where all elements are equal."""
    value = elementwise.floating(x)
    reduction = _Reduction(value, axis, keepdims, over)
    root = elementwise.sqrt(var(value, axis, keepdims=keepdims, over=over, ddof=ddof))
    # The mean of equal elements may round to another number, so their variance need not be exactly 0.
    return _flat_where((root == 0) | (reduction.of(value, "maximum") == reduction.of(value, "minimum")), root)


def norm(x: Any, axis: Any = None, *, keepdims: bool = False, over: Any = None) -> Value:
    """The Euclidean norm, `sqrt(sum(x * x))`. Its gradient is 0 at 0."""
    value = elementwise.floating(x)
    total = sum(value * value, axis, keepdims=keepdims, over=over)
    return _flat_where(total == 0, elementwise.sqrt(total))


def logsumexp(x: Any, axis: Any = None, *, keepdims: bool = False, over: Any = None) -> Value:
    """`log(sum(exp(x)))`, without overflow. Its gradient is 0 where all elements are -inf."""
    value = elementwise.floating(x)
    reduction = _Reduction(value, axis, keepdims, over)
    peak = calls.constant(reduction.stage(value.expr, "maximum"))  # any shift gives the same result

    def shift(within: _Reduction) -> Value:
        found = within.result(peak, value.expr, value)
        return elementwise.where(elementwise.isfinite(found), found, 0)

    total = reduction.of(elementwise.exp(value - shift(_Reduction(value, axis, True, over))), "add")
    return _flat_where(total == 0, elementwise.log(total)) + shift(reduction)


def widened(operand: Any) -> Value:
    """`operand` in the type that it is summed in."""
    value = lift(operand)
    return value if value.element.is_float else converted(value, INT64, value.origin)


def _extreme(value: Value, reduction: "_Reduction", combiner: Combiner, initial: Any) -> Value:
    found = reduction.of(value, combiner)
    if initial is None:
        return found
    if (first := lift(initial)).ndim:
        raise error(ShapeError, f"initial= must be one number, not {first}")
    both = elementwise.binary(combiner, found, first)
    if not both.element.is_float:
        return both
    first = converted(first, both.element, both.origin)
    return elementwise.where((first == both) | elementwise.isnan(first), first, found)


def _without_stopped(value: Value, over: Sequence[Axis]) -> Expr:
    """The terms of a reduction, with zeros where a while loop has stopped: a NaN there would reach a shared gradient.

    A product stays one, with zeros in the factors that come from the loop.
    """
    running, term = value.trace.running, value.expr
    if running is None or not term.dtype.is_float or not running.expr.axes <= term.axes.difference(over):
        return term

    def masked(part: Expr) -> Expr:
        varies = running.expr.axes <= part.axes and builtins.any(
            isinstance(node, State) for node in traverse.nodes(part)
        )
        return build.where(running.expr, part, build.const(0, part.dtype)) if varies else part

    return build.apply("mul", *map(masked, term.args)) if isinstance(term, Apply) and term.op == "mul" else masked(term)


def _precision_of(value: Value, term: Expr) -> Precision:
    """Of its sum. Only products have any but the highest, and a sum of squares is a norm."""
    while isinstance(term, Apply) and term.op in ("neg", "div"):
        term = term.args[0]
    if not (isinstance(term, Apply) and term.op == "mul" and term.dtype is FLOAT32) or len(set(term.args)) == 1:
        return "highest"
    # A bfloat16 value is held unrounded, so rounding it is what lets bfloat16 instructions take it.
    return "medium" if value.element is BFLOAT16 and value.trace.precision == "high" else value.trace.precision


def _flat_where(condition: Value, value: Value) -> Value:
    """`value`, with gradient 0 where `condition` holds. The choice folds away once the gradients have been derived."""
    return elementwise.where(condition, without_gradient(value), value)


class _Reduction:
    """Which axes and indices of a value go, and where those that stay end up."""

    def __init__(self, value: Value, axis: Any, keepdims: bool, over: Any, needs_elements: str = "") -> None:
        indices = () if over is None else bind(over, "over=")
        if axis is not None:
            gone = extents.positions(axis, value.ndim)
        else:
            gone = tuple(range(value.ndim)) if over is None else ()
        self._over = (*indices, *(value.axes[position] for position in sorted(gone)))
        self._spans = [span for span in spans_of(indices) if span.axis in indices]
        free = value.free.union(*(value.trace.ranges[span.axis].free for span in self._spans))
        require_ends_free(free, indices, "over=")
        self._free = free.difference(indices)

        stay = [position for position in range(value.ndim) if keepdims or position not in gone]
        self._shape = tuple(1 if position in gone else value.extents[position] for position in stay)
        moves = zip(stay, positional(self._shape), strict=True)
        self._moves: dict[Axis, Expr] = {index: index for index in in_order(self._free)}
        self._moves |= {value.axes[position]: to for position, to in moves if position not in gone}

        if needs_elements and builtins.any(axis.extent == 0 for axis in self._over):
            what = extents.show_indices(indices) if indices else f"an empty axis of {value}"
            raise error(ShapeError, f"{needs_elements} over {what} has no elements to choose from")
        for size in [each.extent for each in self._over if needs_elements and not each.is_ragged]:
            if not isinstance(size, int):
                extents.assume(value.like(build.apply("ne", size, affine.index(0))))

    @property
    def count(self) -> Value:
        rows = frozenset[Axis]().union(*(span.rows for span in self._spans))
        total = affine.index(extents.count(axis.extent for axis in self._over if not (axis.is_ragged or axis in rows)))
        for span in self._spans:
            total = total if span.axis in rows else build.apply("mul", total, span.length)
        if over := [axis for axis in self._over if axis in rows]:
            total = self._load(ranges.reduction(self._kept(total), over, "add", total, self._spans), total)
        return Value(total, (), INT64, self._free if self._spans else frozenset(), Origin.NUMBERS)

    def of(self, value: Value, combiner: Combiner) -> Value:
        body = _without_stopped(value, self._over)
        precision = _precision_of(value, body) if combiner == "add" else "highest"
        return self.result(self.stage(body, combiner, precision), body, value)

    def position(self, value: Value, combiner: Combiner) -> Value:
        if self._spans and len(self._over) > 1:
            name = self._spans[0].axis.name
            raise error(
                ShapeError, f"argmax and argmin give a value of the range {name}, so they take no other index or axis"
            )
        extreme = self.stage(value.expr, combiner)
        found = first_extreme(extreme) if self._over else build.elementwise(extreme.axes, affine.index(0))
        expr = build.cast(self._load(found, value.expr), INT64)
        if not self._spans:  # its bounds then spare a gather its check
            expr = build.clamp(expr, 0, build.ravel(self._over, self._over).bounds[1])
        for span in self._spans:
            expr = build.where(
                build.apply("lt", expr, span.length), build.apply("add", span.start, expr), affine.index(-1)
            )
        return Value(expr, self._shape, INT64, self._free, builtins.max(value.origin, Origin.INDICES))

    def stage(self, body: Expr, combiner: Combiner, precision: Precision = "highest") -> Stage:
        return ranges.reduction(self._kept(body), self._over, combiner, body, self._spans, precision)

    def result(self, tensor: Tensor, body: Expr, like: Value) -> Value:
        """The value of `tensor`, which reduces `body`."""
        return like.like(self._load(tensor, body), self._shape, self._free)

    def _load(self, tensor: Tensor, body: Expr) -> Expr:
        return Load(tensor, tuple(self._moves[axis] for axis in self._kept(body)), False)

    def _kept(self, body: Expr) -> tuple[Axis, ...]:
        used = body.axes.union(span.axis for span in self._spans)
        used = ranges.with_rows(used, spans_of(used))
        return tuple(axis for axis in self._moves if axis in used)
