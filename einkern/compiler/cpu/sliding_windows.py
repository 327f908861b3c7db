"""Reads that slide: `x[q + s]` is the same element for several pairs of an output `q` and a step `s` of a reduction.

A tile that holds some rows of `q` and takes every `s` at once loads each such element once.
"""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from einkern.compiler.measures import is_static, length, repeats
from einkern.compiler.nests import Nest
from einkern.ir import affine, traverse
from einkern.ir.nodes import Axis, Load

_FEWEST_TAPS, _MOST_TAPS = 3, 7


class SlidingWindow(NamedTuple):
    load: Load
    row: Axis
    tap: Axis
    row_step: int
    tap_step: int

    def share(self, counts: Mapping[Axis, float]) -> float:
        """How many of the reads of a tile are distinct, out of 1."""
        rows, taps = counts.get(self.row, 1), counts.get(self.tap, 1)
        return min((self.row_step * (rows - 1) + self.tap_step * (taps - 1) + 1) / (rows * taps), 1)

    def held(self, reads: Iterable[frozenset[Axis]], counts: Mapping[Axis, int]) -> float:
        """The registers that the other reads, given by their axes, take while this one goes by."""

        def registers(axes: frozenset[Axis]) -> float:
            if self.row not in axes:
                return repeats(axes, counts)
            is_used_once = all(axis in axes for axis, count in counts.items() if count > 1)
            return 1 if is_used_once else counts[self.tap]

        return sum(registers(axes) for axes in reads if axes != self.load.axes)


def windows_of(nest: Nest, vector: Axis | None, reads: Container[frozenset[Axis]]) -> list[SlidingWindow]:
    """Those that a tile with its lanes along `vector` could use, among the loads whose axes are in `reads`."""
    if not nest.reduction or nest.stops or vector not in nest.axes:
        return []
    taps = [axis for axis in nest.over if is_static(axis) and _FEWEST_TAPS <= length(axis) <= _MOST_TAPS]
    loads = [load for load in traverse.loads(nest.reduction.body) if load.axes in reads] if taps else []
    return list(find_windows(loads, [axis for axis in nest.axes if axis is not vector], taps))


def find_windows(loads: Iterable[Load], rows: Sequence[Axis], taps: Sequence[Axis]) -> Iterator[SlidingWindow]:
    for load in loads:
        for subscript in reversed(load.subscripts):  # so that a tie goes to the nearest neighbours
            steps = {term: abs(factor) for term, factor in affine.terms(subscript)[0]}
            for row, tap in ((row, tap) for row in rows if row in steps for tap in taps if tap in steps):
                common = math.gcd(steps[row], steps[tap])
                is_alone = sum(not other.axes.isdisjoint((row, tap)) for other in load.subscripts) == 1
                if is_alone and steps[row] // common < length(tap):
                    yield SlidingWindow(load, row, tap, steps[row] // common, steps[tap] // common)


def sliding_order(load: Load, axes: Sequence[Axis], points: Sequence[tuple[int, ...]]) -> list[int]:
    """The `points` of `axes`, so that those at which `load` reads the same element are together.

    The first axis never goes back, so every output takes its terms in one order, wherever in a tile it lies.
    """
    forms = [[affine.coefficient(subscript, axis) or 0 for axis in axes] for subscript in load.subscripts]
    forms = [[-step for step in form] if form[0] < 0 else form for form in forms if any(form)]
    places = [[sum(step * n for step, n in zip(form, point, strict=True)) for form in forms] for point in points]
    return sorted(range(len(points)), key=places.__getitem__)
