"""The derivative of each scalar operator."""

import math
from collections.abc import Callable
from dataclasses import replace

from einkern.autodiff.terms import Term
from einkern.errors import TraceError
from einkern.ir import build
from einkern.ir.dtypes import FLOAT32
from einkern.ir.nodes import Apply, Const, Expr
from einkern.ir.operators import External

STEPS = ("floor", "ceil", "round", "floordiv")  # whose derivative is 0


def pull_back(node: Apply, position: int, term: Term) -> Term | None:
    """What argument `position` of `node` gets of `term`, the cotangent of `node`."""
    x, other = node.args[position], node.args[position - 1]

    def number(value: float) -> Expr:
        return build.const(value, node.dtype)

    def operator(op: str) -> Callable[..., Expr]:
        return lambda *args: build.apply(op, *(arg if isinstance(arg, Expr) else number(arg) for arg in args))

    add, sub, mul, less, equal, where = map(operator, ("add", "sub", "mul", "lt", "eq", "where"))
    if isinstance(node.op, External):
        slope = node.op.slope(position, node.args)
        scaled = term.times(build.cast(slope, node.dtype))
        return replace(scaled, value=build.cast(scaled.value, x.dtype))
    match node.op, position:
        case ("add" | "keep", _) | ("sub", 0):
            return term
        case ("sub", 1) | ("neg", _):
            return term.negated()
        case "mul", _ if x is other:
            return term.times(number(2)).times(x) if position == 0 else None
        case "mul", _:
            return term.times(other)
        case "div", 0:
            return term.over(other)
        case "div", 1:
            return term.over(x).times(node).negated()
        case "cast", _:
            return replace(term, value=build.cast(term.value, FLOAT32 if x.dtype.is_half else x.dtype))
        case "where", _:
            return term.only(node.args[0] if position == 1 else build.apply("not", node.args[0]))
        case "maximum" | "minimum", _:
            loses = less(x, other) if node.op == "maximum" else less(other, x)
            return term.only(build.apply("not", loses)).times(where(equal(x, other), 0.5, 1))
        case "abs", _:
            return term.times(where(less(0, x), 1, where(less(x, 0), -1, 0)))
        case "mod", _:
            return term if position == 0 else term.times(build.apply("floordiv", other, x)).negated()
        case "exp", _:
            return term.times(node)
        case "exp2", _:
            return term.times(number(math.log(2))).times(node)
        case "expm1", _:
            return term.times(build.apply("exp", x))
        case "log", _:
            return term.over(x)
        case "log2" | "log10", _:
            return term.times(number(1 / math.log(2 if node.op == "log2" else 10))).over(x)
        case "log1p", _:
            return term.over(add(x, 1))
        case "sqrt", _:
            return term.times(number(0.5)).over(node)
        case "sin", _:
            return term.times(build.apply("cos", x))
        case "cos", _:
            return term.times(build.apply("sin", x)).negated()
        case "tan", _:
            return term.times(add(1, mul(node, node)))
        case "asin" | "acos", _:
            rising = term.over(build.apply("sqrt", mul(sub(1, x), add(1, x))))
            return rising if node.op == "asin" else rising.negated()
        case "atan2", 0 if other is number(1):
            return term.over(add(1, mul(x, x)))
        case "atan2", _:  # a power of two keeps the squares in range, and the slope at the origin is 0
            size = build.apply("maximum", build.apply("abs", x), build.apply("abs", other))
            limit = 2.0 ** (50 if node.dtype is FLOAT32 else 500)
            far = 2.0 ** (100 if node.dtype is FLOAT32 else 600)
            scale = where(less(limit, size), 1 / far, where(less(size, 1 / limit), far, 1))
            own, across = mul(x, scale), mul(other, scale)
            squares = where(equal(size, 0), 1, add(mul(own, own), mul(across, across)))
            rising = term.times(mul(build.apply("div", across, squares), scale))
            return rising if position == 0 else rising.negated()
        case "tanh", _:
            return term.times(sub(1, mul(node, node)))
        case "sigmoid", _:
            return term.times(mul(node, sub(1, node)))
        case "erf" | "erfc", _:
            peak = (2 if node.op == "erf" else -2) / math.sqrt(math.pi)
            return term.times(number(peak)).times(build.apply("exp", build.apply("neg", mul(x, x))))
        case "pow", 0 if isinstance(other, Const):
            if other.value in (0, 1, 2):
                return (None, term, term.times(other).times(x))[int(other.value)]
            return term.times(other).times(build.apply("pow", x, sub(other, 1)))
        case "pow", 0:  # x ** 0 is constant even at 0
            flat = build.apply("and", equal(other, 0), equal(x, 0))
            return term.times(other).times(build.apply("pow", where(flat, 1, x), sub(other, 1)))
        case "pow", 1:  # and so is 0 ** x, for x >= 0
            flat = build.apply("and", equal(other, 0), build.apply("le", number(0), x))
            return term.times(node).times(build.apply("log", where(flat, 1, other)))
    raise TraceError(f"the derivative of {node.op} is not known")
