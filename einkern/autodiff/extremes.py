"""Where a `max` or `min` found its result."""

from collections.abc import Sequence

from einkern.ir import build, ranges
from einkern.ir.dtypes import INT32, INT64
from einkern.ir.nodes import Axis, Expr, Load, Stage


def first_extreme(stage: Stage) -> Stage:
    """For each element of `stage`, the `narrow_position` of the first term that equals it or is NaN."""
    (spans, term), place = ranges.unwrap(stage.body), narrow_position(stage.over)
    found = build.where(attains(term, Load(stage, stage.axes, False)), place, build.identity("minimum", place.dtype))
    return Stage(stage.axes, stage.over, "minimum", ranges.within(spans, found))


def attains(term: Expr, extreme: Expr) -> Expr:
    found = build.apply("eq", term, extreme)
    return build.apply("or", found, build.apply("ne", term, term)) if term.dtype.is_float else found


def narrow_position(axes: Sequence[Axis]) -> Expr:
    """The row-major position, as an int32 if that is wide enough: it then takes a lane no wider than a float32's."""
    flat = build.ravel(axes, axes)
    return build.cast(flat, INT32 if flat.bounds[0] >= 0 and flat.bounds[1] < INT32.limits[1] else INT64)
