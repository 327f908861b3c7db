"""Dynamic axes: one trace and one kernel for every size of the axes that `dynamic=` names."""

import itertools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from einkern.errors import BoundsError, ShapeError, TraceError
from einkern.ir import formulas, traverse
from einkern.ir.nodes import Stage, Symbol
from einkern.jit.layout import Layouts, Sizes
from einkern.jit.memo import once
from einkern.jit.unification import Place, Ties, unify, with_symbols
from einkern.jit.variant import Variant
from einkern.language.extents import TRIAL_SIZES
from einkern.language.sites import error
from einkern.language.tracing import Traced
from einkern.language.tree import flatten
from einkern.runtime import prebuilt

Declared = Sequence[tuple[str, tuple[int, ...]]]  # the name and the dynamic axes of each leaf

LONGEST = 1 << 29  # so that tests on indices fit 32-bit lanes; a longer axis compiles as a static one
_TYPICAL_ELEMENTS = 1 << 20
_LEAST_TYPICAL, _TYPICAL_AMONG_SEVERAL = 8, 512
_MOST_POINTS = 1 << 33  # in one stage, at typical sizes


def declared_axes(dynamic: Any, name: str, parameters: Sequence[str]) -> dict[str, Any]:
    """What `dynamic=` says, checked: for each parameter a tuple of axes, or a dict of the same for its parts."""

    def checked(given: Any) -> Any:
        if isinstance(given, Mapping):
            return {key: checked(part) for key, part in given.items()}
        return tuple(map(operator.index, flatten(given)[0]))

    try:
        axes: dict[str, Any] = checked(dict(dynamic or {}))
    except (TypeError, ValueError):
        raise error(TraceError, f'dynamic= gives axes by parameter, as in {{"x": (0,)}}, not {dynamic!r}') from None
    if unknown := axes.keys() - set(parameters):
        raise error(TraceError, f"dynamic= names {sorted(unknown)}, but the inputs of {name} are {list(parameters)}")
    return axes


def axes_of_leaves(name: str, axes: Any, argument: Any) -> Declared:
    """A dict goes by keys, a named tuple by fields, and a list or tuple by positions."""
    if not isinstance(axes, dict) or argument is None:
        return [(name, axes)] * len(flatten(argument)[0])
    parts = argument._asdict() if hasattr(argument, "_fields") else argument
    parts = parts if isinstance(parts, dict) else dict(enumerate(parts)) if isinstance(parts, list | tuple) else {}
    if unknown := [key for key in axes if key not in parts]:
        has = f"has only {list(parts)}" if parts else "has no parts"
        raise error(TraceError, f"dynamic= names {name}[{unknown[0]!r}], but {name} {has}")
    return [leaf for key, part in parts.items() for leaf in axes_of_leaves(f"{name}[{key!r}]", axes.get(key, ()), part)]


class DynamicVariants:
    """The variants of one flat op that have symbols for extents. Each is held at the typical values of those."""

    def __init__(
        self,
        name: str,
        declared: Declared,
        trace: Callable[[Layouts], Variant],
        keep: Callable[[Variant], Variant],
        probe: Callable[[Layouts], Traced],
    ) -> None:
        self._name, self._declared, self._trace, self._keep, self._probe = name, declared, trace, keep, probe
        self._general: dict[Layouts, Variant] = {}  # by the call that each was made for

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
        yield from list(self._general.values())
        places = []
        for at, (layout, (name, axes)) in enumerate(zip(layouts, self._declared, strict=True)):
            for axis in axes if layout.shape else ():
                if not -len(layout.shape) <= axis < len(layout.shape):
                    raise error(ShapeError, f"dynamic= names axis {axis} of {name}, which is {layout}")
                places.append((at, axis % len(layout.shape)))
        if places and all(layouts[at].shape[axis] <= LONGEST for at, axis in places):
            yield once(self._general, layouts, lambda: self._keep(self._generalise(layouts, places)), traces=True)

    def _generalise(self, layouts: Layouts, places: list[Place]) -> Variant:
        """Ties as few other axes to the declared ones as it must, and tunes for a size that is not absurd."""
        found: list[tuple[Variant, Ties]] = []
        tried: list[Ties] = []
        plain = {place: place for place in places}
        for ties in itertools.chain(
            _built_ties(self._name, layouts, places), [plain], unify(layouts, places, self._probe)
        ):
            if ties not in tried:
                tried.append(ties)
                try:
                    found.append((self._trace(_at_typical_sizes(layouts, ties)), ties))
                except (BoundsError, ShapeError, TraceError) as problem:
                    failure = problem
                if found and (ties is not plain or not found[-1][0].checks):
                    break
        if not found:
            static = self._trace(layouts)  # a fault that has nothing to do with symbols is best told in numbers
            if len(tried) > 1 and isinstance(failure, ShapeError) and any(layouts[a].shape[n] == 1 for a, n in places):
                return static  # some ties would do, but at size 1 they cannot be told from broadcasts
            raise failure
        variant, ties = min(found, key=lambda pair: len(pair[0].checks))
        stages = [tensor for tensor in traverse.tensors(*variant.tensors) if isinstance(tensor, Stage)]
        sizes, shrink = dict(variant.sizes), 1
        while max(sizes.values()) > _LEAST_TYPICAL and any(_points(stage, sizes) > _MOST_POINTS for stage in stages):
            sizes, shrink = {symbol: size // 2 for symbol, size in sizes.items()}, 2 * shrink
        return variant if shrink == 1 else self._trace(_at_typical_sizes(layouts, ties, shrink))


def _built_ties(name: str, layouts: Layouts, declared: list[Place]) -> Iterator[Ties]:
    """Which axes were built as one dynamic extent. A call cannot tell, if that is 1 or the size of another axis."""
    sizes = {(at, axis): size for at, layout in enumerate(layouts) for axis, size in enumerate(layout.shape)}
    for takes in dict.fromkeys(built.takes for built in prebuilt.signatures()[::-1] if built.name == name):
        shapes = [re.findall(r"\w+", text)[1:] for text in takes.split()]
        words = {(at, axis): word for at, shape in enumerate(shapes) for axis, word in enumerate(shape)}
        if words.keys() == sizes.keys():
            owners = {words[place]: place for place in reversed(declared) if not words[place].isdigit()}
            ties = {place: owners[words[place]] for place in (*declared, *words) if words[place] in owners}
            fits = all(sizes[at] == sizes[ties[at]] if at in ties else words[at] == str(sizes[at]) for at in sizes)
            if fits and ties.keys() >= set(declared):
                yield ties


def _at_typical_sizes(layouts: Layouts, ties: Ties, shrink: int = 1) -> Layouts:
    symbols = {
        owner: Symbol(f"N{n or ''}", (0, LONGEST), max(_typical(layouts, ties, owner) // shrink, _LEAST_TYPICAL))
        for n, owner in enumerate(dict.fromkeys(ties.values()))
    }
    return with_symbols(layouts, {place: symbols[owner] for place, owner in ties.items()})


def _typical(layouts: Layouts, ties: Ties, owner: Place) -> int:
    """A size to tune for, from the static extents alone, so that every process arrives at the same kernel.

    Of an array's dynamic axes the first is taken for a batch, which is short, and the others share the rest.
    """
    size = _TYPICAL_ELEMENTS if len(set(ties.values())) == 1 else _TYPICAL_AMONG_SEVERAL
    for at, axis in (place for place, tied in ties.items() if tied == owner):
        shape = layouts[at].shape
        axes = [n for n in range(len(shape)) if (at, n) in ties]
        room = _TYPICAL_ELEMENTS // math.prod(max(extent, 1) for n, extent in enumerate(shape) if n not in axes)
        if len({ties[at, n] for n in axes}) == len(axes) > 1:
            room, axes = room // _LEAST_TYPICAL, axes[1:]
        size = min(size, 1 << room.bit_length() // len(axes) if axis in axes else 1)
    return size


def _points(stage: Stage, sizes: Sizes) -> int:
    lengths = {
        a: formulas.typical(a.extent) if a.is_ragged else formulas.value(a.extent, sizes)
        for a in stage.axes + stage.over
    }
    elements, terms = (math.prod(map(lengths.__getitem__, axes)) for axes in (stage.axes, stage.over))
    return elements * (max(terms, 256) if stage.over else 1)


def _fit(general: Layouts, layouts: Layouts) -> Sizes | None:
    sizes: dict[Symbol, int] = {}
    for pattern, layout in zip(general, layouts, strict=True):
        pairs = zip(pattern.extents or (), layout.shape, strict=False)
        sizes.update((extent, size) for extent, size in pairs if isinstance(extent, Symbol))
    is_whole = all(len(pattern.shape) == len(layout.shape) for pattern, layout in zip(general, layouts, strict=True))
    return sizes if is_whole and tuple(pattern.at(sizes) for pattern in general) == layouts else None
