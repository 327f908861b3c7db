"""Functions of one element at a time. Operands broadcast, and the result has the free indices of them all."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

from einkern.errors import TraceError
from einkern.ir import affine, build
from einkern.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from einkern.ir.nodes import Const, Expr
from einkern.ir.operators import COMPARISONS, OPERATORS
from einkern.language import checks, extents
from einkern.language.operands import lift, spread_over
from einkern.language.promotion import common_type, convert, converted, stored
from einkern.language.sites import error
from einkern.language.value import Origin, Value

_MIRRORED = {"gt": "lt", "ge": "le"}
_ON_BOOLS = {"add": "or", "mul": "and"}
_OF_FLOATS = ("div", "atan2")  # integers are converted first
_NOT_MODULAR = ("floordiv", "mod", "pow", "shl", "shr")  # wrapping an operand first would change the result
_SPELLINGS = {"sub": "-", "neg": "-", "floordiv": "//", "mod": "%", "pow": "**", "not": "~"}
_SPELLINGS |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}


def combined(expr: Expr, operands: Sequence[Value], element: DType, origin: Origin) -> Value:
    """`expr`, made of the elements of `operands`, as a value."""
    free = operands[0].free
    for operand in operands[1:]:
        if not operand.free <= free:
            free = free | operand.free
    shape = extents.broadcast([operand.extents for operand in operands])
    for operand in operands:
        expr = spread_over(shape, expr, operand)
    return Value(expr, shape, element, free, origin)


def binary(op: str, first: Any, second: Any) -> Value:
    if op in _MIRRORED:
        return binary(_MIRRORED[op], second, first)
    operands = _lift_pair(first, second, op in _OF_FLOATS)
    element, origin = common_type(operands, floating=op in _OF_FLOATS)
    if op == "pow" and origin is Origin.NUMBERS and not element.is_float and operands[1].expr.bounds[1] < 0:
        element = FLOAT64  # as in Python
    if op in COMPARISONS:
        return combined(build.apply(op, *_comparable(operands, element)), operands, BOOL, origin)
    if element is BOOL and "bool" not in OPERATORS[op].kinds:
        op, element = (op, INT64) if origin is Origin.NUMBERS else (_ON_BOOLS.get(op, op), BOOL)
    _require_kind(op, element)
    if op in ("minimum", "maximum") and element.kind == "int":
        operands = [_saturated(operand, element) for operand in operands]
    widens = op in _NOT_MODULAR and element.kind == "int" and not all(_fits(operand, element) for operand in operands)
    left, right = (convert(operand, INT64 if widens else element) for operand in operands)
    if op == "pow" and right is Const(2, INT64):
        op, right = "mul", left
    expr = build.apply(op, left, right)
    result = combined(build.cast(expr, element) if widens else expr, operands, element, origin)
    if op in ("floordiv", "mod") and not element.is_float:
        checks.require_nonzero(right, result)
    if op == "pow" and not element.is_float and not all(operand.origin is Origin.DATA for operand in operands):
        checks.require_whole_power(left, right, result)
    return result


def unary(op: str, operand: Any) -> Value:
    value = lift(operand)
    if value.element is BOOL and value.origin is Origin.NUMBERS and "bool" not in OPERATORS[op].kinds:
        value = converted(value, INT64, value.origin)  # as in Python
    _require_kind(op, value.element)
    return value.like(build.apply(op, value.expr))


def floating(operand: Any) -> Value:
    """`operand` as a float, of its own type if it has one."""
    value = lift(operand)
    return converted(value, *common_type([value], floating=True))


def truth(operand: Any) -> Value:
    value = lift(operand)
    return converted(value, BOOL, value.origin)


def where(condition: Any, x: Any, y: Any) -> Value:
    """`x` where `condition` holds, else `y`. Both are computed, so both must be in bounds."""
    test, branches = truth(condition), _lift_pair(x, y)
    element, origin = common_type(branches)
    expr = build.where(test.expr, *(convert(branch, element) for branch in branches))
    return combined(expr, [test, *branches], element, origin)


def maximum(x: Any, y: Any) -> Value:
    """The greater, or NaN if either is. A tie splits the gradient evenly."""
    return binary("maximum", x, y)


def minimum(x: Any, y: Any) -> Value:
    """The lesser, or NaN if either is. A tie splits the gradient evenly."""
    return binary("minimum", x, y)


def clip(x: Any, min: Any = None, max: Any = None) -> Value:
    """`minimum(maximum(x, min), max)`; a limit of None is no limit."""
    value = +lift(x) if min is None else maximum(x, min)
    return value if max is None else minimum(value, max)


def abs(x: Any) -> Value:
    value = lift(x)
    return +value if value.element is BOOL else unary("abs", value)


def sign(x: Any) -> Value:
    """-1, 0 or 1, and NaN for NaN."""
    value = lift(x)
    if value.element is BOOL:
        return +value
    neither = where(isnan(value), math.nan, 0.0) if value.element.is_float else 0
    return value.like(convert(where(value > 0, 1, where(value < 0, -1, neither)), value.element))


def isnan(x: Any) -> Value:
    value = lift(x)
    return binary("ne", value, value)


def isinf(x: Any) -> Value:
    return binary("eq", abs(floating(x)), math.inf)


def isfinite(x: Any) -> Value:
    return abs(floating(x)) < math.inf


def rsqrt(x: Any) -> Value:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


def square(x: Any) -> Value:
    value = lift(x)
    return value * value


def atan(x: Any) -> Value:
    """The inverse of `tan`, between -pi/2 and pi/2."""
    return atan2(x, 1.0)


def atan2(y: Any, x: Any) -> Value:
    """The angle of the point `(x, y)`, between -pi and pi. Its gradient is 0 at the origin."""
    return binary("atan2", y, x)


def logaddexp(x: Any, y: Any) -> Value:
    """`log(exp(x) + exp(y))`, without overflow. Its gradient is 0 where both are the same infinity."""
    operands = _lift_pair(x, y, as_floats=True)
    first, second = (converted(operand, *common_type(operands, floating=True)) for operand in operands)
    # Unlike `maximum` and `abs`, a choice keeps derivatives of every order right at a tie.
    larger, smaller = where(first > second, first, second), where(first > second, second, first)
    total = larger + log1p(exp(smaller - larger))
    return where(isinf(larger) & (larger == smaller), where(larger > 0, math.inf, -math.inf), total)


def _function(op: str, doc: str) -> Callable[[Any], Value]:
    rounds = op in ("floor", "ceil", "round")

    def function(x: Any) -> Value:
        value = lift(x)
        return +value if rounds and not value.element.is_float else unary(op, floating(value))

    function.__name__ = function.__qualname__ = op
    function.__doc__ = doc
    return function


floor = _function("floor", "Rounds down, keeping the type.")
ceil = _function("ceil", "Rounds up, keeping the type.")
round = _function("round", "Rounds to the nearest integer, ties to even, keeping the type.")
exp = _function("exp", "The exponential.")
exp2 = _function("exp2", "`2 ** x`, exact at whole numbers.")
expm1 = _function("expm1", "`exp(x) - 1`, accurate near 0.")
log = _function("log", "The natural logarithm.")
log2 = _function("log2", "The logarithm to base 2, exact at powers of two.")
log10 = _function("log10", "The logarithm to base 10.")
log1p = _function("log1p", "`log(1 + x)`, accurate near 0.")
sqrt = _function("sqrt", "The square root.")
sin = _function("sin", "The sine of an angle in radians.")
cos = _function("cos", "The cosine of an angle in radians.")
tan = _function("tan", "The tangent of an angle in radians.")
asin = _function("asin", "The inverse of `sin`, between -pi/2 and pi/2.")
acos = _function("acos", "The inverse of `cos`, between 0 and pi.")
tanh = _function("tanh", "The hyperbolic tangent.")
sigmoid = _function("sigmoid", "`1 / (1 + exp(-x))`.")
erf = _function("erf", "The error function.")
erfc = _function("erfc", "`1 - erf(x)`, accurate for a large `x`.")


def _lift_pair(first: Any, second: Any, as_floats: bool = False) -> list[Value]:
    """A Python integer too large for an int64 is still welcome beside a float."""
    if type(first) is int and INT64.wrap(first) != first:
        return _lift_pair(second, first, as_floats)[::-1] if type(second) is not int else [lift(first)]
    value = lift(first)
    huge = type(second) is int and INT64.wrap(second) != second and builtins.abs(second) < 1e308
    return [value, lift(float(second) if huge and (as_floats or value.element.is_float) else second)]


def _require_kind(op: str, element: DType) -> None:
    if element.kind not in OPERATORS[op].kinds:
        raise error(TraceError, f"{_SPELLINGS.get(op, op)} does not work on {element.kind}s; convert with .astype")


def _fits(value: Value, element: DType) -> bool:
    return element.limits[0] <= value.expr.bounds[0] and value.expr.bounds[1] <= element.limits[1]


def _comparable(operands: Sequence[Value], element: DType) -> list[Expr]:
    """A number rounds to the half type that it is compared with, but never wraps to fit an integer type."""
    if element.kind == "int" and not all(_fits(operand, element) for operand in operands):
        element = INT64
    return [
        build.cast(stored(operand, element), FLOAT32) if operand.weak and element.is_half else convert(operand, element)
        for operand in operands
    ]


def _saturated(value: Value, element: DType) -> Value:
    """A limit beyond the range of an integer type limits nothing, where wrapping it would."""
    if _fits(value, element):
        return value
    low, high = map(affine.index, element.limits)
    return value.like(build.apply("minimum", build.apply("maximum", value.expr, low), high))
