"""Finds the axes that must have the extent of a dynamic one.

The body runs once with a symbol for every axis that has the size of a dynamic one in this call. Whatever it asks of a
symbol is answered for that size, and noted. Two symbols that it compares, as a broadcast does, are then unified.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from einkern.ir import traverse
from einkern.ir.nodes import MAX_EXTENT, Apply, Expr, Symbol
from einkern.ir.operators import COMPARISONS
from einkern.jit.layout import Layouts
from einkern.language.extents import Candidate
from einkern.language.tracing import Traced

K = TypeVar("K")
T = TypeVar("T")
Place = tuple[int, int]  # an argument and one of its axes
Ties = dict[Place, Place]  # each dynamic axis, and the declared one whose extent it has


def unify(layouts: Layouts, declared: Sequence[Place], probe: Callable[[Layouts], Traced]) -> Iterator[Ties]:
    """First the ties that the body needs together with those that make a run-time check needless, then the former."""
    sizes = {(at, axis): size for at, layout in enumerate(layouts) for axis, size in enumerate(layout.shape)}
    others = [place for place in sizes if place not in declared and sizes[place] in map(sizes.get, declared)]
    places: dict[Expr, Place] = {
        (Symbol if place in declared else Candidate)(f"N{n}", (0, MAX_EXTENT), sizes[place]): place
        for n, place in enumerate((*declared, *others))
    }

    def trace(candidates: list[Place]) -> Traced:
        return probe(with_symbols(layouts, {at: s for s, at in places.items() if at in declared or at in candidates}))

    if len(set(map(sizes.get, declared))) < len(places) and (traced := with_most(trace, others)):
        checks = [node for node in traverse.nodes(*(check.tensor for check in traced.checks)) if isinstance(node, Expr)]
        asked = traverse.subexpressions(*traced.assumed)
        for nodes in (asked + checks, asked):
            yield _classes(declared, sizes, _compared(nodes, places))


def with_most(trace: Callable[[list[K]], T | None], symbolic: list[K]) -> T | None:
    """What `trace` gives for as many of `symbolic` as it can. A body may object to a symbol in any way."""
    found: list[T] = []

    def works(keys: list[K]) -> bool:
        with contextlib.suppress(Exception):
            if (result := trace(keys)) is not None:
                found.append(result)
                return True
        return False

    def widened(kept: list[K], more: list[K]) -> list[K]:
        for half in (more[: len(more) // 2], more[len(more) // 2 :]) if len(more) > 1 else ():
            kept = kept + half if works(kept + half) else widened(kept, half)
        return kept

    if not works(symbolic) and symbolic and works([]):
        widened([], symbolic)
    return found[-1] if found else None


def with_symbols(layouts: Layouts, symbols: dict[Place, Expr]) -> Layouts:
    return tuple(
        layout.with_extents([symbols.get((at, axis), size) for axis, size in enumerate(layout.shape)])
        for at, layout in enumerate(layouts)
    )


def _compared(nodes: Iterable[Expr], places: dict[Expr, Place]) -> list[list[list[Place]]]:
    """The axes on the two sides of each comparison, the simplest first. An index stands for its extent."""

    def axes(side: Expr) -> list[Place]:
        extents = [axis.extent for axis in side.axes if isinstance(axis.extent, Expr)]
        return sorted(places[node] for node in traverse.subexpressions(side, *extents) if node in places)

    comparisons = [node for node in nodes if isinstance(node, Apply) and node.op in COMPARISONS and not node.reads]
    return sorted((list(map(axes, node.args)) for node in comparisons), key=lambda sides: sum(map(len, sides)))


def _classes(declared: Sequence[Place], sizes: dict[Place, int], comparisons: list[list[list[Place]]]) -> Ties:
    """Union-find, in which a class goes by its first declared axis. A class that has none stays static."""
    parent: Ties = {place: place for place in declared}

    def find(place: Place) -> Place:
        while parent.setdefault(place, place) != place:
            place = parent[place]
        return place

    for sides in comparisons:
        left, right = (Counter(map(find, side)) for side in sides)
        spare = list((right - left).elements())  # a class on both sides cancels, as N does in N * a == N * b
        for one in (left - right).elements():
            if other := next((place for place in spare if sizes[place] == sizes[one]), None):
                spare.remove(other)
                first, second = sorted(map(find, (one, other)), key=lambda place: (place not in declared, place))
                parent[second] = first
    return {place: find(place) for place in list(parent) if find(place) in declared}
