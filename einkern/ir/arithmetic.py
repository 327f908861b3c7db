"""The scalar operators on NumPy arrays: the definition that compiled code is tested against."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from einkern.ir.dtypes import BFLOAT16, BOOL, DType
from einkern.ir.operators import External

Data: TypeAlias = np.ndarray[Any, Any]


def compute(op: str, args: list[Data], dtype: DType) -> Data:
    """The operator `op`, whose result has type `dtype`. The caller silences NumPy's warnings."""
    if isinstance(op, External):
        return np.asarray(op.evaluate(*args))
    if op == "cast":
        return _cast(args[0], dtype)
    if op == "bitcast":
        return args[0].view(dtype.numpy)
    if op == "pow" and not dtype.is_float:
        return _integer_power(*args)
    if op in _ROUNDED_FROM_FLOAT64:
        return np.asarray(_ROUNDED_FROM_FLOAT64[op](*(arg.astype(np.float64) for arg in args)), dtype.numpy)
    return np.asarray(_EXACT[op](*args))


def _cast(value: Data, dtype: DType) -> Data:
    if dtype is BOOL:
        return np.asarray(value != 0)
    if dtype is BFLOAT16 and value.itemsize >= 4:
        value = _round_to_odd(value)
    if value.dtype.kind in "biu" or dtype.is_float:
        return value.astype(dtype.numpy)
    low, high = dtype.limits
    wide = value.astype(np.float64)
    fits = (wide > low) & (wide < high)
    limit = np.where(wide > 0, high, low).astype(dtype.numpy)
    return np.where(fits, np.where(fits, wide, 0).astype(dtype.numpy), limit)


def _round_to_odd(value: Data) -> Data:
    """A float32 that rounds to the same bfloat16 as `value` does. ml_dtypes would round to the nearest twice."""
    single = value.astype(np.float32)
    error = value.astype(np.longdouble) - single
    inexact = (np.abs(error) > 0) & (single.view(np.uint32) & 1 == 0)
    return np.where(inexact, np.nextafter(single, np.copysign(np.inf, error).astype(np.float32)), single)


def _integer_power(base: Data, exponent: Data) -> Data:
    reciprocal = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, reciprocal, np.power(base, np.maximum(exponent, 0)))


def _power(base: Data, exponent: Data) -> Data:
    # NumPy takes a square root for an exponent of 0.5, which differs from IEEE's `pow` at -0.0 and -inf.
    return np.asarray(np.power(np.where((exponent == 0.5) & ((base == 0) | np.isinf(base)), abs(base), base), exponent))


def _sigmoid(value: Data) -> Data:
    small = np.exp(-np.abs(value))
    return np.asarray(np.where(value < 0, small, 1) / (1 + small))


_ROUNDED_FROM_FLOAT64: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan2")},
    "sigmoid": _sigmoid,
    "erf": np.frompyfunc(math.erf, 1, 1),
    "erfc": np.frompyfunc(math.erfc, 1, 1),
    "pow": _power,
    "fma": lambda a, b, c: a * b + c,
}

_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "abs", "mod", "minimum", "maximum", "floor", "ceil", "sqrt")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "floordiv": np.floor_divide,
    "round": np.rint,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "where": np.where,
    "keep": np.asarray,
}
