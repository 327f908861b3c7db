"""New values: from outside arrays, constants, ranges, scatters and random numbers."""

import math
from typing import Any

import numpy as np

from einkern.errors import ShapeError, TraceError
from einkern.ir import affine, build
from einkern.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from einkern.ir.nodes import Expr
from einkern.language import extents, shaping, tree
from einkern.language.binding import positional
from einkern.language.elementwise import combined
from einkern.language.operands import lift
from einkern.language.promotion import astype, convert, converted, settled_type
from einkern.language.sites import error
from einkern.language.value import Origin, Value


def asarray(x: Any, dtype: Any = None) -> Value:
    """`x` as a value. An outside array is copied now, and frozen. A list of Python floats is weak, as they are."""
    if isinstance(x, list | tuple | range):
        if any(isinstance(leaf, Value) for leaf in tree.flatten(x)[0]):
            return asarray(shaping.stack([asarray(item) for item in x]), dtype)
        try:
            data = np.array(x)
        except ValueError:
            raise error(ShapeError, "the rows of a nested list must all have the same length") from None
        plain = dtype is None and data.dtype == np.float64 and all(type(n) in (int, float) for n in tree.flatten(x)[0])
        if plain:
            return converted(lift(data), FLOAT64, Origin.NUMBERS)
        x = data
    return lift(x) if dtype is None else astype(x, dtype)


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Value:
    """A Python float fills the op's default float type unless `dtype` says otherwise."""
    fill = lift(fill_value)
    return shaping.broadcast_to(astype(fill, settled_type(fill) if dtype is None else dtype), shape)


def zeros(shape: Any, dtype: Any = None) -> Value:
    return full(shape, 0.0, dtype)


def ones(shape: Any, dtype: Any = None) -> Value:
    return full(shape, 1.0, dtype)


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Value:
    value = lift(x)
    return full(value.shape, fill_value, settled_type(value) if dtype is None else dtype)


def zeros_like(x: Any, dtype: Any = None) -> Value:
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Value:
    return full_like(x, 1, dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Value:
    """As NumPy's: int64 if every argument is an integer, else the op's default float type."""
    ends = (0, start, step) if stop is None else (start, stop, step)
    floats = any(isinstance(end, float | np.floating) for end in ends)
    first, last, stride = (
        float(end) if isinstance(end, float | np.floating) else extents.integer(end, "an argument of arange")
        for end in ends
    )
    if not isinstance(stride, int | float) or stride == 0:
        raise error(ShapeError, f"the step of arange must be a constant other than 0, not {step}")
    if isinstance(first, float) or isinstance(last, float) or isinstance(stride, float):
        steps = (float(ends[1]) - float(ends[0])) / stride
        if not math.isfinite(steps):
            raise error(ShapeError, f"arange{ends} has no end")
        length = extents.extent(max(math.ceil(steps), 0))
    else:
        span = affine.subtract(last, first) if stride > 0 else affine.subtract(first, last)
        count = affine.floordiv(affine.add(span, abs(stride) - 1), abs(stride))
        length = affine.extent(build.apply("maximum", count, affine.index(0)))
    counter = Value(positional([length])[0], (length,), INT64, origin=Origin.INDICES)
    start, step = (end.item() if isinstance(end, np.generic) else end for end in ends[::2])
    return astype(counter * step + start, dtype if dtype is not None else float if floats else INT64)


def random(seed: Any, *counters: Any) -> Value:
    """A float32 uniform in [0, 1) that depends on nothing but these integers, and is the same on every target."""
    values = [lift(item) for item in (seed, *counters)]
    state: Expr = affine.index(0)
    for value in values:
        if value.element.is_float:
            raise error(TraceError, f"ek.random takes integers, not {value}")
        step = build.apply("mul", affine.add(convert(value, INT64), 1), affine.index(0x9E3779B97F4A7C15))
        state = _mix(build.apply("add", state, step))
    fraction = build.cast(build.cast(_high_bits(state, 24), INT32), FLOAT32)
    return combined(build.apply("mul", fraction, build.const(2.0**-24, FLOAT32)), values, FLOAT32, Origin.DATA)


def _mix(bits: Expr) -> Expr:
    """SplitMix64's finaliser: a bijection in which each bit of the input flips half of the output."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = build.apply("mul", build.apply("xor", bits, _high_bits(bits, 64 - shift)), affine.index(factor))
    return bits


def _high_bits(bits: Expr, count: int) -> Expr:
    return build.apply("and", build.apply("shr", bits, affine.index(64 - count)), affine.index((1 << count) - 1))
