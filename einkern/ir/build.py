"""Constructors for expressions and stages. They fold only what is exact, so NaN, infinities and -0.0 survive."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from einkern.ir import affine
from einkern.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from einkern.ir.nodes import Apply, Axis, Combiner, Const, Expr, Extent, Load, Scatter, Stage, Tensor, identity_of
from einkern.ir.operators import COMPARISONS, OPERATORS, External

TRUE: Expr = Const(1, BOOL)
FALSE: Expr = Const(0, BOOL)

_INTEGER_FOLDS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def const(value: float, dtype: DType) -> Const:
    """`value` rounded or wrapped to `dtype`."""
    if dtype is BOOL:
        return Const(int(bool(value)), BOOL)
    if not dtype.is_float:
        return Const(dtype.wrap(int(value)), dtype)
    if dtype is FLOAT64:
        return Const(float(value), dtype)
    with np.errstate(over="ignore"):
        return Const(float(dtype.numpy.type(float(value))), dtype)


def apply(op: str, *args: Expr) -> Expr:
    if isinstance(op, External):
        return Apply(op, args, op.dtype)
    dtype = OPERATORS[op].result or args[-1].dtype
    if op == "where":
        folded = _fold_where(*args)
    elif args[0].dtype.is_float:
        folded = _fold_float(op, args)
    else:
        folded = _fold_index(op, args) or _fold_integer(op, args)
    return folded or Apply(op, args, dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    if isinstance(value, Const) and _casts_exactly(value, dtype):
        return const(value.value, dtype)
    return Apply("cast", (value,), dtype)


def bitcast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype is dtype else Apply("bitcast", (value,), dtype)


def where(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    return apply("where", condition, chosen, otherwise)


def one_of(which: Expr, options: Sequence[Expr]) -> Expr:
    """`options[which]`. A tile that takes all of `which` is left with no test, and computes what they share once."""
    value = options[0]
    for number, option in enumerate(options[1:], 1):
        value = where(apply("eq", which, affine.index(number)), option, value)
    return value


def selected(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    """As `where`, but also for the half types, on which there are no operators."""
    wide = FLOAT32 if chosen.dtype.is_half else chosen.dtype
    return cast(where(condition, cast(chosen, wide), cast(otherwise, wide)), chosen.dtype)


def larger(left: Extent, right: Extent) -> Extent:
    if isinstance(left, int) and isinstance(right, int):
        return max(left, right)
    return left if left is right else affine.extent(apply("maximum", affine.index(left), affine.index(right)))


def smaller(left: Extent, right: Extent) -> Extent:
    return affine.extent(apply("minimum", affine.index(left), affine.index(right)))


def in_piece(piece: Expr, member: Axis, size: Extent) -> Expr:
    """Where `member` of that piece lies among `size` points. The last point stands in for those beyond it."""
    return affine.index(smaller(affine.add(affine.multiply(piece, member.extent), member), affine.add(size, -1)))


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(lambda left, right: apply("and", left, right), conditions, TRUE)


def inside(subscripts: Sequence[Expr], shape: Sequence[Extent]) -> Expr:
    """Whether `subscripts` lie within `shape`."""
    return all_of(
        test
        for subscript, size in zip(subscripts, shape, strict=True)
        if not (isinstance(subscript, Axis) and subscript.settled and subscript.extent == size)
        and not (type(size) is int and subscript.bounds[0] >= 0 and subscript.bounds[1] < size)
        for test in (apply("le", affine.index(0), subscript), apply("lt", subscript, affine.index(size)))
    )


def load(tensor: Tensor, subscripts: Iterable[Expr], guarded: bool = False) -> Expr:
    """`tensor[subscripts]`. A guard that the bounds make needless is dropped."""
    subscripts = tuple(subscripts)
    if guarded and (not isinstance(tensor, Stage) or all(axis.settled for axis in tensor.axes)):
        test = FALSE if 0 in tensor.shape else inside(subscripts, tensor.shape)
        if test is FALSE:
            return const(0, tensor.dtype)
        guarded = test is not TRUE
    return Load(tensor, subscripts, guarded)


def elementwise(axes: Iterable[Axis], body: Expr) -> Stage:
    return Stage(tuple(axes), (), None, body)


def scatter(
    shape: Iterable[Extent], over: Iterable[Axis], subscripts: Iterable[Expr], body: Expr, combiner: Combiner = "add"
) -> Scatter:
    """One that starts from the identity of its combiner."""
    return Scatter(fresh_axes(shape), identity(combiner, body.dtype), tuple(over), tuple(subscripts), combiner, body)


def onto_initial(scatter: Scatter, total: Expr) -> Stage:
    """What `scatter` comes to, given the `total` of the terms for each of its places."""
    assert scatter.combiner != "set"
    is_bare = scatter.initial is identity(scatter.combiner, scatter.dtype)
    return elementwise(scatter.axes, total if is_bare else apply(scatter.combiner, scatter.initial, total))


def identity(combiner: Combiner, dtype: DType) -> Const:
    return const(identity_of(combiner, dtype), dtype)


def clamp(value: Expr, low: Extent, high: Extent) -> Expr:
    return apply("minimum", apply("maximum", value, affine.index(low)), affine.index(high))


def fresh_axes(shape: Iterable[Extent]) -> tuple[Axis, ...]:
    return tuple(Axis(f"i{position}", size) for position, size in enumerate(shape))


def copy_of(tensor: Tensor) -> Stage:
    """A stage with the elements of `tensor`, over new axes."""
    axes = fresh_axes(tensor.shape)
    return elementwise(axes, load(tensor, axes))


def zeros(shape: Sequence[Extent], dtype: DType) -> Stage:
    return elementwise(fresh_axes(shape), const(0, dtype))


def converted(tensor: Tensor, dtype: DType) -> Tensor:
    axes = fresh_axes(tensor.shape)
    return tensor if tensor.dtype is dtype else elementwise(axes, cast(load(tensor, axes), dtype))


def dense_strides(shape: Sequence[Extent], order: Sequence[int] | None = None) -> tuple[Extent, ...]:
    """The strides of a gapless array whose axes lie in `order`, outermost first."""
    strides: list[Extent] = [0] * len(shape)
    step: Extent = 1
    for position in reversed(range(len(shape)) if order is None else order):
        strides[position] = step
        step = affine.extent(affine.multiply(step, shape[position]))
    return tuple(strides)


def ravel(values: Sequence[Expr], axes: Sequence[Axis]) -> Expr:
    """The row-major position of the point of `axes` that has these values."""
    flat = affine.index(0)
    for value, axis in zip(values, axes, strict=True):
        flat = affine.add(affine.multiply(flat, axis.extent), value)
    return flat


def unravel(position: Expr, axes: Sequence[Axis]) -> dict[Axis, Expr]:
    """The values of `axes` at a row-major `position`, which is less than their volume."""
    values = {}
    for n in reversed(range(len(axes))):
        axis, quotient = axes[n], divide(position, affine.product(*(later.extent for later in axes[n + 1 :])))[0]
        above, values[axis] = divide(quotient, axis.extent) if n else (quotient, quotient)
        if not isinstance(axis.extent, int):
            return unravel(above, axes[:n]) | values
    return values


def divide(position: Expr, size: Extent) -> tuple[Expr, Expr]:
    """The quotient and the remainder."""
    if isinstance(size, int):
        return affine.floordiv(position, size), affine.mod(position, size)
    for factor in [
        step for _, step in affine.terms(position)[0] if step > 1 and affine.common_factor(size) % step == 0
    ]:
        whole, rest = divide(position, factor)
        if isinstance(rest, Axis):  # the lanes of a run, which then stay together
            above, remainder = divide(whole, affine.quotient(size, factor))
            return above, affine.combine([(remainder, factor), (rest, 1)])
    return apply("floordiv", position, size), apply("mod", position, size)


def _casts_exactly(value: Const, dtype: DType) -> bool:
    """Whether `const` computes this cast, with no saturation and no second rounding."""
    if not dtype.is_float:
        return not value.dtype.is_float or dtype is BOOL
    return value.dtype.is_float or abs(value.value) <= 1 << 53


def _call(op: str, args: tuple[Expr, ...]) -> tuple[Any, ...]:
    return (op, *args)


def _fold_where(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr | None:
    if isinstance(condition, Const):
        return chosen if condition.value else otherwise
    return chosen if chosen is otherwise else None


def _fold_float(op: str, args: tuple[Expr, ...]) -> Expr | None:
    match _call(op, args):
        case "mul" | "div", _, Const(1.0):
            return args[0]
        case "mul", Const(1.0), _:
            return args[1]
        case "neg", Const(number, dtype):
            return Const(-number, dtype)
        case "add" | "sub" | "mul", Const(left, dtype), Const(right):
            return const(getattr(operator, op)(left, right), dtype)
        case "div", Const(left, dtype), Const(right) if right:
            return const(left / right, dtype)
        case "div", value, Const(number, dtype) if _has_exact_reciprocal(number) and dtype in (FLOAT32, FLOAT64):
            return apply("mul", value, const(1 / number, dtype))
    return None


def _has_exact_reciprocal(number: float) -> bool:
    fraction, exponent = math.frexp(number)
    return abs(fraction) == 0.5 and abs(exponent) < 100


def _fold_index(op: str, args: tuple[Expr, ...]) -> Expr | None:
    """Keeps int64 arithmetic affine. Sums of data stay as they are: a long chain of them would be quadratic."""
    if args[0].dtype is not INT64 or any(arg.lanes > 1 for arg in args):
        return None
    match _call(op, args):
        case "add" | "sub", left, right if not (left.reads and right.reads) or _has_range(left, right):
            return affine.combine([(left, 1), (right, 1 if op == "add" else -1)])
        case "neg", value:
            return affine.multiply(value, -1)
        case "abs", value if value.bounds[0] >= 0 or value.bounds[1] <= 0:
            return affine.multiply(value, 1 if value.bounds[0] >= 0 else -1)
        case ("mul", value, Const(factor)) | ("mul", Const(factor), value):
            return affine.multiply(value, int(factor))
        case "mul", left, right if affine.is_symbolic(left) and affine.is_symbolic(right):
            return affine.multiply(left, right)
        case "floordiv", value, Const(divisor) if divisor > 0:
            return affine.floordiv(value, int(divisor))
        case "mod", value, Const(divisor) if divisor > 0:
            return affine.mod(value, int(divisor))
    return None


def _has_range(*values: Expr) -> bool:
    return any(axis.is_ragged for value in values for axis in value.axes)


def _fold_integer(op: str, args: tuple[Expr, ...]) -> Expr | None:
    dtype = args[0].dtype
    if op in _INTEGER_FOLDS and all(isinstance(arg, Const) for arg in args):
        return const(_INTEGER_FOLDS[op](*(arg.bounds[0] for arg in args)), dtype)
    if op in COMPARISONS or op in ("minimum", "maximum"):
        return _fold_order(op, *args)
    if dtype is BOOL:
        match _call(op, args):
            case "not", Const(value):
                return FALSE if value else TRUE
            case ("and" | "or", Const(value), other) | ("and" | "or", other, Const(value)):
                return other if bool(value) == (op == "and") else const(value, BOOL)
    return None


def _fold_order(op: str, left: Expr, right: Expr) -> Expr | None:
    """Decides a comparison from the bounds of `left - right`."""
    low, high = left.bounds[0] - right.bounds[1], left.bounds[1] - right.bounds[0]
    related = not (isinstance(left, Const) or isinstance(right, Const) or left.reads or right.reads)
    if related and left.dtype is INT64 and affine.cannot_overflow(left, right):
        least, greatest = affine.subtract(left, right).bounds
        low, high = max(low, least), min(high, greatest)
    equal, unequal = low == high == 0, low > 0 or high < 0
    holds, fails, then, otherwise = {
        "lt": (high < 0, low >= 0, TRUE, FALSE),
        "le": (high <= 0, low > 0, TRUE, FALSE),
        "eq": (equal, unequal, TRUE, FALSE),
        "ne": (unequal, equal, TRUE, FALSE),
        "minimum": (high <= 0, low >= 0, left, right),
        "maximum": (low >= 0, high <= 0, left, right),
    }[op]
    return then if holds else otherwise if fails else None
