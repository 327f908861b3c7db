"""Operators of one element at a time."""

import math
import operator
from typing import Any

import einkern as ek
from einkern import Value, nn
from einkern.aten.folding import is_same
from einkern.aten.table import Result, as_type, entry, pointwise, promoted, widened
from einkern.nn._checks import is_float

_AS_IN_EK = """
    abs acos asin atan atan2 ceil cos erf erfc exp exp2 expm1 floor log log10 log1p log2 logaddexp maximum minimum
    round rsqrt sigmoid sin sqrt tan tanh
"""
_AS_IN_NN = "gelu leaky_relu mish relu silu softplus"


def _comparison(name: str) -> None:
    entry(f"{name}.Tensor {name}.Scalar")(lambda x, y: getattr(operator, name)(*promoted(x, y)))


for _name in _AS_IN_EK.split():
    pointwise(_name)(getattr(ek, _name))
for _name in _AS_IN_NN.split():
    pointwise(_name)(getattr(nn, _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name)
for _name, _op in (("and", operator.and_), ("or", operator.or_), ("xor", operator.xor)):
    pointwise(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar bitwise_{_name}.Scalar_Tensor logical_{_name}")(_op)
for _name, _op in (("left", operator.lshift), ("right", operator.rshift)):
    pointwise(" ".join(f"bitwise_{_name}_shift.{kind}" for kind in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")))(_op)
    pointwise(f"__{_name[0]}shift__.Tensor __{_name[0]}shift__.Scalar")(_op)

pointwise("neg")(operator.neg)
pointwise("bitwise_not logical_not")(operator.invert)
pointwise("mul.Tensor mul.Scalar")(operator.mul)
pointwise("div.Tensor div.Scalar true_divide.Tensor")(operator.truediv)
pointwise("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(operator.mod)
pointwise("reciprocal")(lambda x: 1 / x)
pointwise("clamp clamp.Tensor hardtanh")(ek.clip)
entry("isnan")(ek.isnan)
entry("isinf")(ek.isinf)


@pointwise("add.Tensor add.Scalar")
def add(x: Any, y: Any, alpha: Any = 1) -> Any:
    return x + _scaled(y, alpha)


@pointwise("sub.Tensor sub.Scalar")
def sub(x: Any, y: Any, alpha: Any = 1) -> Any:
    return x - _scaled(y, alpha)


@pointwise("div.Tensor_mode div.Scalar_mode")
def divide(x: Value, y: Any, rounding: str | None) -> Any:
    if rounding == "floor":
        return x // y
    if rounding is None or is_float(x):
        return trunc((x / y).astype(x.dtype)) if rounding else x / y
    return (x - fmod(x, y)) // y


@pointwise("fmod.Tensor fmod.Scalar")
def fmod(x: Value, y: Any) -> Value:
    if is_float(x):
        return copysign(abs(x) % abs(y), x)
    return ek.where((x % y != 0) & ((x < 0) != (y < 0)), x % y - y, x % y)


@entry("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def power(x: Any, y: Any, *, result: Result) -> Any:
    base = as_type(x, result.dtype) if result.dtype.is_floating_point else ek.asarray(x, result.dtype)
    return base ** as_type(y, result.dtype)


@entry("where.self")
def where(condition: Value, x: Value, y: Value, *, result: Result) -> Value:
    return ek.where(condition, x.astype(result.dtype), y.astype(result.dtype))


@pointwise("sign")
def sign(x: Value) -> Value:
    return ek.where(ek.isnan(x), 0, ek.sign(x))


@pointwise("trunc")
def trunc(x: Value) -> Value:
    return ek.where(x < 0, ek.ceil(x), ek.floor(x))


@pointwise("round.decimals")
def round_to(x: Value, decimals: int) -> Value:
    scale = 10.0 ** abs(decimals)
    return ek.round(x * scale) / scale if decimals >= 0 else ek.round(x / scale) * scale


@pointwise("fmax")
def fmax(x: Value, y: Value) -> Value:
    return ek.where(ek.isnan(y) | (x > y), x, y)


@pointwise("fmin")
def fmin(x: Value, y: Value) -> Value:
    return ek.where(ek.isnan(y) | (x < y), x, y)


@entry("signbit")
def signbit(x: Value) -> Value:
    return (_bits(x) if is_float(x) else x) < 0


@pointwise("copysign.Tensor copysign.Scalar")
def copysign(x: Value, y: Any) -> Value:
    return ek.where(signbit(ek.asarray(y, x.dtype)), -abs(x), abs(x))


@pointwise("nextafter")
def nextafter(x: Value, y: Value) -> Value:
    stepped = (_bits(x) + ek.where((y > x) == (x > 0), 1, -1)).view(x.dtype)
    least = copysign(ek.ones_like(_bits(x)).view(x.dtype), y)
    return ek.where(ek.isnan(x) | ek.isnan(y), math.nan, ek.where(x == y, y, ek.where(x == 0, least, stepped)))


@entry("frexp.Tensor")
def frexp(x: Value) -> tuple[Value, Value]:
    """A float64 that is subnormal is scaled first, so that its exponent is all in its bits."""
    is_tiny = abs(x.astype("float64")) < 2.0**-1000
    bits = _bits(x.astype("float64") * ek.where(is_tiny, 2.0**64, 1.0))
    mantissa = (bits & ~(0x7FF << 52) | 1022 << 52).view("float64")
    is_ordinary = ek.isfinite(x) & (x != 0)
    return ek.where(is_ordinary, mantissa, x), ek.where(is_ordinary, (bits >> 52 & 0x7FF) - 1022 - 64 * is_tiny, 0)


@pointwise("hypot")
def hypot(x: Value, y: Value) -> Value:
    larger, smaller = ek.maximum(abs(x), abs(y)), ek.minimum(abs(x), abs(y))
    length = ek.where(larger == 0, 0, larger * ek.sqrt(1 + ek.square(smaller / larger)))
    return ek.where(ek.isinf(x) | ek.isinf(y), math.inf, length)


@pointwise("gcd")
def gcd(x: Value, y: Value) -> Any:
    each = ek.broadcast_to(abs(x), (x + y).shape), ek.broadcast_to(abs(y), (x + y).shape)

    def step(pair: tuple[Value, Value]) -> tuple[Value, Value]:
        a, b = pair
        return ek.where(b == 0, a, b), fmod(a, ek.where(b == 0, 1, b))

    return ek.while_loop(lambda pair: ek.any(pair[1] != 0), step, each)[0]


@pointwise("lcm")
def lcm(x: Value, y: Value) -> Value:
    return abs(x // ek.maximum(gcd(x, y), 1) * y)


@pointwise("sinh")
def sinh(x: Value) -> Value:
    grown, root = ek.expm1(abs(x)), ek.exp(abs(x) / 2)  # the root overflows only when the result has to
    return copysign(ek.where(abs(x) > 20, root * (root / 2), (grown + grown / (grown + 1)) / 2), x)


@pointwise("cosh")
def cosh(x: Value) -> Value:
    root = ek.exp(abs(x) / 2)
    return root * (root / 2) + 0.5 / root / root


@pointwise("asinh")
def asinh(x: Value) -> Value:
    size = abs(widened(x))
    near = ek.log1p(size + size * size / (1 + ek.sqrt(1 + size * size)))
    return copysign(ek.where(size > 1e9, ek.log(size) + math.log(2), near), x)


@pointwise("acosh")
def acosh(x: Value) -> Value:
    near = ek.log1p(x - 1 + ek.sqrt(x - 1) * ek.sqrt(x + 1))
    return ek.where(widened(x) > 1e9, ek.log(x) + math.log(2), near)


@pointwise("atanh")
def atanh(x: Value) -> Value:
    return (ek.log1p(x) - ek.log1p(-x)) / 2


@pointwise("elu")
def elu(x: Value, alpha: Any, scale: Any, input_scale: Any) -> Value:
    return ek.where(x > 0, scale * x, alpha * scale * ek.expm1(input_scale * x))


def _scaled(x: Any, factor: Any) -> Any:
    return x if is_same(factor, 1) else factor * x


def _bits(x: Value) -> Value:
    return x.view(f"int{8 * x.dtype.itemsize}")
