"""The type in which values meet, and conversions between types."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from einkern.ir import build
from einkern.ir.dtypes import FLOAT32, FLOAT64, INT8, INT16, UINT8, DType
from einkern.ir.nodes import Apply, Const, Expr
from einkern.language.operands import computed_as, element_type, lift
from einkern.language.value import Origin, Value

_KINDS = {"bool": 0, "int": 1, "float": 2}


def promote_types(left: DType, right: DType) -> DType:
    """As `torch.promote_types`."""
    if left is not right and (left.kind, left.size) == (right.kind, right.size):
        return INT16 if left in (UINT8, INT8) else FLOAT32
    return max(left, right, key=lambda dtype: (_KINDS[dtype.kind], dtype.size))


def common_type(values: Sequence[Value], floating: bool = False) -> tuple[DType, Origin]:
    """The type and origin of a result computed from `values`; a float if `floating`."""
    origin = max([value.origin for value in values])
    typed = [value.element for value in values if not value.weak]
    widest = reduce(promote_types, [value.element for value in values])
    element = reduce(promote_types, typed) if typed else widest
    if (floating or widest.is_float) and not element.is_float:
        return values[0].trace.default_dtype if origin is Origin.DATA else FLOAT64, origin
    return widest if _KINDS[widest.kind] > _KINDS[element.kind] else element, origin


def settled_type(value: Value) -> DType:
    """The type that `value` has as a result."""
    return value.trace.default_dtype if value.weak and value.element.is_float else value.element


def convert(value: Value, element: DType) -> Expr:
    """The elements of `value` as they are computed in `element`, so not yet rounded to a half type."""
    return (_cast if value.weak else build.cast)(value.expr, computed_as(element))


def converted(value: Value, element: DType, origin: Origin = Origin.DATA) -> Value:
    if (value.element, value.origin) == (element, origin):
        return value
    return Value(convert(value, element), value.extents, element, value.free, origin)


def stored(value: Value, element: DType) -> Expr:
    """The elements of `value` as memory of type `element` would hold them."""
    match value.expr:
        case Apply("cast", (source,)) if source.dtype is element and element.is_half:
            return source
    return build.cast(value.expr, element) if element.is_half else convert(value, element)


def astype(operand: Any, dtype: Any) -> Value:
    value, element = lift(operand), element_type(dtype)
    expr = build.cast(stored(value, element), FLOAT32) if element.is_half else convert(value, element)
    return Value(expr, value.extents, element, value.free)


def _cast(expr: Expr, dtype: DType, depth: int = 4) -> Expr:
    """Casts the constants in a choice, so that `where(c, 1.0, 0.0)` costs no float64 arithmetic."""
    match expr:
        case Apply("where", (test, left, right)) if depth and any(isinstance(side, Const) for side in (left, right)):
            return build.where(test, _cast(left, dtype, depth - 1), _cast(right, dtype, depth - 1))
    return build.cast(expr, dtype)
