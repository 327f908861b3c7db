"""Finds the axes that must have the extent of a dynamic one.

The body runs once with a symbol for every axis that has the size of a dynamic one in this call. Whatever it asks of a
symbol is answered for that size, and noted. Two symbols that it compares, as a broadcast does, are then unified.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from einkern.ir import traverse
from einkern.ir.nodes import MAX_EXTENT, Apply, Expr, Symbol
from einkern.ir.operators import COMPARISONS
from einkern.jit.layout import Layouts
from einkern.language.extents import Candidate
from einkern.language.tracing import Traced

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
    traces: list[Traced] = []

    def runs_with(candidates: list[Place]) -> bool:
        symbols = {place: symbol for symbol, place in places.items() if place in declared or place in candidates}
        with contextlib.suppress(Exception):  # the body may object to a symbol in any way, as NumPy does
            traces.append(probe(with_symbols(layouts, symbols)))
            return True
        return False

    def widened(kept: list[Place], more: list[Place]) -> list[Place]:
        """`kept`, and as many of `more` as can be symbols too. All of them together cannot."""
        for half in (more[: len(more) // 2], more[len(more) // 2 :]) if len(more) > 1 else ():
            kept = kept + half if runs_with(kept + half) else widened(kept, half)
        return kept

    if len(set(map(sizes.get, declared))) == len(places):  # no two are equal
        return
    if not runs_with(others) and others and runs_with([]):
        widened([], others)
    for traced in traces[-1:]:
        checks = [node for node in traverse.nodes(*(check.tensor for check in traced.checks)) if isinstance(node, Expr)]
        asked = traverse.subexpressions(*traced.assumed)
        for nodes in (asked + checks, asked):
            yield _classes(declared, [(places[a], places[b]) for a, b in _compared(nodes) if {a, b} <= places.keys()])


def with_symbols(layouts: Layouts, symbols: dict[Place, Expr]) -> Layouts:
    return tuple(
        layout.with_extents([symbols.get((at, axis), size) for axis, size in enumerate(layout.shape)])
        for at, layout in enumerate(layouts)
    )


def _compared(nodes: Iterable[Expr]) -> Iterator[tuple[Symbol, Symbol]]:
    """The symbols of one size that stand on opposite sides of a comparison. An index stands for its extent."""

    def symbols(side: Expr) -> list[Symbol]:
        extents = [axis.extent for axis in side.axes if isinstance(axis.extent, Expr)]
        found = [node for node in traverse.subexpressions(side, *extents) if isinstance(node, Symbol)]
        return sorted(found, key=lambda symbol: symbol.name)

    for node in nodes:
        if isinstance(node, Apply) and node.op in COMPARISONS and not node.reads:
            left, right = map(symbols, node.args)
            spare = [symbol for symbol in right if symbol not in left]
            for one in (symbol for symbol in left if symbol not in right):
                if other := next((symbol for symbol in spare if symbol.typical == one.typical), None):
                    spare.remove(other)
                    yield one, other


def _classes(declared: Sequence[Place], pairs: Iterable[tuple[Place, Place]]) -> Ties:
    """Union-find, in which a class goes by its first declared axis. A class that has none stays static."""
    parent: Ties = {place: place for place in declared}

    def find(place: Place) -> Place:
        while parent.setdefault(place, place) != place:
            place = parent[place]
        return place

    for pair in pairs:
        first, second = sorted(map(find, pair), key=lambda place: (place not in declared, place))
        parent[second] = first
    return {place: find(place) for place in list(parent) if find(place) in declared}
