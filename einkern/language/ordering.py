"""Sorting, selecting and searching. NaN is greater than every number, and the two zeros are equal."""

from __future__ import annotations

from typing import Any

from einkern.errors import ShapeError, TraceError
from einkern.ir import affine, build, ordering
from einkern.ir.dtypes import INT64
from einkern.ir.nodes import Expr, Extent, Load
from einkern.language import elementwise, extents
from einkern.language.binding import element_at, free_indices, positional, used_indices
from einkern.language.creation import arange
from einkern.language.cumulative import cumsum
from einkern.language.operands import lift
from einkern.language.promotion import astype, common_type, converted
from einkern.language.ranges import with_rows
from einkern.language.sites import error
from einkern.language.value import Origin, Value


def sort(x: Any, axis: int | None = -1, descending: bool = False) -> Value:
    """Equal elements keep their order, in both directions. With no axis, it sorts the flattened value."""
    return _first(x, axis, descending, None)[0]


def argsort(x: Any, axis: int | None = -1, descending: bool = False) -> Value:
    """The int64 positions of the elements that `sort` gives."""
    return _first(x, axis, descending, None)[1]


def top_k(x: Any, k: int, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The first `k` elements of the sort, and their positions."""
    return _first(x, axis, largest, extents.extent(k, "k"))


def searchsorted(a: Any, v: Any, side: str = "left") -> Value:
    """Where each of `v` would go in the sorted, 1-d `a`: before its equals, or with `side="right"` after them."""
    table, wanted = lift(a), lift(v)
    if table.ndim != 1:
        raise error(ShapeError, f"searchsorted takes a 1-d array to search, not {table}; subscript it with an index")
    if side not in ("left", "right"):
        raise error(TraceError, f'side must be "left" or "right", not {side!r}')
    element, origin = common_type([table, wanted])
    if element.is_half:
        table, wanted = astype(table, element), astype(wanted, element) if wanted.weak else wanted
    table, wanted = (converted(each, element if element.is_float else INT64, origin) for each in (table, wanted))
    key = ordering.sort_key(wanted.expr)

    def is_before(place: Expr) -> Expr:
        return build.apply("lt" if side == "left" else "le", ordering.sort_key(element_at(table, [place], True)), key)

    indices = free_indices(with_rows((table.free & table.expr.axes) | (wanted.free & key.axes)))
    found = ordering.bisect(
        (*indices, *(axis for axis in wanted.axes if axis in key.axes)), table.extents[0], is_before
    )
    return Value(found, wanted.extents, INT64, table.free | wanted.free)


def take_along_axis(x: Any, positions: Any, axis: int | None = -1) -> Value:
    """`x` at `positions` along one axis, as `argsort` gives them. The other axes broadcast."""
    value, places = lift(x), lift(positions)
    if axis is None:
        value, axis = value.flatten(), 0
    along = extents.position(axis, value.ndim)
    if places.ndim != value.ndim:
        raise error(ShapeError, f"take_along_axis needs positions with as many axes as {value}, not {places}")
    counters = (arange(size)[(slice(None), *[None] * (value.ndim - 1 - n))] for n, size in enumerate(value.shape))
    return value[tuple(places if n == along else counter for n, counter in enumerate(counters))]


def nonzero(x: Any, *, size: Any, fill_value: Any = 0) -> tuple[Value, ...]:
    """For each axis, the positions of the first `size` elements that are not zero, and then `fill_value`."""
    value = elementwise.truth(x)
    fills = extents.several(fill_value) if isinstance(fill_value, tuple | list) else (fill_value,) * value.ndim
    if not value.ndim or len(fills) != value.ndim:
        raise error(ShapeError, f"nonzero needs an axis, and one fill_value or one for each axis, but has {value}")
    extents.extent(size, "size")
    counts = cumsum(value.flatten())
    flat = searchsorted(counts, arange(size), side="right")
    is_found, places = flat < counts.shape[0], list[Value]()
    for length, fill in zip(value.shape[::-1], fills[::-1], strict=True):
        flat, place = divmod(flat, elementwise.maximum(length, 1))
        places.insert(0, astype(elementwise.where(is_found, place, 0 if fill is None else fill), INT64))
    return tuple(places)


def _first(x: Any, axis: int | None, descending: bool, count: Extent | None) -> tuple[Value, Value]:
    value = lift(x)
    if isinstance(descending, Value):
        descending = extents.constant(descending, "the direction of a sort")
    descending = bool(descending)
    if axis is None:
        value, axis = value.flatten(), 0
    along = extents.position(axis, value.ndim)
    length = value.extents[along]
    count = length if count is None else count
    enough = build.apply("le", affine.index(count), affine.index(length))
    if enough is build.FALSE:
        raise error(ShapeError, f"cannot take the first {count} along axis {axis} of {value}")
    if enough is not build.TRUE:
        extents.assume(value.like(enough))
    key = ordering.sort_key(value.expr)
    rows = (*free_indices(frozenset(used_indices(value))), *(a for a in value.axes if a in key.axes))
    rows = tuple(row for row in rows if row is not value.axes[along])
    order = ordering.sort(rows, value.axes[along], count, build.apply("not", key) if descending else key)
    shape = (*value.extents[:along], count, *value.extents[along + 1 :])
    subscripts = list(positional(shape))
    subscripts[along] = Load(order, (*rows, subscripts[along]), False)
    positions = Value(subscripts[along], shape, INT64, value.free, max(value.origin, Origin.INDICES))
    return value.like(element_at(value, subscripts), shape), positions
