"""Chooses the tile, the loop order and the layout of each nest, and packs its operands."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from einkern.compiler import costs
from einkern.compiler.cpu import matrices, recurrences
from einkern.compiler.cpu.padding import find_padding
from einkern.compiler.cpu.peeling import stopping_early
from einkern.compiler.cpu.polyphase import branching_axes, find_periods
from einkern.compiler.cpu.repacking import ends_with_field, takes_panel, takes_rows, widens
from einkern.compiler.cpu.sorting import sorting_cycles
from einkern.compiler.cpu.tiling import choose_tiles, searches_for
from einkern.compiler.explain import outline
from einkern.compiler.layouts import Layout, Storage
from einkern.compiler.measures import (
    distinct_axes,
    elements,
    expressions_of,
    has_reuse,
    instructions,
    known,
    length,
    origin_of,
    size_in_bytes,
    total_instructions,
    volume,
)
from einkern.compiler.nests import Nest, Tile
from einkern.compiler.packing import Form, Operand, as_operand, find_operands
from einkern.compiler.passes import Distinct, Ordered
from einkern.compiler.passes.axes import Reshaped, merge_axes
from einkern.compiler.passes.cse import definition
from einkern.compiler.passes.matrices import matrix_sides
from einkern.compiler.schedule import Schedule, Tiling
from einkern.compiler.sequencing import Sequencer
from einkern.ir import affine, build, ranges, traverse
from einkern.ir.canonical import Canonical, canonical
from einkern.ir.nodes import Array, Axis, Expr, Load, Program, Scan, Scatter, Sort, Stage, Sweep, Tensor, Within
from einkern.ir.target import Target


class Planner(Sequencer):
    def __init__(self, program: Program, target: Target, schedule: Schedule) -> None:
        super().__init__(program)
        self.target, self.schedule = target, schedule
        self.packs: dict[tuple[Canonical, bool, int, bool], Stage] = {}
        self.transposed: dict[tuple[Tensor, tuple[int, ...]], Stage] = {}

    def is_worth_finishing(self, stage: Stage, inner: Stage) -> bool:
        if matrix_sides(inner):
            return False  # matrix registers can only be stored
        varying = [node for node in traverse.subexpressions(stage.body) if 2 * volume(node.axes) > elements(stage)]
        is_light = sum(map(instructions, varying)) <= costs.LONGEST_EPILOGUE
        return is_light or not has_reuse(inner.body, inner.axes + inner.over)

    def finished_by(self, scatter: Scatter) -> Load | None:
        """A contraction that is added to a block of a larger tensor, and reads no other scatter or state."""
        if set(scatter.over) != set(distinct_axes(scatter)) or any(at.reads for at in scatter.subscripts):
            return None
        for load in () if isinstance(scatter.body, Within) else traverse.loads(scatter.body):
            inner = load.tensor
            if self.can_finish(scatter, scatter.over, load) and (nest := self.nests.get(inner)) and not nest.stops:
                is_apart = origin_of(scatter) not in {load.tensor for load in nest.loads}
                return load if nest.reuses and is_apart and total_instructions(scatter.body) <= 2 else None
        return None

    def add(self, nest: Nest, scope: Scan | None, fixed: Tile | None = None) -> None:
        """Tiles `nest`, and appends it after the nests that pack its operands."""
        storage, nest = self.storage, stopping_early(nest)
        if scope:
            nest = nest.replacing({load: self._step_first(load, scope) for load in nest.loads})
        nest = nest.replacing({load: new for load in nest.loads if (new := self._rows_gathered(load)) is not load})
        is_ordered = isinstance(nest.tensor, Ordered)
        if (is_ordered or nest.whole or not nest.movable) and not storage.is_settled(nest.tensor):
            storage.layouts[nest.tensor] = storage.layout(nest.tensor)
        if is_ordered and find_periods(nest):
            nest = nest.replacing({load: self._along(load, nest.axes[-1]) for load in nest.loads})
        if nest.whole:
            return super().add(
                replace(nest, cycles=sorting_cycles(nest))
                if nest.role == "sort"
                else recurrences.tiled(nest, self.target),
                scope,
            )
        if nest.dot_product and nest.dot_product.side > 1:
            return super().add(self._with_matrices(matrices.tiled(nest, nest.dot_product)), scope)
        nest = replace(nest, windowed=self._windowed(nest))
        operands = [self._operands(nest, nest.value, nest.axes)]
        if nest.reduction:
            terms = self._operands(nest, nest.reduction.body, nest.axes + nest.over)
            operands.append([self._hoisted(each, scope) if scope and nest.reuses else each for each in terms])
        listed = [operand for part in operands for operand in part]

        def options(every: bool) -> Iterator[Tiling]:
            for tiled, packed in choose_tiles(searches_for(nest, operands, storage, self.target, fixed), every):
                trial = Storage(storage.outputs, {**storage.layouts, **self._settled(tiled)}, storage.frozen)
                yield Tiling.of(_order_loops(tiled, trial), nest, map(listed.index, packed))

        digest = canonical((nest, fixed, *(each.steps for each in listed if each.steps > 1)), storage.describe).digest
        tiling = self.schedule.decide(digest, lambda: outline(nest), options)
        tiled = replace(tiling.apply(nest), windowed=frozenset())
        storage.layouts |= self._settled(replace(nest, tile=tiled.tile))
        packs = {listed[at].value: self._pack(listed[at], tiled) for at in tiling.packed}
        super().add(self._skipping_padding(tiled).replacing(packs), scope)

    def _skipping_padding(self, nest: Nest) -> Nest:
        """Only beside constant weights, for which the sum that vouches for it is made once, at load."""
        for tests, stage in find_padding(nest):
            if nest.reduction and self.is_constant(stage) and not self.storage.is_frozen(nest.tensor):
                stage = Distinct.like(merge_axes(Reshaped.of(stage, None, {})).stage)
                self.storage.frozen.add(stage)
                self.add(self._nest(stage), None)
                is_finite = build.apply("eq", Load(stage, (), False), build.const(0, stage.dtype))
                return replace(nest, reduction=replace(nest.reduction, inside=tests, is_finite=is_finite))
        return nest

    def _with_matrices(self, nest: Nest) -> Nest:
        """Its operands are packed, unless the rows of the left one can be loaded where they lie."""
        assert nest.reduction
        left, right = nest.reduction.body.operands[:2]
        packed = {left: nest.over[-1], right: nest.axes[-1]}
        match left:
            case Load(Array() as array, at, False) if (
                affine.coefficient(self.storage.offset(array, at), nest.over[-1]) == 1
            ):
                del packed[left]
        return nest.replacing({x: self._pack(as_operand(x, along), nest) for x, along in packed.items()})

    def _windowed(self, nest: Nest) -> frozenset[Axis]:
        if not nest.reduction or self.storage.is_settled(nest.tensor):
            return frozenset()
        slid = self._slid_along(nest.tensor, nest.subscripts)
        has_room = any(length(axis) >= costs.LANES_ELSEWHERE for axis in nest.axes if axis not in slid)
        return frozenset(axis for axis in nest.axes if axis in slid and has_room)

    def _slid_along(self, tensor: Tensor, names: Sequence[Expr], depth: int = 2) -> set[Expr]:
        """Those of the `names` of its dimensions along which windows slide or sorts go from row to row.

        That is over it, or over a function of it.
        """
        found: set[Expr] = set()
        for reader in self.readers.get(tensor, ()):
            if isinstance(reader, Stage | Sort):
                for load in (load for load in traverse.loads(*expressions_of(reader)) if load.tensor is tensor):
                    if isinstance(reader, Sort):
                        slid = {at for at in load.subscripts if reader.along in load.axes - at.axes}
                    elif depth and not reader.over:
                        slid = self._slid_along(reader, reader.axes, depth - 1)
                    else:
                        slid = {at for at in load.subscripts if at.axes & {*reader.over} and at.axes - {*reader.over}}
                    found |= {name for name, at in zip(names, load.subscripts, strict=True) if at in slid}
        return found

    def _settled(self, nest: Nest) -> dict[Tensor, Layout]:
        """A tensor that has no layout yet is contiguous along the vector axis of the nest that writes it."""
        order = sorted(range(len(nest.axes)), key=lambda dim: nest.axes[dim] is nest.tile.vector)
        return {} if self.storage.is_settled(nest.tensor) else {nest.tensor: Layout(tuple(order))}

    def _step_first(self, load: Load, scan: Scan) -> Expr:
        """A step that takes one element from each line of a large tensor reads a transposed copy, made beforehand."""
        tensor = load.tensor
        order = self.storage.layout(tensor).order
        if not order or self.scopes.of(tensor) is scan or size_in_bytes(tensor) < self.target.l1_bytes:
            return load
        last = load.subscripts[order[-1]]
        if last.axes or scan.step not in dict(affine.terms(last)[0]) or volume(load.axes) < costs.STEP_WIDTH:
            return load
        if 2 * volume(load.axes) * known(scan.length) < elements(tensor):
            return load
        return self._reordered(load, (order[-1], *order[:-1]))

    def _rows_gathered(self, load: Load) -> Expr:
        """A gather that takes the same places from many planes reads a copy in which those elements are a row."""
        tensor, subscripts = load.tensor, load.subscripts
        order = self.storage.layout(tensor).order
        if not order or not (subscripts[order[-1]].reads and subscripts[order[-1]].axes) or ranges.is_ragged(tensor):
            return load
        if (
            tensor in self.homes
            or size_in_bytes(tensor) < self.target.l1_bytes
            or volume(load.axes) < elements(tensor) / 2
        ):
            return load
        planes = [
            dim
            for dim, at in enumerate(subscripts)
            if isinstance(at, Axis) and sum(at in other.axes for other in subscripts) == 1
            if length(at) >= costs.STEP_WIDTH and not at.is_ragged
        ]
        dim = max(planes, key=lambda dim: known(tensor.shape[dim]), default=None)
        return load if dim is None else self._reordered(load, (*(other for other in order if other != dim), dim))

    def _along(self, load: Load, lane: Axis) -> Expr:
        """Of a copy in which `lane` is contiguous, if it is not so already."""
        dims = [dim for dim, at in enumerate(load.subscripts) if affine.coefficient(at, lane) == 1]
        if len(dims) != 1 or affine.coefficient(self.storage.offset(load.tensor, load.subscripts), lane) == 1:
            return load
        order = self.storage.layout(load.tensor).order
        return self._reordered(load, (*(dim for dim in order if dim != dims[0]), dims[0]))

    def _reordered(self, load: Load, order: tuple[int, ...]) -> Expr:
        tensor = load.tensor
        if (tensor, order) not in self.transposed:
            copy = self.transposed[tensor, order] = Distinct.like(build.copy_of(tensor))
            self.storage.layouts[copy] = Layout(order)
            if self.is_constant(copy):
                self.storage.frozen.add(copy)
            self.add(Nest(copy, copy.axes, copy.axes, copy.body, role="pack"), self.scopes.of(tensor))
        return build.load(self.transposed[tensor, order], load.subscripts, load.guarded)

    def _operands(self, nest: Nest, root: Expr, axes: tuple[Axis, ...]) -> list[Operand]:
        constants: set[Expr] = set()
        if not self.storage.is_frozen(nest.tensor):
            largest = max((elements(load.tensor) for load in traverse.loads(root)), default=0)
            constants = {node for node in self.constants(root) if node.reads and volume(node.axes) <= largest}
            constants = {node for node in constants if not widens(node)}
        if not nest.reduction:  # one tile computes what its branches share, so that is no reason for a copy
            axes = tuple(axis for axis in axes if axis not in branching_axes(root))
        operands = find_operands(root, axes, constants)
        return [operand for operand in operands if nest.role != "pack" or operand.value is not root]

    def _hoisted(self, operand: Operand, scan: Scan) -> Operand:
        """A sweep is there to save memory, so it keeps no copies of whole operands for this reason."""
        is_invariant = self.scopes.of(operand.value) is not scan and not isinstance(scan, Sweep)
        return replace(operand, steps=min(max(known(scan.length), 1), costs.ROW_REUSE)) if is_invariant else operand

    def _pack(self, operand: Operand, reader: Nest) -> Expr:
        """Adds a nest that stores `operand` in the order in which `reader` goes through it; returns its load."""
        tile, loops = reader.tile, reader.axes + reader.over
        if reader.role != "matrices" and ends_with_field(operand, reader, tile):
            loops = (*loops[:-2], loops[-1], loops[-2])

        def depth(form: Form) -> tuple[bool, int]:
            return tile.vector in dict(form), min(loops.index(axis) for axis, _ in form)

        def neighbours(stage: Stage, outer: Axis, inner: Axis) -> bool:
            # Only the two innermost dimensions bear on vectors. Merging others would blur the regions of tasks.
            is_short = length(inner) < 2 * tile.lanes
            return ((outer, inner) == stage.axes[-3:-1] and is_short) or (
                (outer, inner) == stage.axes[-2:] and not panel
            )

        stage, subscripts = operand.as_stage(sorted(operand.basis, key=depth), tile.vector)
        panel = tile.size(tile.vector) if tile.vector and takes_panel(operand, reader, tile) else 0
        shaped = merge_axes(Reshaped(stage, stage, {axis: axis for axis in stage.axes}, None), neighbours)
        stage, is_ordered = shaped.stage, tile.vector in operand.value.axes or takes_rows(operand, reader, tile)
        is_ordered |= reader.role == "matrices"
        lasts = self.storage.is_frozen(reader.tensor) or not widens(operand.value)
        key = (definition(stage), is_ordered, panel, lasts)
        if key not in self.packs:
            stage = self.packs[key] = Distinct.like(stage)
            if self.is_constant(stage) and lasts:
                self.storage.frozen.add(stage)
            if is_ordered:
                self.storage.layouts[stage] = Layout(tuple(range(len(stage.axes))), panel)
            fixed = Tile({stage.axes[-1]: panel}, stage.axes[-1], tile.lanes) if panel else None
            self.add(Nest(stage, stage.axes, stage.axes, stage.body, role="pack"), self.scopes.of(stage), fixed)
        load = shaped.load(subscripts)
        assert isinstance(load, Load)
        return build.load(self.packs[key], load.subscripts)


def _order_loops(nest: Nest, storage: Storage) -> Nest:
    """Puts innermost the axes along which the busiest accesses move least."""
    tile = nest.tile
    accesses = [(load.tensor, load.subscripts, load.axes, 2.0) for load in nest.loads]
    accesses.append((nest.tensor, nest.subscripts, frozenset(nest.axes), 1.0))
    distance: dict[Axis, float] = defaultdict(float)
    for tensor, subscripts, axes, weight in accesses:
        offset = storage.offset(tensor, subscripts)
        weight *= math.prod([length(axis) if axis in nest.over else tile.size(axis) for axis in axes])
        for axis in axes:
            stride = affine.coefficient(offset, axis)
            if stride is None:
                stride = _rough_stride(tensor, subscripts, axis, storage)
            if not (axis in nest.over and storage.is_frozen(tensor) and tile.vector in axes):  # to be repacked
                distance[axis] += weight * math.log2(1 + abs(stride) * tile.size(axis))

    outer = tuple(sorted(nest.axes, key=lambda axis: (axis is tile.vector and not nest.reuses, -distance[axis])))
    if nest.reduction and isinstance(nest.tensor, Ordered):  # a batch of products, one after another
        shared = [axis for axis in nest.axes if all(axis in x.axes for x in nest.reduction.body.operands)]
        outer = (*shared, *(axis for axis in outer if axis not in shared))
    over = tuple(sorted(nest.over, key=lambda axis: (axis is tile.vector, -distance[axis])))
    if nest.update == "set" and nest.colliding:  # the last write must stay the last
        ordered = nest.colliding.union(nest.stops, *(stop.axes for stop in nest.stops.values()))
        turns = (axis for axis in nest.axes if axis in ordered)
        outer = tuple(next(turns) if axis in ordered else axis for axis in outer)
    rows = {axis: stop.axes for axis, stop in nest.stops.items()}
    outer, over = ranges.rows_first(outer, rows), ranges.rows_first(over, rows)
    return replace(nest, axes=outer, reduction=nest.reduction and replace(nest.reduction, over=over))


def _rough_stride(tensor: Tensor, subscripts: tuple[Expr, ...], axis: Axis, storage: Storage) -> int:
    order = storage.layout(tensor).order
    outermost = next((n for n, dim in enumerate(order) if axis in subscripts[dim].axes), len(order))
    return math.prod(known(tensor.shape[dim]) for dim in order[outermost + 1 :])
