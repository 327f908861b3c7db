"""Running totals and products, as scans."""

import math
from collections.abc import Callable
from typing import Any

from einkern.ir import build, formulas
from einkern.ir.dtypes import FLOAT64
from einkern.language import elementwise, extents, reductions, shaping
from einkern.language.binding import index, tensor
from einkern.language.loops import scan
from einkern.language.promotion import astype, converted
from einkern.language.reductions import widened
from einkern.language.value import Value

_SERIAL, _WIDE = 256, 32  # a longer cumsum runs in blocks, side by side, unless it has this many rows to do so with


def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Value:
    """Running totals along `axis`, or along the flattened value. Bools and integers are summed as int64."""
    if dtype is not None:
        return astype(cumsum(astype(x, dtype), axis), dtype)
    value = widened(x)
    if axis is None:
        value, axis = value.flatten(), 0
    terms = shaping.moveaxis(value, axis, 0)
    if value.element.is_float:
        terms = converted(terms, FLOAT64)  # so that the error does not grow with the length
    if any(axis.is_ragged for axis in value.free):
        return shaping.moveaxis(converted(_by_masks(terms, reductions.sum, 0), value.element, value.origin), 0, axis)
    totals = _running_totals(terms, lambda total: converted(total, value.element, value.origin))
    return shaping.moveaxis(totals, 0, axis)


def cumprod(x: Any, axis: int | None = None, dtype: Any = None) -> Value:
    """Running products along `axis`, or along the flattened value. Bools and integers are multiplied as int64."""
    if dtype is not None:
        return astype(cumprod(astype(x, dtype), axis), dtype)
    value = widened(x)
    if axis is None:
        value, axis = value.flatten(), 0
    factors = shaping.moveaxis(value, axis, 0)
    if value.element.is_float:
        factors = converted(factors, FLOAT64)  # so that the error does not grow with the length

    if any(axis.is_ragged for axis in value.free):
        return shaping.moveaxis(converted(_by_masks(factors, reductions.prod, 1), value.element, value.origin), 0, axis)

    # No blocks: one could overflow where the running product does not, and a zero before it would then make NaN.
    def step(product: Value, factor: Value) -> tuple[Value, Value]:
        return product * factor, converted(product * factor, value.element, value.origin)

    one = factors.like(build.const(1, factors.expr.dtype), factors.extents[1:])
    return shaping.moveaxis(scan(step, one, factors)[1], 0, axis)


def _by_masks(terms: Value, reduce: Callable[..., Value], identity: int) -> Value:
    """A carry cannot have a range free, so each total is then a reduction of its own."""
    place, earlier = index("place", terms.shape[0]), index("earlier", terms.shape[0])
    return tensor(place, reduce(elementwise.where(earlier <= place, terms[earlier], identity), over=earlier))


def _running_totals(terms: Value, rounded: Callable[[Value], Value] = lambda total: total) -> Value:
    length = terms.extents[0]
    if not isinstance(length, int) or length <= _SERIAL or formulas.typical(extents.count(terms.extents[1:])) >= _WIDE:
        zero = terms.like(build.const(0, terms.expr.dtype), terms.extents[1:])
        totals: Value = scan(lambda total, term: (total + term, rounded(total + term)), zero, terms)[1]
        return totals
    width = min(math.isqrt(length), _SERIAL)
    within, block, place = index("within", width), index("block", -(-length // width)), index("place", length)
    local = _running_totals(tensor((within, block), terms.padded(0)[block * width + within]))
    before = _running_totals(local[-1]).padded(0)[place // width - 1]
    return rounded(tensor(place, before + local[place % width, place // width]))
