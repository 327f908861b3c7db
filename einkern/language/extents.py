"""Sizes, shapes and axis numbers, as users give them and as messages show them."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from einkern.errors import ShapeError, TraceError
from einkern.ir import affine, build, formulas, traverse
from einkern.ir.dtypes import INT64
from einkern.ir.nodes import MAX_EXTENT, Axis, Extent, LoopCounter, Symbol
from einkern.language import context
from einkern.language.sites import error
from einkern.language.value import Value

_MOST_ELEMENTS = 1 << 62
TRIAL_SIZES = range(2, 1025)  # of a dynamic extent, when looking for one that an op takes


class Candidate(Symbol):
    """A static extent, in a trace that asks whether it must equal a dynamic one. If it is 1, it still broadcasts."""


def is_unit(size: Extent) -> bool:
    return size == 1 or (isinstance(size, Candidate) and size.typical == 1)


def integer(given: Any, role: str) -> Extent:
    """An integer that is known when the op is compiled, or is a function of dynamic extents."""
    if isinstance(given, Value):
        if given.element is INT64 and not (given.extents or given.free or given.expr.reads):
            return affine.extent(given.expr)
        hint = (
            "Reduce an index with over=. For a window that moves with it, write x[i + r], or ek.index(name, stop=...)"
            if given.free
            else "To pass a constant, make the parameter keyword-only"
        )
        hint += "; to run up to it, write ek.index(name, stop=...)" * (
            role.startswith("the extent of") and not given.free
        )
        raise error(TraceError, f"{role} must be known when the op is compiled, but {given} is not. {hint}")
    try:
        return operator.index(given)
    except TypeError:
        raise error(TraceError, f"{role} must be an integer, not {given!r}") from None


def constant(given: Any, role: str) -> int:
    number = specialised(integer(given, role))
    if number is None:
        raise error(TraceError, f"{role} cannot depend on a dynamic extent")
    return number


def specialised(size: Extent) -> int | None:
    """`size` as a number. A dynamic one has none, unless the trace may assume that it is the typical one."""
    if isinstance(size, int):
        return size
    trace, symbols = context.current(), traverse.symbols(size)
    if not (trace.specialises and formulas.can_spell(size)) or any(isinstance(s, LoopCounter) for s in symbols):
        return None
    number = formulas.value(size, {symbol: symbol.typical for symbol in symbols})
    trace.assumed.append(build.apply("ne", size, build.const(number, size.dtype)))
    return number


def extent(given: Any, role: str = "an extent") -> Extent:
    size = integer(given, role)
    if isinstance(size, int) and not 0 <= size <= MAX_EXTENT:
        raise error(ShapeError, f"{role} must be between 0 and 2**48, not {size}")
    return size


def several(given: Any) -> tuple[Any, ...]:
    """One thing or a sequence of things, as a tuple."""
    if isinstance(given, np.ndarray) and given.ndim == 1:
        return tuple(given.tolist())
    return tuple(given) if isinstance(given, tuple | list | range | Iterator) else (given,)


def shape(given: Any) -> tuple[Extent, ...]:
    return tuple(extent(size) for size in several(given))


def position(given: Any, rank: int) -> int:
    """An axis number, which may count from the end."""
    number = constant(given, "an axis")
    if not -rank <= number < rank:
        raise error(ShapeError, f"there is no axis {number} among {rank} positional axes")
    return number % rank


def positions(given: Any, rank: int) -> tuple[int, ...]:
    found = tuple(position(number, rank) for number in several(given))
    if len(set(found)) < len(found):
        raise error(ShapeError, f"an axis is repeated in {given}")
    return found


def known(axis: Axis) -> Extent:
    """The extent of an index that is about to be bound."""
    if not axis.settled:
        raise error(
            ShapeError,
            f"the extent of index {axis.name} is not known, as it has subscripted no axis on its own. "
            f'Give it one with ek.index("{axis.name}", extent)',
        )
    return axis.extent


def count(sizes: Iterable[Extent]) -> Extent:
    """Their product, for a use in index arithmetic, where it must not wrap."""
    total = affine.product(*sizes)
    if isinstance(total, int) and total >= _MOST_ELEMENTS:
        raise error(ShapeError, f"{total} elements are too many to number; there must be fewer than 2**62")
    return total


def agree(left: Extent, right: Extent) -> bool:
    """Whether two extents that must be equal are. Two functions of the same dynamic extents, such as `N` and the length
    of `table[:N]`, pass if they can be: the trace then serves only the sizes at which they are.
    """
    if left != right and context.current().specialises:
        return bool(specialised(build.apply("eq", affine.index(left), affine.index(right))))
    if left == right or isinstance(left, int) or isinstance(right, int):
        return left == right
    symbols, gap = traverse.symbols(left), affine.subtract(left, right)
    if symbols != traverse.symbols(right) or not formulas.can_spell(gap):
        return False
    if all(formulas.value(gap, dict.fromkeys(symbols, size)) for size in TRIAL_SIZES):
        return False
    context.current().assumed.append(gap)
    return True


def assume(condition: Value) -> None:
    """The trace serves only the dynamic extents at which `condition` holds. A call at any other is traced again."""
    context.current().assumed.append(build.apply("not", condition.expr))


def all_agree(left: Sequence[Extent], right: Sequence[Extent]) -> bool:
    return len(left) == len(right) and all(map(agree, left, right))


def broadcast(shapes: Sequence[tuple[Extent, ...]]) -> tuple[Extent, ...]:
    result: tuple[Extent, ...] = ()
    for sizes in shapes:
        if not result or sizes == result:
            result = sizes
        elif sizes:
            rank = max(len(result), len(sizes))
            pairs = list(zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(sizes)) + sizes, strict=True))
            if not all(any(map(is_unit, pair)) or agree(*pair) for pair in pairs):
                raise error(ShapeError, f"shapes {' and '.join(map(show_shape, shapes))} do not broadcast together")
            result = tuple([min(pair, key=_awkwardness) for pair in pairs])
    return result


def _awkwardness(size: Extent) -> tuple[bool, bool, int]:
    return size == 1, is_unit(size), 0 if isinstance(size, int) else len(traverse.subexpressions(size))


def show_shape(sizes: Sequence[Extent]) -> str:
    return repr(tuple(sizes))


def show_indices(axes: Sequence[Axis]) -> str:
    """Such as `indices i (extent 3), j`."""
    notes = [" (a range)" if axis.is_ragged else f" (extent {axis.extent})" if axis.settled else "" for axis in axes]
    names = [axis.name + note for axis, note in zip(axes, notes, strict=True)]
    return f"{'index' if len(axes) == 1 else 'indices'} {', '.join(names)}"
