"""The same bits as another type."""

from numbers import Integral
from typing import Any

from einkern.errors import ShapeError, TraceError
from einkern.ir import affine, build
from einkern.ir.dtypes import BOOL, INT8, INT16, INT32, INT64, DType
from einkern.ir.nodes import Expr, Extent
from einkern.language import extents
from einkern.language.binding import element_at, positional
from einkern.language.operands import computed_as, element_type, lift
from einkern.language.promotion import stored
from einkern.language.sites import error
from einkern.language.value import Value

_INTEGERS = {integer.size: integer for integer in (INT8, INT16, INT32, INT64)}


def view(x: Any, dtype: Any) -> Value:
    """The bits of `x` as `dtype`. If the widths differ, the last axis is split or joined, little-endian."""
    value = lift(x)
    if isinstance(dtype, Integral | Value | tuple | list):
        raise error(TraceError, "view takes one dtype, as in NumPy; to change the shape, write x.reshape(shape)")
    element = element_type(dtype)
    if BOOL in (value.element, element):
        raise error(TraceError, f"cannot view {value} as {element}: a bool has no fixed bits; convert with .astype")
    if value.weak:
        raise error(TraceError, f"{value} has no type of its own, and so no bits to view; give it one with .astype")
    if element.size != value.element.size and not value.ndim:
        raise error(ShapeError, f"{value} has no positional axis along which to view it as {element}, of another width")

    # The elements move as integers, so that a NaN keeps its bits and no gradient gets through.
    source, target = _INTEGERS[value.element.size], _INTEGERS[element.size]
    bits = Value(_reinterpreted(stored(value, value.element), source), value.extents, source, value.free)
    if target.size < source.size:
        bits = _split(bits, target)
    elif target.size > source.size:
        length, ratio = value.extents[-1], target.size // source.size
        count = affine.extent(affine.floordiv(affine.index(length), ratio))
        if not extents.agree(length, affine.product(count, ratio)):
            raise error(ShapeError, f"cannot view {value} as {element}: its last axis is not a multiple of {ratio}")
        bits = _joined(bits, target, count)
    expr = build.cast(_reinterpreted(bits.expr, element), computed_as(element))
    return Value(expr, bits.extents, element, value.free)


def _reinterpreted(expr: Expr, dtype: DType) -> Expr:
    return build.bitcast(expr, dtype) if expr.dtype.is_float or dtype.is_float else build.cast(expr, dtype)


def _split(bits: Value, narrow: DType) -> Value:
    ratio = bits.element.size // narrow.size
    shape = (*bits.extents[:-1], affine.product(bits.extents[-1], ratio))
    *outer, place = positional(shape)
    word = element_at(bits, (*outer, affine.floordiv(place, ratio)))
    shift = build.cast(affine.multiply(affine.mod(place, ratio), 8 * narrow.size), bits.element)
    return Value(build.cast(build.apply("shr", word, shift), narrow), shape, narrow, bits.free)


def _joined(bits: Value, wide: DType, count: Extent) -> Value:
    ratio, width = wide.size // bits.element.size, 8 * bits.element.size
    shape = (*bits.extents[:-1], count)
    *outer, place = positional(shape)
    word: Expr = build.const(0, wide)
    for part in range(ratio):
        piece = element_at(bits, (*outer, affine.add(affine.multiply(place, ratio), part)), guarded=count == 0)
        unsigned = build.apply("and", build.cast(piece, wide), build.const((1 << width) - 1, wide))
        word = build.apply("or", word, build.apply("shl", unsigned, build.const(part * width, wide)))
    return Value(word, shape, wide, bits.free)
