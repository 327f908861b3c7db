"""Where a `max` or `min` found its result."""

from collections.abc import Sequence

from einkern.ir import affine, build
from einkern.ir.dtypes import INT32, INT64
from einkern.ir.nodes import Axis, Expr, Load, Stage


def first_extreme(stage: Stage) -> Stage:
    """For each element of `stage`, the `narrow_position` of the first term that equals it or is NaN."""
    term, place = stage.body, narrow_position(stage.over)
    found = build.apply("eq", term, Load(stage, stage.axes, False))
    if term.dtype.is_float:
        found = build.apply("or", found, build.apply("ne", term, term))
    nowhere = build.const(place.dtype.limits[1], place.dtype)
    return Stage(stage.axes, stage.over, "minimum", build.where(found, place, nowhere))


def position(axes: Sequence[Axis]) -> Expr:
    """The row-major position among `axes`."""
    flat = affine.index(0)
    for axis in axes:
        flat = affine.add(affine.multiply(flat, axis.extent), axis)
    return flat


def narrow_position(axes: Sequence[Axis]) -> Expr:
    """The same as an int32 if that is wide enough, since it then takes a lane no wider than a float32's."""
    flat = position(axes)
    return build.cast(flat, INT32 if flat.bounds[0] >= 0 and flat.bounds[1] < INT32.limits[1] else INT64)
