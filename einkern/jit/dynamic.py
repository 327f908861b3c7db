"""Dynamic axes: one trace and one kernel for every size of the axes that `dynamic=` names."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from einkern.errors import ShapeError, TraceError
from einkern.ir import formulas, traverse
from einkern.ir.nodes import Extent, Stage, Symbol
from einkern.jit.layout import Sizes
from einkern.jit.variant import Layouts, Variant
from einkern.language.extents import TRIAL_SIZES
from einkern.language.sites import error
from einkern.language.tree import flatten
from einkern.runtime import prebuilt

Place = tuple[int, int]  # an argument and one of its axes
Ties = dict[Place, Place]  # each dynamic axis, and the declared one whose extent it has

LONGEST = 1 << 29  # so that tests on indices fit 32-bit lanes; a longer axis compiles as a static one
_TYPICAL_ELEMENTS = 1 << 20
_LEAST_TYPICAL = 8
_MOST_POINTS = 1 << 33  # in one stage, at typical sizes
_MOST_TRACES, _MOST_HOPEFUL_TRACES = 200, 16


def declared_axes(dynamic: Any, name: str, parameters: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """What `dynamic=` says, checked."""
    try:
        axes = {key: tuple(map(operator.index, flatten(given)[0])) for key, given in dict(dynamic or {}).items()}
    except (TypeError, ValueError):
        raise error(TraceError, f'dynamic= gives axes by parameter, as in {{"x": (0,)}}, not {dynamic!r}') from None
    if unknown := axes.keys() - set(parameters):
        raise error(TraceError, f"dynamic= names {sorted(unknown)}, but the inputs of {name} are {list(parameters)}")
    return axes


class Family:
    """The variants of one form that have symbols for extents. Each is held at the typical values of those.

    `declared` has the name and the dynamic axes of each argument.
    """

    def __init__(
        self, name: str, declared: Sequence[tuple[str, tuple[int, ...]]], trace: Callable[[Layouts], Variant]
    ) -> None:
        self._name, self._declared, self._trace = name, declared, trace
        self._general: list[Variant] = []

    def find(self, layouts: Layouts) -> tuple[Variant, Sizes] | None:
        """A general variant and the sizes at which it takes `layouts`; None if they need a static one."""
        found = self._fitting(layouts)
        return found if found and found[0].admits(found[1]) else None

    def workable(self, layouts: Layouts) -> Layouts:
        """`layouts`, whose dynamic extents only stand for any size, at sizes that the op takes."""
        if (found := self._fitting(layouts)) is None:
            return layouts
        variant, given = found
        trials = itertools.chain([given], (dict.fromkeys(given, size) for size in TRIAL_SIZES))
        sizes = next(filter(variant.admits, trials), given)
        return tuple(layout.at(sizes) for layout in variant.arguments)

    def _fitting(self, layouts: Layouts) -> tuple[Variant, Sizes] | None:
        for variant in self._candidates(layouts):
            if (sizes := _fit(variant.arguments, layouts)) is not None:
                return variant, sizes
        return None

    def _candidates(self, layouts: Layouts) -> Iterator[Variant]:
        """Those so far, and then a new one."""
        yield from self._general
        places = self._places(layouts)
        if places and all(layouts[at].shape[axis] <= LONGEST for at, axis in places):
            self._general.append(self._tied(layouts, places))
            yield self._general[-1]

    def _places(self, layouts: Layouts) -> list[Place]:
        places = []
        for at, (layout, (name, axes)) in enumerate(zip(layouts, self._declared, strict=True)):
            for axis in axes if layout.shape else ():
                if not -len(layout.shape) <= axis < len(layout.shape):
                    raise error(ShapeError, f"dynamic= names axis {axis} of {name}, which is {layout}")
                places.append((at, axis % len(layout.shape)))
        return places

    def _tied(self, layouts: Layouts, places: list[Place]) -> Variant:
        """Finds which other axes must equal a dynamic one, by tying those of its size while that moves the error."""
        first: list[Exception] = []
        pending: list[tuple[Ties, str]] = [({place: place for place in places}, "")]
        if prebuilt.folders():
            from einkern.aot.detours import built_ties

            pending += [(ties, "") for ties in built_ties(self._name, layouts, places)]
        # Arguments of one shape give the same error one after another, so an unmoved error is a last resort.
        unmoved: list[tuple[Ties, str]] = []
        last_resorts = 0
        for _ in range(_MOST_TRACES):
            if not pending and (not unmoved or (last_resorts := last_resorts + 1) > _MOST_HOPEFUL_TRACES):
                break
            ties, before = pending.pop() if pending else unmoved.pop()
            try:
                variant = self._trace(self._generalised(layouts, ties))
            except (ShapeError, TraceError) as problem:
                first.append(problem)
                further = [(more, str(problem)) for more in _further_ties(layouts, ties, str(problem))]
                (unmoved if str(problem) == before else pending).extend(reversed(further))
            else:
                return self._refined(variant, layouts, ties)
        self._trace(layouts)  # a fault that has nothing to do with symbols is best told in numbers
        raise first[0]

    def _refined(self, variant: Variant, layouts: Layouts, ties: Ties) -> Variant:
        """Also ties the axes that make a run-time check needless, and tunes for a size that is not absurd."""
        options = list(itertools.islice(_further_ties(layouts, ties), _MOST_HOPEFUL_TRACES))
        while options and variant.checks:
            more = options.pop(0)
            with contextlib.suppress(ShapeError, TraceError):
                if len((other := self._trace(self._generalised(layouts, more))).checks) < len(variant.checks):
                    return self._refined(other, layouts, more)
        stages = [tensor for tensor in traverse.tensors(*variant.tensors) if isinstance(tensor, Stage)]
        sizes, shrink = dict(variant.sizes), 1
        while max(sizes.values()) > _LEAST_TYPICAL and any(_points(stage, sizes) > _MOST_POINTS for stage in stages):
            sizes, shrink = {symbol: size // 2 for symbol, size in sizes.items()}, 2 * shrink
        return variant if shrink == 1 else self._trace(self._generalised(layouts, ties, shrink))

    def _generalised(self, layouts: Layouts, ties: Ties, shrink: int = 1) -> Layouts:
        symbols = {
            owner: Symbol(f"N{n or ''}", (0, LONGEST), max(_typical(layouts, ties, owner) // shrink, _LEAST_TYPICAL))
            for n, owner in enumerate(dict.fromkeys(ties.values()))
        }

        def extent(place: Place, size: int) -> Extent:
            return symbols[ties[place]] if place in ties else size

        return tuple(
            layout.with_extents([extent((at, axis), size) for axis, size in enumerate(layout.shape)])
            for at, layout in enumerate(layouts)
        )


def _further_ties(layouts: Layouts, ties: Ties, message: str = "") -> Iterator[Ties]:
    """One more axis tied to a dynamic one of its size. Likeliest are those that `message` names or whose shape it
    shows, then those at the same position, and nearby."""
    options = [
        (owner, (at, axis))
        for owner in dict.fromkeys(ties.values())
        for at, layout in enumerate(layouts)
        for axis, size in enumerate(layout.shape)
        if size == layouts[owner[0]].shape[owner[1]]
        and ((at, axis) not in ties or ties[at, axis] == (at, axis) > owner)
    ]
    shown = [re.findall(r"\w+", re.sub(r"N\d*", "N", shape)) for shape in re.findall(r"\(([^()]*)\)", message)]
    is_shown = [
        ["N" if (at, n) in ties else str(size) for n, size in enumerate(x.shape)] in shown
        for at, x in enumerate(layouts)
    ]
    named = [int(axis) for axis in re.findall(r"axis (\d+)", message)]
    options.sort(
        key=lambda pair: (
            not (is_shown[pair[1][0]] and pair[1][1] in named),
            not is_shown[pair[1][0]],
            pair[1] not in ties,
            pair[0][1] != pair[1][1],
            abs(pair[0][0] - pair[1][0]),
        )
    )
    for owner, place in options:
        yield {**{key: owner if value == place else value for key, value in ties.items()}, place: owner}


def _typical(layouts: Layouts, ties: Ties, owner: Place) -> int:
    """A size to tune for, from the static extents alone, so that every process arrives at the same kernel."""
    size = _TYPICAL_ELEMENTS
    for at in {at for (at, _), tied in ties.items() if tied == owner}:
        fixed = [extent for axis, extent in enumerate(layouts[at].shape) if (at, axis) not in ties]
        room = _TYPICAL_ELEMENTS
        for extent in fixed:
            room //= max(extent, 1)
        size = min(size, 1 << room.bit_length() // (len(layouts[at].shape) - len(fixed)))
    return size


def _points(stage: Stage, sizes: Sizes) -> int:
    elements, terms = (math.prod(formulas.value(a.extent, sizes) for a in axes) for axes in (stage.axes, stage.over))
    return elements * (max(terms, 256) if stage.over else 1)


def _fit(general: Layouts, layouts: Layouts) -> Mapping[Symbol, int] | None:
    sizes: dict[Symbol, int] = {}
    for pattern, layout in zip(general, layouts, strict=True):
        pairs = zip(pattern.extents or (), layout.shape, strict=False)
        sizes.update((extent, size) for extent, size in pairs if isinstance(extent, Symbol))
    is_whole = all(len(pattern.shape) == len(layout.shape) for pattern, layout in zip(general, layouts, strict=True))
    return sizes if is_whole and tuple(pattern.at(sizes) for pattern in general) == layouts else None
