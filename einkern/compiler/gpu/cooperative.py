"""The general kernel: each thread holds a small tile of outputs, and a team of threads shares a tile's reduction."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from einkern.compiler.gpu.accumulators import Accumulators, finished, target_of
from einkern.compiler.gpu.emitter import BUSY_THREADS, THREADS, Emitter, at
from einkern.compiler.gpu.memory import Memory, power_of_two
from einkern.compiler.gpu.ranges import length_of_range, run_inner_loops
from einkern.compiler.measures import ceil_div, is_static, known, length, total_instructions, volume
from einkern.compiler.nests import Nest, loops_within
from einkern.ir import affine, build, traverse
from einkern.ir.build import unravel
from einkern.ir.gpu import VECTOR_BYTES, WARP
from einkern.ir.nodes import Axis, Expr, Extent, Load

_SHORTEST_ROW = 16  # a reduction of fewer terms stays within one thread
_TILE_BYTES = 128  # of accumulators in a thread
_UNROLLED_INSTRUCTIONS = 600
_WORTHWHILE = 0.85  # a tile grows only if that leaves no more than this share of its accesses

Sizes = dict[Axis, int]


def reads_along_reduction(nest: Nest, memory: Memory) -> bool:
    """Whether neighbouring lanes touch less memory when they take neighbouring terms than neighbouring outputs."""
    if nest.reduction is None:
        return False
    loads = traverse.loads(nest.reduction.body)
    across = min((_lane_cost(loads, axis, memory) for axis in nest.axes if axis not in _rows(nest)), default=math.inf)
    return memory.transactions(loads, nest.over[-1]) < across


def _rows(nest: Nest) -> frozenset[Axis]:
    """The axes along which a range moves, by any distance."""
    return frozenset[Axis]().union(*(stop.axes for stop in nest.stops.values()))


def _lane_cost(loads: list[Load], axis: Axis, memory: Memory) -> float:
    """A short axis fills few lanes, and the others go wherever the next axis takes them."""
    return memory.transactions(loads, axis) * max(8 / length(axis), 1)


@dataclass(frozen=True)
class Cooperative:
    nest: Nest
    order: tuple[Axis, ...]  # of the outputs; the last varies fastest from thread to thread
    sizes: Sizes  # of the tile, and of one step of the reduction
    along: bool  # the members of a team are neighbouring lanes
    busy: int  # the threads that there are to keep at work
    members: int = 0  # of a team, if that is not left to the model

    @staticmethod
    def of(nest: Nest, memory: Memory, threads: int = 0) -> "Cooperative":
        """For the whole GPU, or for one block of `threads`."""
        loads, busy = traverse.loads(nest.reduction.body if nest.reduction else nest.value), threads or BUSY_THREADS
        along = volume(nest.over) >= _SHORTEST_ROW and reads_along_reduction(nest, memory)
        order = nest.axes
        if nest.reduction and order and not along:
            fastest = min(reversed(order), key=lambda axis: (axis in _rows(nest), _lane_cost(loads, axis, memory)))
            order = (*(axis for axis in order if axis is not fastest), fastest)
        return Cooperative(nest, order, _choose_sizes(nest, loads, order, along, memory, busy), along, busy)

    def options(self) -> list["Cooperative"]:
        """This one, then those with smaller and larger teams."""
        teams = [int(self.team * times) for times in (1 / 2, 2, 1 / 4, 4, 1 / 8, 8) if self.nest.reduction]
        return [self, *(replace(self, members=team) for team in teams if 1 <= team <= THREADS)]

    @property
    def tiles(self) -> Extent:
        return affine.product(*map(self._count, self.order))

    @property
    def steps(self) -> Extent:
        return affine.product(*map(self._count, self.nest.over))

    @property
    def team(self) -> int:
        """No larger than it takes to fill the GPU, since combining costs time."""
        if self.members:
            return self.members
        tiles, steps = known(self.tiles), known(self.steps)
        needed = power_of_two(ceil_div(self.busy, tiles))
        if self.along:
            return min(power_of_two(steps // 2), max(2 * needed, WARP), THREADS)
        return min(power_of_two(steps // 8), needed, THREADS // min(power_of_two(tiles), 8))

    def write(self, memory: Memory) -> tuple[Emitter, str]:
        threads = min(THREADS, max(power_of_two(known(self.tiles)) * self.team, WARP))
        code = Emitter(memory, self.blocks(threads), threads)
        self.emit(code, code.block)
        return code, self._notes()

    def blocks(self, threads: int) -> Extent:
        return affine.pieces(self.tiles, max(threads // self.team, 1))

    def emit(self, code: Emitter, block: Expr) -> None:
        nest, team = self.nest, min(self.team, length(code.thread))
        each = length(code.thread) // team
        if self.along:
            which, member = affine.floordiv(code.thread, team), affine.mod(code.thread, team)
        else:
            which, member = affine.mod(code.thread, each), affine.floordiv(code.thread, each)
        tile, position = Axis("tile", self.tiles), affine.combine([(block, each), (which, 1)])
        values, local = self._split(self.order, tile)

        total = None
        if reduction := nest.reduction:
            step = Axis("step", nest.over[0].extent if nest.stops else affine.pieces(self.steps, team))
            terms, across = self._split(nest.over, affine.combine([(step, team), (member, 1)]))
            sums = Accumulators(code, reduction.combiner, reduction.body.dtype, local, step.extent, volume(across))
            with code.bind(tile, position):
                count = length_of_range(code, nest, values) or self.steps
                with code.loop(step, affine.floordiv(affine.combine([(count, 1), (member, -1)], team - 1), team)):
                    sums.take(run_inner_loops(code, traverse.substitute(reduction.body, values | terms)), across)
                    sums.end_step(step)
            total = build.cast(sums.finish(team, 1 if self.along else each), reduction.body.dtype)
        with code.bind(tile, position), code.when(build.apply("eq", member, affine.index(0))):
            code.assign(at(target_of(nest), values), run_inner_loops(code, finished(nest, total, values)), local)

    def _count(self, axis: Axis) -> Extent:
        return affine.quotient(axis.extent, self.sizes[axis])

    def _split(self, axes: tuple[Axis, ...], position: Expr) -> tuple[dict[Axis, Expr], list[Axis]]:
        """The values of `axes` in the tile at `position`, in terms of new axes within it."""
        coarse = [Axis(axis.name, self._count(axis)) for axis in axes]
        local = [Axis(axis.name, self.sizes[axis]) for axis in axes]
        corner = unravel(position, [axis for axis in coarse if length(axis) > 1])
        return {
            axis: affine.combine([(corner.get(outer, 0), length(inner)), (inner if length(inner) > 1 else 0, 1)])
            for axis, outer, inner in zip(axes, coarse, local, strict=True)
        }, local

    def _notes(self) -> str:
        tile = " x ".join(f"{self.sizes[axis]} of {axis.name}" for axis in self.order if self.sizes[axis] > 1)
        notes = f"a thread holds {tile or 'one output'}"
        if self.team > 1:
            notes += f"; {self.team} {'neighbouring' if self.along else 'interleaved'} threads share each reduction"
        return notes


def _choose_sizes(
    nest: Nest, loads: list[Load], order: tuple[Axis, ...], along: bool, memory: Memory, busy: int
) -> Sizes:
    """Starts from one wide access, and grows the tile while that saves accesses and leaves threads enough."""
    sizes = dict.fromkeys((*order, *nest.over), 1)
    single = _rows(nest).union(*(loop.axes for loop in loops_within(nest.expressions)))
    accesses = loads if nest.reduction else [*loads, target_of(nest)]
    body = nest.reduction.body if nest.reduction else nest.value
    work = total_instructions(body) + len(loads) + 1
    for axis in (nest.over if along else order)[-1:]:
        widest = VECTOR_BYTES // max((access.dtype.size for access in accesses if axis in access.axes), default=4)
        sizes[axis] = 1 if axis in single else math.gcd(affine.common_factor(axis.extent), min(widest, 8))
    if not along:
        for axis in reversed(nest.over):
            if (
                not is_static(axis)
                or axis in single
                or length(axis) >= _SHORTEST_ROW
                or math.prod(sizes.values()) * length(axis) * work > _UNROLLED_INSTRUCTIONS // 2
            ):
                break
            sizes[axis] = length(axis)

    def fits(sizes: Sizes) -> bool:
        held, points = math.prod(sizes[axis] for axis in order), math.prod(sizes.values())
        room = _TILE_BYTES // 2 if along else _TILE_BYTES  # wide loads along the reduction take registers too
        code_size = max(points * work, held * total_instructions(nest.value))
        is_parallel = volume(sizes) // points >= busy * (4 if nest.reduction else 1)
        is_small = held * max(body.dtype.size, 4) <= room and code_size <= _UNROLLED_INSTRUCTIONS
        return is_small and (is_parallel or held <= 4)

    def cost(sizes: Sizes) -> float:
        return sum(_accesses(access, sizes, memory) for access in accesses) / math.prod(sizes.values())

    while True:
        growths = itertools.product((axis for axis in order if sizes[axis] == 1 and axis not in single), range(2, 10))
        larger = [sizes | {axis: size} for axis, size in growths if affine.common_factor(axis.extent) % size == 0]
        best = min(filter(fits, larger), key=cost, default=sizes)
        if cost(best) >= _WORTHWHILE * cost(sizes):
            return sizes
        sizes = best


def _accesses(access: Load, sizes: Mapping[Axis, int], memory: Memory) -> float:
    """How many it takes to read a tile. Neighbours in memory come at a discount."""
    distinct, sizes = 1, {axis: sizes.get(axis, 1) for axis in access.axes}
    for subscript in access.subscripts:
        reach = 1 + sum(abs(affine.coefficient(subscript, axis) or 1) * (sizes[axis] - 1) for axis in subscript.axes)
        distinct *= min(reach, math.prod(sizes[axis] for axis in subscript.axes))
    run = max((sizes[axis] for axis in access.axes if memory.distance(access, axis) == 1), default=1)
    return min(distinct, math.prod(sizes[axis] for axis in access.axes)) / math.gcd(run, 8)
