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
_Rounding = Callable[[Value], Value]


def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Value:
    """Running totals along `axis`, or along the flattened value. Bools and integers are summed as int64."""
    return _accumulated(x, axis, dtype, _running_totals, reductions.sum, 0)


def cumprod(x: Any, axis: int | None = None, dtype: Any = None) -> Value:
    """Running products along `axis`, or along the flattened value. Bools and integers are multiplied as int64."""
    return _accumulated(x, axis, dtype, _running_products, reductions.prod, 1)


def _accumulated(
    x: Any,
    axis: int | None,
    dtype: Any,
    running: Callable[[Value, _Rounding], Value],
    reduce: Callable[..., Value],
    identity: int,
) -> Value:
    value = widened(x if dtype is None else astype(x, dtype))
    if axis is None:
        value, axis = value.flatten(), 0
    terms = shaping.moveaxis(value, axis, 0)
    if value.element.is_float:
        terms = converted(terms, FLOAT64)  # so that the error does not grow with the length

    def rounded(total: Value) -> Value:
        return converted(total, value.element, value.origin)

    is_ragged = any(free.is_ragged for free in value.free)
    totals = shaping.moveaxis(
        rounded(_by_masks(terms, reduce, identity)) if is_ragged else running(terms, rounded), 0, axis
    )
    return totals if dtype is None else astype(totals, dtype)


def _running_products(factors: Value, rounded: _Rounding) -> Value:
    """No blocks: one could overflow where the running product does not, and a zero before it would then make NaN."""
    one = factors.like(build.const(1, factors.expr.dtype), factors.extents[1:])
    products: Value = scan(lambda product, factor: (product * factor, rounded(product * factor)), one, factors)[1]
    return products


def _by_masks(terms: Value, reduce: Callable[..., Value], identity: int) -> Value:
    """A carry cannot have a range free, so each total is then a reduction of its own."""
    place, earlier = index("place", terms.shape[0]), index("earlier", terms.shape[0])
    return tensor(place, reduce(elementwise.where(earlier <= place, terms[earlier], identity), over=earlier))


def _running_totals(terms: Value, rounded: _Rounding = lambda total: total) -> Value:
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
