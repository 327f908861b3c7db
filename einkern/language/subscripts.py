"""`value[...]`: reads by indices, gathers, literals and slices, in any mixture."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from einkern.errors import BoundsError, ShapeError, TraceError
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.dtypes import BOOL, INT64
from einkern.ir.nodes import Axis, Const, Expr, Extent, in_order
from einkern.language import checks, extents
from einkern.language.binding import close, element_at, positional, reopen
from einkern.language.elementwise import combined
from einkern.language.operands import lift
from einkern.language.promotion import common_type, convert, converted
from einkern.language.sites import error
from einkern.language.value import Index, Origin, Value


class _Slice(NamedTuple):
    start: Extent
    step: int
    length: Extent


class Picker(NamedTuple):
    value: Value
    is_safe: bool  # it stays in bounds even where its check fails


class Selection(NamedTuple):
    """What a key selects: a value of this `shape`, whose element is at `subscripts`."""

    subscripts: list[Expr]
    shape: tuple[Extent, ...]
    free: frozenset[Axis]
    inside: Expr  # whether they are in bounds


def subscript(operand: Value, key: Any, fill: Value | None = None) -> Value:
    """`operand[key]`, or with a `fill`, `operand.padded(fill)[key]`."""
    value = lift(operand)
    subscripts, shape, free, inside = select(value, key, fill is not None)
    expr = element_at(value, subscripts, guarded=inside is not build.TRUE or 0 in value.extents)
    result = value.like(expr, shape, value.free | free)
    return result if fill is None else _filled(result, inside, fill)


def select(value: Value, key: Any, padded: bool, writes: bool = False) -> Selection:
    parts = _parse(value, key, padded, writes)
    pickers = [part.value for part in parts if isinstance(part, Picker)]
    picked = extents.broadcast([picker.extents for picker in pickers])
    start = _place_of_picked(key, parts)
    lengths = [1 if part is None else part.length for part in parts if not isinstance(part, Picker)]
    shape = (*lengths[:start], *picked, *lengths[start:])

    axes = positional(shape)
    picked_axes = axes[start : start + len(picked)]
    others = iter(axes[:start] + axes[start + len(picked) :])
    subscripts: list[Expr] = []
    for part in parts:
        if isinstance(part, Picker):
            subscripts.append(build.cast(element_at(part.value, picked_axes[len(picked) - part.value.ndim :]), INT64))
        elif part is None:
            next(others)
        else:
            subscripts.append(affine.combine([(next(others), part.step), (part.start, 1)]))

    reading = enumerate(part for part in parts if part is not None)
    chosen = [n for n, part in reading if padded or (isinstance(part, Picker) and not part.is_safe)]
    inside = build.inside([subscripts[n] for n in chosen], [value.extents[n] for n in chosen])
    return Selection(subscripts, shape, frozenset[Axis]().union(*(picker.free for picker in pickers)), inside)


def picker(item: Any, size: Extent, where: str, padded: bool = False, writes: bool = False) -> Picker:
    """One subscript that is not a slice, for an axis of this `size`, whose bounds it must keep unless `padded`."""
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        literal = int(item)
        if not padded and isinstance(size, int) and not -size <= literal < size:
            raise error(BoundsError, f"the subscript {literal} is outside {where}, of size {size}")
        position = affine.add(literal, size) if literal < 0 and not padded else lift(literal).expr
        value = Value(position, (), INT64, origin=Origin.NUMBERS)
    elif isinstance(item, tuple) and any(isinstance(part, Index) for part in item):
        raise error(
            TraceError, f'the subscript of {where} is the tuple {item}; unpack it, as in (i,) = ek.indices("i")'
        )
    elif isinstance(item, list | tuple | range) and not any(isinstance(part, Value) for part in item):
        try:
            literals = np.array(item) if item else np.zeros(0, np.int64)
        except ValueError:
            raise error(ShapeError, "the rows of a nested list must all have the same length") from None
        if not padded and isinstance(size, int) and literals.dtype.kind == "i":
            literals[(literals < 0) & (literals >= -size)] += size
        value = lift(literals)
    else:
        value = lift(item)
    if value.element.kind != "int":
        hint = "select with ek.where" if value.element.kind == "bool" else 'convert it with .astype("int64")'
        raise error(TraceError, f"a subscript must be an integer, but that of {where} is {value}; {hint}")
    if isinstance(value, Index):
        value.meet(size, where)
    elif ranges.is_ragged(value.expr):
        pass  # a stage of it would not be stored, and would hide how it follows its range
    elif any(subscript.reads for load in traverse.loads(value.expr) for subscript in load.subscripts):
        free = in_order(value.free)  # in a chain of gathers, each check would otherwise repeat all before it
        value = reopen(close(value, free), free, value)
    return Picker(value, not padded and checks.require_inside(value, size, where, writes))


def _parse(value: Value, key: Any, padded: bool, writes: bool) -> list[Picker | _Slice | None]:
    """One part for each axis of `value`, with None for each new axis."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    count = sum(item is not None and item is not Ellipsis for item in items)
    if len(ellipses) > 1:
        raise error(ShapeError, "a subscript can hold only one ...")
    if count > value.ndim:
        raise error(ShapeError, f"{count} subscripts are too many for {value}, which has {value.ndim} positional axes")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * (value.ndim - count)

    parts: list[Picker | _Slice | None] = []
    sizes = enumerate(value.extents)
    owner = f"a value of shape {extents.show_shape(value.extents)}"
    for item in items:
        if item is None:
            parts.append(None)
            continue
        number, size = next(sizes)
        if not isinstance(item, slice):
            parts.append(picker(item, size, f"axis {number} of {owner}", padded, writes))
        else:
            parts.append(_slice(item, size, padded))
    return parts


def _slice(item: slice, size: Extent, padded: bool) -> _Slice:
    step = 1 if item.step is None else extents.constant(item.step, "the step of a slice")
    if step == 0:
        raise error(ShapeError, "the step of a slice cannot be 0")
    if item.start is None and item.stop is None and step == 1:
        return _Slice(0, 1, size)
    low, high = (affine.index(0), affine.index(size)) if step > 0 else (affine.index(-1), affine.add(size, -1))

    def end(given: Any, default: Expr, is_lower: bool) -> Expr:
        """An end past the far side leaves nothing anyway. Unclamped there, `x[1:]` and `x[:-1]` have one length."""
        if given is None:
            return default
        number = extents.integer(given, "the end of a slice")
        if padded:
            return affine.index(number)
        place = affine.index(max(min(number, 1 << 60), -1 << 60) if isinstance(number, int) else number)
        place = build.where(build.apply("lt", place, affine.index(0)), affine.add(place, size), place)
        return build.apply("maximum", place, low) if is_lower else build.apply("minimum", place, high)

    start = end(item.start, low if step > 0 else high, step > 0)
    stop = end(item.stop, high if step > 0 else low, step < 0)
    span = affine.subtract(stop, start) if step > 0 else affine.subtract(start, stop)
    length = build.apply("maximum", affine.floordiv(affine.add(span, abs(step) - 1), abs(step)), affine.index(0))
    if padded and length is affine.index(0) and stop.bounds[1] < 0 and item.stop is not None:
        raise error(ShapeError, f"the end {item.stop} does not wrap in a padded slice; slice first, then pad")
    if not padded:
        start = build.apply("minimum", build.apply("maximum", start, low), high)
    return _Slice(start, step, extents.extent(int(length.value)) if isinstance(length, Const) else length)


def _place_of_picked(key: Any, parts: Sequence[Picker | _Slice | None]) -> int:
    """As in NumPy, the axes of array subscripts stand where those do if they are adjacent, and otherwise first."""
    items = key if isinstance(key, tuple) else (key,)  # where a ... for no axes still separates them
    places = [n for n, item in enumerate(items) if not (item is None or item is Ellipsis or isinstance(item, slice))]
    if not places or places[-1] - places[0] >= len(places):
        return 0
    return next(place for place, part in enumerate(parts) if isinstance(part, Picker))


def _filled(read: Value, inside: Expr, fill: Value) -> Value:
    """`read`, which is zero where it is not `inside`, with `fill` there instead."""
    if fill.weak and read.element is BOOL and fill.expr in (affine.index(0), affine.index(1)):
        fill = converted(fill, BOOL, fill.origin)
    element, origin = common_type([read, fill])
    expr, filler = convert(read, element), convert(fill, element)
    if filler is not build.const(0, filler.dtype):
        expr = build.where(inside, expr, filler)
    return combined(expr, [read, fill], element, origin)
