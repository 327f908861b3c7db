"""Chooses the register tile of a nest, and the operands to pack for it, by a model of the cycles they take."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from einkern.compiler import costs
from einkern.compiler.cpu.candidates import Candidates
from einkern.compiler.cpu.cost_model import CostModel, Work
from einkern.compiler.cpu.microkernel import is_window
from einkern.compiler.cpu.peeling import in_the_middle
from einkern.compiler.cpu.polyphase import find_periods, phases_of
from einkern.compiler.cpu.repacking import copying_cycles, is_better_copied, is_prepared, jumps
from einkern.compiler.cpu.sliding_windows import windows_of
from einkern.compiler.layouts import Storage
from einkern.compiler.measures import ceil_div, elements, length, round_up, volume
from einkern.compiler.nests import Nest, Tile
from einkern.compiler.packing import Operand, span
from einkern.compiler.passes import Ordered
from einkern.ir import affine, traverse
from einkern.ir.nodes import Axis, Expr
from einkern.ir.target import Target

_LONG_COLUMN = 32
_NARROW = 8  # elements in a strip of columns so narrow that going down it takes twice as long
_PLAIN_STEP, _TRANSPOSING_STEP = 256, 768  # the most instructions, once a tile is unrolled


Choice = tuple[Nest, list[Operand]]  # with its tile and cycles, and the operands that it packs


def choose_tiles(searches: Sequence["TileSearch"], every: bool) -> list[Choice]:
    """The best, or else every one that is considered."""
    if every:
        return [search.choice(sizes) for search in searches for sizes in search.tiles()]
    choices: list[Choice] = []
    for search in searches:
        if all(search.least_cycles() < nest.cycles for nest, _ in choices):
            choices.append(search.choice(min(search.tiles(), key=search.cycles)))
    return [min(choices, key=lambda choice: choice[0].cycles)]


def searches_for(
    nest: Nest, operands: Sequence[Sequence[Operand]], storage: Storage, target: Target, fixed: Tile | None
) -> list["TileSearch"]:
    """One for each vector axis. `operands` are the value's, then the reduction's. `fixed` dictates the vector."""
    axes = [axis for axis in (*reversed(nest.axes), *reversed(nest.over)) if axis not in nest.serial]
    vectors = [fixed.vector] if fixed else axes[:1] if isinstance(nest.tensor, Ordered) and axes else [*axes, None]
    model = {vector: CostModel(nest, storage, target, vector, fixed) for vector in vectors}
    searches = [TileSearch(model[vector], operands) for vector in vectors]
    if (periods := find_periods(nest)) and not (fixed and fixed.vector in periods):
        longest = [axis for axis in axes if axis in model and length(axis) > periods.get(axis, 1)]
        options = dict.fromkeys([*longest[:2], *[axis for axis in longest if axis not in periods][:1]])
        searches += [_PolyphaseSearch(model[vector], operands, periods) for vector in options]
    return searches


class TileSearch:
    """The cost of a nest whose lanes lie along one given axis."""

    period = 0  # as in `Tile`

    def __init__(self, model: CostModel, operands: Sequence[Sequence[Operand]]) -> None:
        self.model, self.operands, nest = model, operands, model.nest
        self.nest, self.storage, self.target = nest, model.storage, model.target
        self.vector, self.lanes, self.fixed = model.vector, model.lanes, model.fixed
        self.reads_columns = self.vector in nest.axes and _reads_columns(nest)
        self.outputs, self.terms = volume(nest.axes), volume(nest.over)
        self.packed: list[Operand] = []
        self.packing = 0.0
        self.in_runs = model.reuses and self._broadcasts_runs()
        self.finish = self._part(nest.value, operands[0], nest.axes)
        self.model.add_store(self.finish)
        self.step = self._part(nest.reduction.body, operands[1], nest.axes + nest.over) if nest.reduction else None
        if self.step:
            self.model.add_combining(self.step, self.finish)
            self.step.windows = (
                [] if is_window(nest) or self.in_runs else windows_of(nest, self.vector, self.step.memory)
            )

    def tiles(self) -> Iterator[dict[Axis, int]]:
        if self.vector is None:
            return iter([{}])
        if not self.step:
            return self._plain_tiles(self.vector)
        candidates = Candidates(self.model, self.vector, self.step, self.finish)
        widths = self._widths(self.vector, candidates.vector_counts(self.reads_columns))
        return (sizes for width in widths for sizes in candidates.of_width(width))

    def choice(self, sizes: dict[Axis, int]) -> Choice:
        tile = Tile(sizes, self.vector, self.lanes, self.period)
        unpacked = [operand for operand in self.operands[-1] if self.step and operand not in self.packed]
        setting = self.nest, tile, self.storage, self.target
        copied = [operand for operand in unpacked if is_better_copied(operand, *setting)]
        # An operand that jumps waits for memory at least as long as a copy of it would.
        slow = [operand for operand in unpacked if operand in copied or jumps(operand, *setting)]
        copying = sum(copying_cycles(operand, self.nest, tile, self.storage) for operand in slow)
        cycles = (self.cycles(sizes) + self.packing + copying) * self._dispersal()
        return replace(self.nest, tile=tile, cycles=cycles), self.packed + copied

    def cycles(self, sizes: dict[Axis, int]) -> float:
        instances: dict[Axis, float] = {}
        tiles, count, taps, hindrance, dynamic = self.outputs, self.terms, 1, 1.0, 1.0
        for axis, size in sizes.items():
            extent = length(axis)
            steps = ceil_div(extent, size)
            instances[axis] = (ceil_div(extent, self.lanes) if axis is self.vector else extent) / steps
            if axis in self.nest.axes:
                tiles = tiles // extent * steps
            else:
                count, taps = count // extent * steps, 1 if axis is self.vector else size
            hindrance += 0.005 + 0.01 * (extent > size and extent % size > 0)
            if self.step and axis in self.step.distant:
                hindrance += 0.5 if self.reads_columns else 0.06
            if not isinstance(axis.extent, int):  # it may well be several times shorter than is typical
                # A last vector is half empty on average. The last tiles of a contraction are slow as well.
                waste = self.lanes / 2 if axis is self.vector and not self.model.reuses else size
                # Where the work grows as its square, short calls spend little time.
                is_square = sum(other.extent is axis.extent for other in self.nest.axes + self.nest.over) > 1
                dynamic *= 1 + (2 if is_square else 8) * waste / extent
        finishing = instances if taps == 1 else {a: n for a, n in instances.items() if a in self.nest.axes}
        cycles = self.finish.cycles(finishing, self.lanes)
        if self.step:
            each = self.step.cycles(instances, self.lanes, costs.LATENCY, taps)
            cycles += 8 + count * each * self._spillage(self.step, instances, count)
        if self.reads_columns and self.vector:
            cycles *= 1 + _NARROW / sizes[self.vector] * (sizes[self.vector] < length(self.vector))
        return costs.NEST + tiles * cycles * dynamic * hindrance

    def least_cycles(self) -> float:
        """No tile takes fewer: this is the arithmetic that depends on every axis, in full vectors."""
        everything = frozenset(self.nest.axes + self.nest.over)
        each = (self.step or self.finish).compute.get(everything, 0.0)
        vectors = ceil_div(length(self.vector), self.lanes) / length(self.vector) if self.vector else 1
        return self.packing + 1.1 * each / self.model.ports * vectors * self.outputs * self.terms

    def _spillage(self, step: Work, instances: dict[Axis, float], steps: int) -> float:
        """The vectors that one tile of a contraction reads are read by the next, if they are still in the cache."""
        if not (self.model.reuses and self.vector in self.nest.axes):
            return 1
        vectors = steps * sum([step.distinct(axes, instances) for axes in step.memory if self.vector in axes])
        room = 0.5 if self.in_runs else 0.25  # of the cache, beside the lines of the scalars
        return 1 + 0.5 * min(max(vectors * self.target.vector_bytes / self.target.l2_bytes - room, 0), 0.5)

    def _broadcasts_runs(self) -> bool:
        """Whether the reduction goes through whole lines of every scalar that it reads."""
        nest, long = self.nest, [axis for axis in self.nest.over if length(axis) >= _LONG_COLUMN]
        scalars = [x for x in nest.loads if self.vector not in x.axes and not x.axes.isdisjoint(nest.over)]
        offsets = [self.storage.offset(load.tensor, load.subscripts) for load in scalars]
        return bool(offsets) and all(any(affine.coefficient(at, axis) == 1 for axis in long) for at in offsets)

    def _dispersal(self) -> float:
        """Lanes along a batch axis tie distant parts of every operand into one task, which then fits no cache."""
        loads = [load for load in self.nest.loads if not load.axes.isdisjoint(self.nest.over)]
        if self.vector is None or not loads:
            return 1
        if any(self.vector not in load.axes for load in loads):
            return 1 + 0.05 * self._turns_result()
        offsets = (self.storage.offset(load.tensor, load.subscripts) for load in loads)
        stride = max(abs(affine.coefficient(offset, self.vector) or 1) for offset in offsets)
        return 1 + 0.05 * max(math.log2(stride) - 6, 0)

    def _turns_result(self) -> bool:
        """Whether the lanes lie along the outermost axis of the result, so that each writes to a far place."""
        nest = self.nest
        is_in_loop = any(operand.steps > 1 for operand in self.operands[-1])  # whose states and records are in order
        if not (self.storage.is_settled(nest.tensor) or is_in_loop) or len(nest.axes) < 2:
            return False
        offset = self.storage.offset(nest.tensor, nest.subscripts)
        return self.vector is max(nest.axes, key=lambda axis: abs(affine.coefficient(offset, axis) or 0))

    def _widths(self, vector: Axis, counts: Sequence[int]) -> list[int]:
        if self.fixed:
            return [self.fixed.size(vector)]
        period = math.lcm(self.finish.period, self.step.period if self.step else 1)
        unit = math.lcm(self.lanes, period)
        whole = round_up(length(vector), self.lanes)
        return list(dict.fromkeys(min(round_up(count * self.lanes, unit), whole) for count in counts))

    def _plain_tiles(self, vector: Axis) -> Iterator[dict[Axis, int]]:
        arithmetic = sum(self.finish.compute.values()) / costs.INSTRUCTION
        each = arithmetic + 4 * len(self.finish.crossed) * self.lanes
        most = 4 if 4 * each <= _PLAIN_STEP else 2 if 2 * each <= _PLAIN_STEP else 1
        yield from ({vector: width} for width in self._widths(vector, [most]))
        for _, along, _ in self.finish.crossed:
            if along not in self.nest.serial and arithmetic * min(length(along), self.lanes) <= _TRANSPOSING_STEP:
                yield from ({vector: w, along: min(length(along), self.lanes)} for w in self._widths(vector, [1]))

    def _part(self, root: Expr, operands: Sequence[Operand], axes: tuple[Axis, ...]) -> Work:
        """The work of `root` at each point, having packed the operands that repay it."""
        packed = {operand.value: operand for operand in operands if self._consider_packing(operand, axes)}
        # Copies are settled with the tile, but hardly depend on it.
        tile = Tile({self.vector: self.lanes} if self.vector else {}, self.vector, self.lanes)
        setting = self.nest, tile, self.storage, self.target
        reduced = operands if axes != self.nest.axes else ()
        packed |= {operand.value: operand for operand in reduced if is_better_copied(operand, *setting)}
        work = self.model.of([root], packed)
        work.conflicts += sum(jumps(operand, *setting) for operand in reduced if operand.value not in packed) / 2
        for load in traverse.loads(root):
            if self.vector in load.axes:
                terms = affine.terms(self.storage.offset(load.tensor, load.subscripts))[0]
                work.distant.update(term for term, stride in terms if abs(stride) > 1024 and term is not self.vector)
        return work

    def _consider_packing(self, operand: Operand, axes: tuple[Axis, ...]) -> bool:
        direct = self.model.of([operand.value], {})
        if not (direct.crossed or direct.conflicts or any(direct.compute.values())):
            return False
        varies = self.vector in operand.value.axes
        row = next((span(form) for form in operand.basis if self.vector in dict(form)), self.lanes)
        vectors = operand.footprint / row * ceil_div(row, self.lanes)
        uses = volume(axes) / (min(self.lanes, length(self.vector)) if self.vector in axes else 1)
        if axes != self.nest.axes or not varies:
            uses /= min(volume(axis for axis in axes if axis not in operand.value.axes), 6 if varies else 3)
        if sum(self.vector in dict(form) for form in operand.basis) > 1:  # a diagonal of the packed stage
            return False
        each = direct.cycles({}, self.lanes) - Work(
            memory={frozenset(): self.model.vector_load if varies else costs.VECTOR_LOAD}
        ).cycles({}, self.lanes)
        if self.model.reuses and axes != self.nest.axes:  # its units are all busy, so nothing hides behind a load
            each = max(each, sum(direct.compute.values()))
        saved = uses * each
        cost = costs.NEST + vectors * (direct.alone(self.lanes) + costs.STORE / 2)
        cost *= (not is_prepared(operand, self.nest, self.storage)) / operand.steps
        if saved <= cost:
            return False
        self.packed.append(operand)
        self.packing += cost
        return True


class _PolyphaseSearch(TileSearch):
    """The cost of an elementwise nest that computes each phase of `periods` apart."""

    def __init__(self, model: CostModel, operands: Sequence[Sequence[Operand]], periods: dict[Axis, int]) -> None:
        assert model.vector
        self.period = periods.get(model.vector, 1)
        self.periods = {**periods, model.vector: self.period}
        super().__init__(model, operands)

    def tiles(self) -> Iterator[dict[Axis, int]]:
        assert self.vector
        yield {**self.periods, self.vector: self.fixed.size(self.vector) if self.fixed else self.period * self.lanes}

    def _part(self, root: Expr, operands: Sequence[Operand], axes: tuple[Axis, ...]) -> Work:
        whole = [o for o in operands if self.period == 1 and self.vector in o.value.axes]
        chosen = [operand for operand in whole if self._consider_packing(operand, axes)]
        packed = {value: operand for operand in chosen for value in self._phases(operand.value)}
        work = self.model.of(list(self._phases(root)), packed)
        for cycles in (work.compute, work.memory):
            for used in cycles:
                cycles[used] /= math.prod(self.periods.get(axis, 1) for axis in used)
        work.compute[frozenset(axes)] += 2 * costs.INSTRUCTION * (self.period - 1)
        return work

    def _phases(self, root: Expr) -> Iterator[Expr]:
        for phases in phases_of(self.periods):
            value = root
            for axis, phase in phases.items():
                value = in_the_middle(value, axis, self.periods[axis], phase)
            yield value


def _reads_columns(nest: Nest) -> bool:
    """Whether a long reduction reads something only once, so that no other tile has brought its lines near."""
    points = volume(nest.axes + nest.over)
    read = (min(elements(load.tensor), volume(load.axes)) for load in nest.loads)
    return volume(nest.over) >= _LONG_COLUMN and any(2 * each > points for each in read)
