"""Makes indices and binds them, and moves values into and out of tensors."""

from collections.abc import Sequence
from typing import Any

from einkern.autodiff import calls
from einkern.errors import ShapeError, TraceError
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.nodes import Apply, Axis, Expr, Extent, Load, Stage, Tensor, in_order
from einkern.language import context, extents, limits
from einkern.language.operands import lift, subscripts_of
from einkern.language.ranges import RangeIndex, require_ends_free, with_rows
from einkern.language.sites import error
from einkern.language.value import Index, Value

_MOST_SUBSCRIPT_NODES = 96


def indices(names: str | int) -> tuple[Index, ...]:
    """New indices, named or counted. Each takes its extent from the axes that it subscripts on its own."""
    if isinstance(names, str):
        return tuple(Index(name, None) for name in names.replace(",", " ").split())
    count = extents.constant(names, "a number of indices")
    if count < 0:
        raise error(ShapeError, f"cannot make {count} indices")
    limits.require_nodes(count)
    return tuple(Index(f"i{number}", None) for number in range(count))


def index(name: str, extent: Any = None, *, start: Any = None, stop: Any = None) -> Index:
    """One new index, from 0 up to `extent`. It may subscript a longer axis.

    With `stop` it is a range, `start <= index < stop`, whose ends may be data or depend on other indices.
    """
    if not isinstance(name, str):
        raise error(TraceError, f"an index needs a name first, as in ek.index('r', 3), not {name!r}")
    if stop is not None and extent is not None:
        raise error(TraceError, f"index {name} takes an extent or stop=, but not both")
    if stop is not None:
        return RangeIndex(name, 0 if start is None else start, stop)
    if start is not None:
        raise error(TraceError, f"index {name} has start=, so it is a range, and needs stop= in place of an extent")
    return Index(name, None if extent is None else extents.extent(extent, f"the extent of index {name}"))


def tensor(indices: Any, value: Any) -> Value:
    """Turns free indices of `value` into its leading axes. An index that it lacks broadcasts."""
    body, axes = lift(value), bind(indices, "ek.tensor")
    if ragged := [axis.name for axis in axes if axis.is_ragged]:
        raise error(
            ShapeError, f"the range {ragged[0]} has no extent, so it cannot become an axis; reduce it with over="
        )
    require_ends_free(body.free, axes, "ek.tensor")
    shape = (*(axis.extent for axis in axes), *body.extents)
    outer = tuple(axis for axis in used_indices(body) if axis not in axes)
    stage = build.elementwise((*outer, *axes, *body.axes), body.expr)
    return body.like(Load(stage, (*outer, *positional(shape)), False), shape, body.free.difference(axes))


def bind(given: Any, binder: str) -> tuple[Axis, ...]:
    """The axes of one index or several, which `binder` is about to bind."""
    axes: list[Axis] = []
    for item in extents.several(given):
        if not isinstance(item, Index):
            hint = "; axis= takes axis numbers" if binder == "over=" and isinstance(item, int) else ""
            raise error(TraceError, f"{binder} takes indices from ek.indices or ek.index, not {item!r}{hint}")
        lift(item)
        extents.known(item.axis)
        if item.axis in axes:
            raise error(ShapeError, f"{binder} names index {item.name} twice")
        axes.append(item.axis)
    context.current().bound += axes
    return tuple(axes)


def free_indices(free: frozenset[Axis]) -> tuple[Axis, ...]:
    """`free` in order, for a use that needs their extents."""
    for axis in in_order(free):
        extents.known(axis)
    return in_order(free)


def used_indices(value: Value) -> tuple[Axis, ...]:
    """Those of its free indices that its elements really vary along."""
    return in_order(with_rows(value.free & value.expr.axes))


def positional(shape: Sequence[Extent]) -> tuple[Expr, ...]:
    """What stands for each axis in the expression of a value of this shape."""
    return tuple([affine.index(0) if axis.extent == 1 else axis for axis in context.current().axes(shape)])


def close(value: Value, indices: Sequence[Axis]) -> Tensor:
    """`value` as a tensor whose leading axes are `indices`, which include all that it depends on."""
    match value.expr:
        case Load(source, subscripts, False) if subscripts == (*indices, *subscripts_of(value)):
            if all(axis.settled for axis in indices) and source.shape == (*(a.extent for a in indices), *value.extents):
                return source
    return stage(value, indices)


def stage(value: Value, indices: Sequence[Axis]) -> Stage:
    return build.elementwise((*indices, *value.axes), value.expr)


def reopen(source: Tensor, indices: Sequence[Axis], like: Value) -> Value:
    """The inverse of `close`, for a tensor with the type and shape of `like`."""
    return like.like(Load(source, (*indices, *subscripts_of(like)), False), free=frozenset(indices))


def without_gradient(value: Value) -> Value:
    if not value.element.is_float:
        return value
    indices = in_order(value.free)
    return reopen(calls.constant(close(value, indices)), indices, value)


def element_at(value: Value, subscripts: Sequence[Expr], guarded: bool = False) -> Expr:
    """The element of `value` at a position. If `guarded`, it is zero outside the shape."""
    if guarded and 0 in value.extents:
        return build.const(0, value.expr.dtype)
    moves = {axis: to for axis, to in zip(value.axes, subscripts, strict=True) if axis in value.expr.axes}
    if any(axis.extent == 1 and ranges.is_ragged(to) for axis, to in zip(value.axes, subscripts, strict=True)):
        return _through_stage(value, subscripts, guarded)  # it must depend on the range, which may be empty
    if not guarded and all(axis is to for axis, to in moves.items()):
        return value.expr

    # A half array is a load under a cast.
    core = value.expr.args[0] if isinstance(value.expr, Apply) and value.expr.op == "cast" else value.expr
    if isinstance(core, Load):
        if not guarded and _are_simple(core.subscripts):
            return traverse.substitute(value.expr, moves)
        if (outer := _outer_subscripts(core, value)) is not None:
            return build.cast(build.load(core.tensor, (*outer, *subscripts), guarded), value.expr.dtype)
    if not guarded and isinstance(core, Axis):
        return traverse.substitute(value.expr, moves)
    return _through_stage(value, subscripts, guarded)


def _through_stage(value: Value, subscripts: Sequence[Expr], guarded: bool) -> Expr:
    indices = used_indices(value)
    return build.load(stage(value, indices), (*indices, *subscripts), guarded)


def _are_simple(subscripts: Sequence[Expr]) -> bool:
    """Whether to substitute into them. A chain of reshapes would otherwise rebuild them at each step."""
    if any(subscript.reads for subscript in subscripts):
        return False
    return len(traverse.subexpressions(*subscripts)) <= _MOST_SUBSCRIPT_NODES


def _outer_subscripts(load: Load, value: Value) -> tuple[Expr, ...] | None:
    """The subscripts before the positional ones, if `value` is whole trailing axes of the tensor that it loads."""
    start = len(load.subscripts) - value.ndim
    if start < 0 or load.guarded or not all(axis.settled for axis in value.free):
        return None
    outer = load.subscripts[:start]
    whole = load.subscripts[start:] == subscripts_of(value) and load.tensor.shape[start:] == value.extents
    return outer if whole and all(subscript.axes <= value.free for subscript in outer) else None
