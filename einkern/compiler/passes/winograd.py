"""Winograd's minimal filtering, for a contraction with short sliding reads.

    y[p, k] = sum(r, c) x[p + r, c] * w[r, c, k]        v[a, t, c] = sum(i) B[a, i] * x[4 * t + i, c]
                                                        u[a, c, k] = sum(r) G[a, r] * w[r, c, k]
                                            becomes     m[a, t, k] = sum(c) v[a, t, c] * u[a, c, k]
                                                        y[p, k]    = sum(a) A[a, p % 4] * m[a, p // 4, k]

That takes 6 products for 12, and the same again along each further axis. It pays where `c` and `k` share the
transforms. If `p` is summed and `r` is kept, as in the gradient of `w`, then `G` and `A` change places.
"""

import itertools
import math
from collections.abc import Iterator, Sequence, Set

from einkern.compiler import costs
from einkern.compiler.measures import (
    has_reuse,
    is_static,
    is_total,
    length,
    nominal_stride,
    total_instructions,
    volume,
)
from einkern.compiler.passes import Ordered, nodes_of
from einkern.compiler.passes.narrow_products import takes_bfloat16
from einkern.compiler.passes.replacing import with_sums_replaced
from einkern.compiler.passes.toom_cook import POINTS, at_points, from_points, toom_cook
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.dot_products import DOT_PRODUCTS
from einkern.ir.nodes import Affine, Apply, Axis, Const, Expr, Load, Program, Stage, in_order
from einkern.ir.target import Target

_MOST_AXES, _MOST_PLACES = 3, 4
_MOST_ERROR = 16  # times that of the plain sum, which keeps float32 well within 1e-5
_CHEAP = 2  # instructions of an operand that its transform may as well compute


def filter_minimally(program: Program, target: Target) -> Program:
    if all(node.precision == "highest" for node in nodes_of(program) if isinstance(node, Stage)):
        return program
    dots = [row for row in DOT_PRODUCTS.values() if row.result.is_float and row.runs_on(target)]

    def rule(stage: Stage, *_: object) -> Expr | None:
        if not _is_eligible(stage):
            return None
        # The plain sum may go through bfloat16 instructions, where the transformed one stays in float32.
        pace = max((row.group * row.side for row in dots if takes_bfloat16(stage)), default=1)
        factors = stage.body.operands
        options = [option for pair in itertools.permutations(factors) for option in _options(stage, *pair)]
        best = min(options, key=_Filter.cost, default=None)
        plain = volume(stage.axes + stage.over) / pace + costs.TRANSFORM * min(
            volume(factor.axes) for factor in factors
        )
        return best.result() if best and best.cost() < costs.WINOGRAD_SHARE * plain else None

    return with_sums_replaced(program, rule)


class _Slide:
    """One operand reads at `place + step * tap`. A tile has `size` places, which lie as far apart as the taps do."""

    def __init__(self, place: Axis, tap: Axis, step: int, size: int) -> None:
        self.place, self.tap, self.step, self.size = place, tap, step, size
        self.window, taps, self.places, self.error = toom_cook(size, length(tap))
        self.taps = tuple(row[::-1] for row in taps) if step < 0 else taps
        self.point, self.phase = Axis(f"{tap.name}_point", len(taps)), Axis(f"{place.name}_phase", size)
        self.tile = Axis(f"{place.name}_tile", affine.pieces(place.extent, size * abs(step)))
        self.residue = [Axis(f"{place.name}_residue", abs(step))] * (abs(step) > 1)

    def padded(self, operand: Expr) -> tuple[Expr, Axis]:
        """`operand` along one axis, over whole tiles. It is zero where the sum never read, so no NaN there spreads."""
        reach, apart = (length(self.tap) - 1) * (self.tap in operand.axes), abs(self.step)
        position = Axis(self.place.name, affine.extent(affine.combine([(self.tile.extent, self.size)], reach)))
        needed = affine.extent(affine.add(self.place.extent, reach * apart))

        def at(place: Expr) -> Expr:
            return traverse.substitute(operand, {self.place: place, self.tap: affine.index(reach * (self.step < 0))})

        place = affine.add(affine.multiply(position, apart), *self.residue)
        if needed == affine.product(position.extent, apart):
            return at(place), position
        beyond = traverse.guard_loads(at(affine.add(needed, Axis("beyond", self.size * apart))))
        if isinstance(beyond, Const) and beyond.value == 0:
            return traverse.guard_loads(at(place)), position
        return traverse.zero_outside(build.inside([place], [needed]), at(place)), position

    def located(self) -> dict[Axis, Expr]:
        """Where the result has each place."""
        among, residue = build.divide(self.place, abs(self.step))
        tile, phase = build.divide(among, self.size)
        return {self.tile: tile, self.phase: phase, **dict.fromkeys(self.residue, residue)}


class _Filter:
    """One way to compute `stage`, which sums `sliding * other`."""

    def __init__(self, stage: Stage, slides: Sequence[_Slide], sliding: Expr, other: Expr) -> None:
        self.stage, self.slides, self.sliding, self.other = stage, slides, sliding, other
        slid = {axis for slide in slides for axis in (slide.place, slide.tap)}
        self.rest = [axis for axis in stage.axes + stage.over if axis not in slid]
        self.long = [axis for axis in self.rest if length(axis) >= costs.STEP_WIDTH]
        own = [axis for axis in self.long if axis in stage.axes and axis not in sliding.axes & other.axes]
        self.lane = max(own, key=lambda axis: (axis in other.axes, length(axis)), default=None)

    def cost(self) -> float:
        """In multiply-adds."""

        def elements(axes: Set[Axis]) -> int:
            along = (length(s.point) * (volume([s.tile, *s.residue]) if s.place in axes else 1) for s in self.slides)
            return math.prod(along) * volume(axes & {*self.rest})

        has_lanes = self.lane and self._lane_of(self.sliding) and self._lane_of(self.other)
        if not has_lanes or math.prod(slide.error for slide in self.slides) > _MOST_ERROR:
            return math.inf
        transformed = sum(map(elements, ({*self.stage.axes}, self.sliding.axes, self.other.axes)))
        products = elements({*self.stage.axes, *self.stage.over})
        return products + costs.TRANSFORM * transformed + costs.TRANSFORM_START * len(self.slides)

    def result(self) -> Expr:
        stage, term = self.stage, build.apply("mul", self._at_points(self.sliding), self._at_points(self.other))
        tiles = [axis for slide in self.slides if slide.place in stage.over for axis in (*slide.residue, slide.tile)]
        over = [*(axis for axis in self.rest if axis in stage.over), *tiles]
        value = self._stored(term, self.lane, tuple(over))
        places: dict[Axis, Expr] = {}
        for slide in self.slides:
            value = value if slide is self.slides[0] else self._stored(value, self.lane)
            products = [traverse.substitute(value, {slide.point: affine.index(n)}) for n in range(length(slide.point))]
            if slide.place in stage.axes:
                value = build.one_of(slide.phase, from_points(slide.places, products))
                places |= slide.located()
            else:
                value = build.one_of(slide.tap, from_points(slide.taps, products))
        is_periodic = not self.slides[-1].residue or self.slides[-1].place in stage.over  # enough for a tile to resolve
        return traverse.substitute(value if is_periodic else self._stored(value, self.lane), places)

    def _at_points(self, operand: Expr) -> Expr:
        """Transformed along one axis after another. The last step is left to the product, if that will pack it."""
        value, lane, positions = operand, self._lane_of(operand), {}
        for slide in (slide for slide in self.slides if slide.place in operand.axes):
            value, positions[slide] = slide.padded(value)
        for slide in self.slides:
            if slide is not self.slides[0] or not _is_in_rows(value, lane):
                value = self._stored(value, lane)
            if slide in positions:
                along, start = positions[slide], affine.multiply(slide.tile, slide.size)
                matrix = slide.window if operand is self.sliding else slide.places
            else:
                along, start, matrix = slide.tap, affine.index(0), slide.taps
            reads = [traverse.substitute(value, {along: affine.add(start, n)}) for n in range(len(matrix[0]))]
            value = build.one_of(slide.point, at_points(matrix, reads))
        return value if lane is self.lane and len(self.slides) > 1 else self._stored(value, lane)

    def _lane_of(self, operand: Expr) -> Axis | None:
        """That of the product, or else the one along which `operand` moves least."""
        loads = traverse.loads(operand)
        options = [axis for axis in self.long if axis in operand.axes]
        nearest = min(options, key=lambda axis: sum(nominal_stride(x, axis) for x in loads), default=None)
        return self.lane if self.lane in options else nearest

    def _stored(self, value: Expr, lane: Axis | None, over: tuple[Axis, ...] = ()) -> Expr:
        """Points go first, since the product takes one at a time. The passes that follow expect no axis of length 1."""
        value = traverse.substitute(value, {s.tile: affine.index(0) for s in self.slides if s.tile.extent == 1})
        over = tuple(axis for axis in over if axis.extent != 1)
        first = [*(slide.point for slide in self.slides), *(slide.tap for slide in self.slides), *self.rest]
        later = [axis for slide in self.slides for axis in (*slide.residue, slide.tile, slide.phase)]
        order = dict.fromkeys([*first, *later, *in_order(value.axes)])
        axes = tuple(sorted((a for a in order if a in value.axes and a not in over), key=lambda axis: axis is lane))
        return Load(Ordered(axes, over, "add" if over else None, value), axes, False)


def _is_eligible(stage: Stage) -> bool:
    if stage.precision == "highest" or not (isinstance(stage.body, Apply) and stage.body.op == "mul"):
        return False
    is_ragged = any(map(ranges.is_ragged, (stage.body, *stage.over)))
    return not is_ragged and has_reuse(stage.body, stage.axes + stage.over) and is_total(stage.body)


def _options(stage: Stage, sliding: Expr, other: Expr) -> Iterator[_Filter]:
    choices = [
        [None, *(_Slide(*pair, size) for size in range(2, _MOST_PLACES + 1) if size + length(pair[1]) - 1 in POINTS)]
        for pair in _sliding_pairs(stage, sliding, other)[-_MOST_AXES:]
    ]
    for choice in itertools.product(*choices):
        if slides := [slide for slide in choice if slide]:
            yield _Filter(stage, slides, sliding, other)


def _sliding_pairs(stage: Stage, sliding: Expr, other: Expr) -> list[tuple[Axis, Axis, int]]:
    """Each place, tap and step such that `sliding` depends only on `place + step * tap`. One is kept, one summed."""
    found: list[tuple[Axis, Axis, int]] = []
    nodes = traverse.subexpressions(sliding)
    sums = [dict(node.terms) for node in nodes if isinstance(node, Affine)]
    alone = {operand for node in nodes if not isinstance(node, Affine) for operand in node.operands}
    kept = [axis for axis in stage.axes if axis in sliding.axes - other.axes - alone]
    for pair in itertools.product(kept, [axis for axis in stage.over if axis in sliding.axes & other.axes - alone]):
        tap, place = sorted(pair, key=lambda axis: (not is_static(axis), length(axis)))
        factors = [(terms.get(place, 0), terms.get(tap, 0)) for terms in sums]
        step = next(of_tap // of_place for of_place, of_tap in factors if of_place)
        is_free = not any(axis in each[:2] for each in found for axis in pair)
        if is_free and is_static(tap) and length(tap) < max(POINTS) and all(b == a * step for a, b in factors):
            found.append((place, tap, step))
    return found


def _is_in_rows(operand: Expr, lane: Axis | None) -> bool:
    """Whether it is hardly more than loads, which have a dimension for the lanes."""
    subscripts = [at for load in traverse.loads(operand) for at in load.subscripts if lane in at.axes]
    return all(at is lane for at in subscripts) and total_instructions(operand) <= _CHEAP
