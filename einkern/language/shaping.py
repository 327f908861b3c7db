"""Functions that move elements about, as NumPy's do. All leave free indices alone."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from einkern.errors import ShapeError, TraceError
from einkern.ir import affine, build
from einkern.ir.dtypes import INT64
from einkern.ir.nodes import Expr, Extent
from einkern.language import extents, limits
from einkern.language.binding import element_at, positional
from einkern.language.operands import lift, spread_over
from einkern.language.promotion import common_type, convert, converted
from einkern.language.sites import error
from einkern.language.value import Value


def transpose(x: Any, axes: Any = None) -> Value:
    """Axis `n` of the result is axis `axes[n]` of `x`. The default reverses them."""
    value = lift(x)
    order = tuple(reversed(range(value.ndim))) if axes is None else extents.positions(axes, value.ndim)
    if len(order) != value.ndim:
        hint = f"; to exchange two axes, write swapaxes{tuple(extents.several(axes))}" if len(order) == 2 else ""
        raise error(ShapeError, f"the order {axes} does not name each axis of {value}{hint}")
    shape = tuple(value.extents[position] for position in order)
    moved = dict(zip(order, positional(shape), strict=True))
    return value.like(element_at(value, [moved[position] for position in range(value.ndim)]), shape)


def swapaxes(x: Any, axis1: int, axis2: int) -> Value:
    value = lift(x)
    first, second = extents.position(axis1, value.ndim), extents.position(axis2, value.ndim)
    return transpose(value, [{first: second, second: first}.get(n, n) for n in range(value.ndim)])


def moveaxis(x: Any, source: Any, destination: Any) -> Value:
    value = lift(x)
    origins, places = extents.positions(source, value.ndim), extents.positions(destination, value.ndim)
    if len(origins) != len(places):
        raise error(ShapeError, f"cannot move the axes {source} to the places {destination}, which differ in number")
    order = [position for position in range(value.ndim) if position not in origins]
    for place, origin in sorted(zip(places, origins, strict=True)):
        order.insert(place, origin)
    return transpose(value, order)


def reshape(x: Any, shape: Any) -> Value:
    """The same elements in row-major order. One size may be -1."""
    value = lift(x)
    sizes = _complete(value, [extents.integer(size, "a size") for size in extents.several(shape)])
    if 0 in sizes:
        return value.like(build.const(0, value.expr.dtype), sizes)

    # Axes that match at either end stay as they are, which is all that a dynamic one can do.
    old, new = list(value.extents), list(zip(sizes, positional(sizes), strict=True))
    head: list[Expr] = []
    tail: list[Expr] = []
    while old and new and old[0] == new[0][0]:
        del old[0]
        head.append(new.pop(0)[1])
    while old and new and old[-1] == new[-1][0]:
        del old[-1]
        tail.insert(0, new.pop()[1])
    flat = affine.index(0)
    for size, axis in new:
        flat = affine.add(affine.multiply(flat, size), axis)
    for size in reversed(old[1:]):
        tail.insert(0, build.apply("mod", flat, affine.index(size)))
        flat = build.apply("floordiv", flat, affine.index(size))
    return value.like(element_at(value, [*head, *([flat] if old else []), *tail]), sizes)


def expand_dims(x: Any, axis: Any) -> Value:
    value = lift(x)
    rank = value.ndim + len(extents.several(axis))
    added = extents.positions(axis, rank)
    return value[tuple(None if position in added else slice(None) for position in range(rank))]


def squeeze(x: Any, axis: Any = None) -> Value:
    value = lift(x)
    units = [position for position, size in enumerate(value.extents) if size == 1]
    gone = units if axis is None else extents.positions(axis, value.ndim)
    if not set(gone) <= set(units):
        raise error(ShapeError, f"cannot squeeze axis {axis} of {value}, as its size is not 1")
    return value[tuple(0 if position in gone else slice(None) for position in range(value.ndim))]


def flip(x: Any, axis: Any = None) -> Value:
    value = lift(x)
    flipped = range(value.ndim) if axis is None else extents.positions(axis, value.ndim)
    return value[tuple(slice(None, None, -1 if position in flipped else 1) for position in range(value.ndim))]


def roll(x: Any, shift: Any, axis: Any = None) -> Value:
    """Moves elements `shift` places on along `axis`, or in row-major order, and those that leave come in again."""
    value = lift(x)
    shifts = [lift(item) for item in extents.several(shift)]
    shifts = [each for item in shifts for each in (item if item.ndim == 1 else [item])]
    if axis is None:
        return reshape(roll(value.flatten(), shifts, 0), value.shape)
    moved = [extents.position(number, value.ndim) for number in extents.several(axis)]
    if len(shifts) != len(moved) and 1 not in (len(shifts), len(moved)):
        raise error(ShapeError, f"roll cannot pair {len(shifts)} shifts with {len(moved)} axes")
    for n in range(len(moved) if len(shifts) == 1 else len(shifts)):
        value = _rolled(value, shifts[n % len(shifts)], moved[n % len(moved)])
    return +value


def _rolled(value: Value, shift: Value, axis: int) -> Value:
    """Two shifted reads, which stay contiguous where one that wraps would be a gather."""
    if shift.element.kind != "int" or shift.ndim:
        raise error(TraceError, f"roll shifts by integers, not by {shift}")
    size, axes = value.extents[axis], positional(value.extents)
    distance = build.apply("mod", convert(shift, INT64), affine.index(build.larger(size, 1)))
    source = affine.subtract(axes[axis], distance)
    wrapped, direct = (
        element_at(value, (*axes[:axis], place, *axes[axis + 1 :]), guarded=True)
        for place in (affine.add(source, size), source)
    )
    expr = build.where(build.apply("lt", source, affine.index(0)), wrapped, direct)
    return value.like(expr, free=value.free | shift.free)


def broadcast_to(x: Any, shape: Any) -> Value:
    value, sizes = lift(x), extents.shape(shape)
    if not extents.all_agree(extents.broadcast([value.extents, sizes]), sizes):
        raise error(ShapeError, f"{value} does not broadcast to {extents.show_shape(sizes)}")
    return value.like(spread_over(sizes, value.expr, value), sizes)


def concatenate(arrays: Any, axis: int | None = 0) -> Value:
    values = _operands(arrays, "concatenate")
    if axis is None:
        values, axis = [value.flatten() for value in values], 0
    joined = extents.position(axis, values[0].ndim)
    rests = [(value.ndim, *value.extents[:joined], *value.extents[joined + 1 :]) for value in values]
    if not all(extents.all_agree(rest, rests[0]) for rest in rests):
        shapes = " and ".join(extents.show_shape(value.extents) for value in values)
        raise error(ShapeError, f"cannot concatenate shapes {shapes} along axis {axis}")

    starts = [affine.index(0)]
    for value in values:
        starts.append(affine.add(starts[-1], value.extents[joined]))
    shape = (*values[0].extents[:joined], affine.extent(starts[-1]), *values[0].extents[joined + 1 :])
    axes = positional(shape)

    def choose(first: int, last: int) -> Expr:
        if first == last:
            place = affine.subtract(axes[joined], starts[first])
            return element_at(values[first], (*axes[:joined], place, *axes[joined + 1 :]), guarded=True)
        middle = (first + last) // 2
        earlier = build.apply("lt", axes[joined], starts[middle + 1])
        return build.where(earlier, choose(first, middle), choose(middle + 1, last))

    return values[0].like(choose(0, len(values) - 1), shape, values[0].free.union(*(value.free for value in values)))


def stack(arrays: Any, axis: int = 0) -> Value:
    values = _operands(arrays, "stack")
    if not all(extents.all_agree(value.extents, values[0].extents) for value in values):
        shapes = " and ".join(extents.show_shape(value.extents) for value in values)
        raise error(ShapeError, f"cannot stack the different shapes {shapes}")
    added = extents.position(axis, values[0].ndim + 1)
    shape = (*values[0].extents[:added], len(values), *values[0].extents[added:])
    axes = list(positional(shape))
    which = axes.pop(added)

    def choose(first: int, last: int) -> Expr:
        if first == last:
            return element_at(values[first], axes)
        middle = (first + last) // 2
        earlier = build.apply("le", which, affine.index(middle))
        return build.where(earlier, choose(first, middle), choose(middle + 1, last))

    return values[0].like(choose(0, len(values) - 1), shape, values[0].free.union(*(value.free for value in values)))


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    """So many equal pieces along `axis`, or given a sequence, the pieces between those positions."""
    value = lift(x)
    cut = extents.position(axis, value.ndim)
    if isinstance(indices_or_sections, list | tuple | range) or getattr(indices_or_sections, "shape", None):
        ends = pairwise([None, *extents.several(indices_or_sections), None])
        return [value[(*[slice(None)] * cut, slice(start, stop))] for start, stop in ends]
    count, size = extents.constant(indices_or_sections, "the number of pieces"), value.extents[cut]
    limits.require_nodes(count)
    length = affine.extent(affine.floordiv(affine.index(size), max(count, 1)))
    if count < 1 or not extents.agree(size, affine.product(length, count)):
        raise error(ShapeError, f"cannot split axis {axis} of {value} into {count} equal pieces")
    shape = (*value.extents[:cut], length, *value.extents[cut + 1 :])
    axes = positional(shape)
    places = (affine.add(axes[cut], affine.multiply(length, piece)) for piece in range(count))
    return [
        value.like(element_at(value, (*axes[:cut], place, *axes[cut + 1 :]), guarded=0 in shape), shape)
        for place in places
    ]


def _operands(arrays: Any, function: str) -> list[Value]:
    """The values to join, in their common type."""
    if not isinstance(arrays, list | tuple | Value):
        raise error(TraceError, f"{function} takes a list or tuple of values, not a {type(arrays).__name__}")
    values = [lift(array) for array in arrays]
    if not values:
        raise error(ShapeError, f"{function} needs at least one value")
    element, origin = common_type(values)
    return [converted(value, element, origin) for value in values]


def _complete(value: Value, wanted: Sequence[Extent]) -> tuple[Extent, ...]:
    """`wanted` with its -1 worked out, if it has as many elements as `value`."""
    have, given = list(value.extents), [size for size in wanted if size != -1]
    for size in wanted:
        if not isinstance(size, int) and size in have:
            have.remove(size)
            given.remove(size)
    total, part = extents.count(have), extents.count(given)
    if -1 in wanted and (rest := affine.cancelled(total, part)) is not None:
        total, part = rest, 1
    valid = all(size >= -1 for size in wanted if isinstance(size, int))
    if valid and -1 not in wanted and extents.agree(total, part):
        return tuple(wanted)
    if valid and wanted.count(-1) == 1 and part != 0:
        missing, left_over = (build.apply(op, affine.index(total), affine.index(part)) for op in ("floordiv", "mod"))
        if left_over is affine.index(0) or extents.agree(total, affine.product(affine.extent(missing), part)):
            return tuple(affine.extent(missing) if size == -1 else size for size in wanted)
    raise error(ShapeError, f"cannot reshape {value} to {extents.show_shape(wanted)}")
