"""Evenly spaced numbers, and the diagonals and triangles of a matrix."""

from typing import Any

from einkern.errors import ShapeError, TraceError
from einkern.ir import build
from einkern.ir.dtypes import FLOAT64
from einkern.language import extents, shaping
from einkern.language.creation import arange
from einkern.language.elementwise import floating, floor, where
from einkern.language.operands import element_type, lift
from einkern.language.promotion import astype, settled_type
from einkern.language.sites import error
from einkern.language.value import NO_INDICES, Value


def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    """`num` evenly spaced numbers along `axis`, and with `retstep` their spacing. The ends may be values.

    They are computed in float64, and rounded to the float type of the ends, or else the op's default.
    """
    extents.extent(num, "the length of linspace")
    natural = settled_type(floating(lift(start) + stop))
    element = natural if dtype is None else element_type(dtype)
    first, last = astype(start, FLOAT64), astype(stop, FLOAT64)
    span, gaps = last - first, lift(num) - 1 if endpoint else lift(num)
    place = arange(num)[(slice(None), *[None] * span.ndim)]
    step = where(gaps > 0, span / gaps, float("nan"))
    # A span of a few subnormals has a step of 0, so then the division comes last.
    offset = where(gaps > 0, where(step == 0, astype(place, FLOAT64) / gaps * span, place * step), place * span)
    points = where((place == gaps) & (gaps > 0), last, offset + first) if endpoint else offset + first
    points = astype(shaping.moveaxis(floor(points) if element.kind == "int" else points, 0, axis), element)
    return (points, astype(step, natural)) if retstep else points


def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Value:
    """`N` rows of `M` zeros, with ones on the diagonal that is `k` above the main one."""
    shape = (N, N if M is None else M)
    extents.shape(shape)
    return astype(_diagonals(shape) == _diagonal(k), float if dtype is None else dtype)


def tril(x: Any, k: Any = 0) -> Value:
    """`x`, with zeros above diagonal `k` of its last two axes."""
    value, diagonals, zero = _matrices(x, "tril")
    return where(diagonals <= _diagonal(k), value, zero)


def triu(x: Any, k: Any = 0) -> Value:
    """`x`, with zeros below diagonal `k` of its last two axes."""
    value, diagonals, zero = _matrices(x, "triu")
    return where(diagonals >= _diagonal(k), value, zero)


def _matrices(x: Any, function: str) -> tuple[Value, Value, Value]:
    """`x`, the diagonal of each of its places, and a zero of its type. A vector stands for each row of a square."""
    value = lift(x)
    if not value.ndim:
        raise error(ShapeError, f"{function} needs positional axes, but {value} has none")
    shape = value.shape[-2:] if value.ndim > 1 else value.shape * 2
    return value, _diagonals(shape), value.like(build.const(0, value.expr.dtype), (), NO_INDICES)


def _diagonals(shape: tuple[Any, ...]) -> Value:
    return arange(shape[1]) - arange(shape[0])[:, None]


def _diagonal(k: Any) -> Value:
    number = lift(k)
    if number.element.kind != "int" or number.ndim:
        raise error(TraceError, f"the diagonal k must be one integer, not {number}")
    return number
