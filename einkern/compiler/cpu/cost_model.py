"""The cycles that one step of a nest takes, from which axes each value depends on and the strides of each access."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from einkern.compiler import costs
from einkern.compiler.cpu.peeling import in_the_middle
from einkern.compiler.cpu.sliding_windows import SlidingWindow
from einkern.compiler.cpu.vectorise import MOST_WINDOWS, SHORTEST_TRANSPOSE, vector_lanes
from einkern.compiler.layouts import ALIASING_STRIDE, Storage
from einkern.compiler.measures import instructions, length, repeats, round_up, volume
from einkern.compiler.nests import Nest, Tile, fused_operator
from einkern.compiler.packing import Operand
from einkern.ir import affine, traverse
from einkern.ir.nodes import Apply, Axis, Expr, Load, Reduce
from einkern.ir.target import Target

_WIDEST_PATTERN = 8  # vectors in a tile whose lanes follow a pattern


@dataclass
class Work:
    """Cycles for one instance of each value, summed by the axes that the values depend on."""

    compute: dict[frozenset[Axis], float] = field(default_factory=lambda: defaultdict(float))
    memory: dict[frozenset[Axis], float] = field(default_factory=lambda: defaultdict(float))
    loops: dict[frozenset[Axis], float] = field(default_factory=lambda: defaultdict(float))  # long, in little code
    # Accesses that are not contiguous across lanes, but are along another axis: (axes, that axis, cycles).
    crossed: list[tuple[frozenset[Axis], Axis, float]] = field(default_factory=list)
    aliasing: set[Axis] = field(default_factory=set)
    distant: set[Expr] = field(default_factory=set)  # unrolling these takes vectors from far apart
    conflicts: float = 0  # reads that step through so few cache sets that no other tile finds their lines again
    period: int = 1  # a tile this wide sees the same pattern of lanes every time
    packed: Container[Expr] = ()  # the values that are only read
    is_contraction: bool = False
    windows: list[SlidingWindow] = field(default_factory=list)
    ports: float = 1.0  # over those that `costs.INSTRUCTION` stands for

    def cycles(self, instances: dict[Axis, float], lanes: int, floor: float = 0.0, taps: int = 1) -> float:
        compute = sum([cost * repeats(axes, instances) for axes, cost in (*self.compute.items(), *self.loops.items())])
        memory = sum([cost * self.distinct(axes, instances) for axes, cost in self.memory.items()])
        for axes, along, cost in self.crossed:
            rows = instances.get(along, 1)
            each = costs.TRANSPOSE * (1 + lanes / rows) / 2 if rows >= SHORTEST_TRANSPOSE else cost
            compute += repeats(axes, instances) * each
        compute /= self.ports
        if any(instances.get(axis, 1) > 8 for axis in self.aliasing):
            memory *= 2
        overhead = 0.3 + costs.CONFLICT * self.conflicts + costs.WINDOW_TAP * (taps > 1)
        # Loads that outnumber the multiply-adds also compete with them to be issued.
        loading = memory + self.is_contraction * min(max(memory - compute, 0), 0.15 * memory)
        return max(compute, loading, floor * taps) + 0.1 * (compute + memory) + overhead * taps

    def distinct(self, axes: frozenset[Axis], instances: dict[Axis, float]) -> float:
        """How many times a tile does the access that depends on `axes`."""
        for window in self.windows:
            if window.tap in instances and window.load.axes == axes:
                return repeats(axes, instances) * window.share(instances)
        return repeats(axes, instances)

    def alone(self, lanes: int) -> float:
        """The cycles of one instance, in a nest that is free to transpose."""
        rows: dict[Axis, float] = {along: min(length(along), lanes) for _, along, _ in self.crossed}
        return self.cycles(rows, lanes) / math.prod(rows.values())


class CostModel:
    """CostModel the values of `nest` with its lanes along `vector`."""

    def __init__(self, nest: Nest, storage: Storage, target: Target, vector: Axis | None, fixed: Tile | None) -> None:
        self.nest, self.storage, self.target, self.vector, self.fixed = nest, storage, target, vector, fixed
        root = nest.reduction.body if nest.reduction else nest.value
        is_product = nest.reuses and nest.reduction is not None and fused_operator(nest.reduction) is not None
        self.lanes, self.reuses = fixed.lanes if fixed else vector_lanes(root, vector, target, is_product), nest.reuses
        self.ports, self.scalar_load = target.multipliers * costs.INSTRUCTION, 1 / target.load_ports
        self.vector_load = target.l2_cycles if self.reuses else costs.VECTOR_LOAD  # a panel outgrows the first cache
        self.unaligned_load = self.vector_load + costs.STRADDLING

    def of(self, roots: Sequence[Expr], packed: Mapping[Expr, Operand]) -> Work:
        """Computing `roots`, of which the parts in `packed` are only read."""
        work, total = Work(packed=packed, ports=self.ports), self.nest.reduction and self.nest.reduction.total
        for node in traverse.postorder(
            roots, lambda node: () if node in packed or isinstance(node, Reduce) else node.operands
        ):
            if node in packed:
                rows = [len(form) for form in packed[node].basis if self.vector in dict(form)]
                work.memory[node.axes] += (
                    self.scalar_load if not rows else self.vector_load if rows == [1] else self.unaligned_load
                )
            elif isinstance(node, Load) and node is not total:
                self._access(work, node.axes, self.storage.offset(node.tensor, node.subscripts), node.dtype.size)
                work.compute[node.axes] += costs.GUARD * node.guarded
            elif isinstance(node, Reduce):
                work.loops[node.axes] += self._loop(node)
            elif isinstance(node, Apply):
                work.compute[node.axes] += costs.INSTRUCTION * (instructions(node) or _nested_division(node))
        return work

    def _loop(self, node: Reduce) -> float:
        lanes = vector_lanes(node.body, node.vector, self.target) if node.vector else self.lanes
        inner = CostModel(self.nest, self.storage, self.target, node.vector or self.vector, Tile(lanes=lanes))
        each = inner.of([node.body], {}).cycles({}, lanes)
        return 2 * costs.LATENCY + volume(node.over) * (each / lanes if node.vector else max(each, costs.LATENCY))

    def add_store(self, work: Work) -> None:
        nest, axes = self.nest, frozenset(self.nest.axes)
        work.memory[axes] += costs.STORE
        if self.storage.is_settled(nest.tensor):
            offset = self.storage.offset(nest.tensor, nest.subscripts)
            if self.vector in axes and self.vector and not self.fixed and affine.coefficient(offset, self.vector) != 1:
                self._across(work, axes, offset, costs.SCATTER)
        elif nest.windowed:  # lanes along a window make its reader's loads straddle lines, or skip elements
            work.compute[axes] += costs.TRANSPOSE * (self.vector in nest.windowed)
        elif nest.reduction and self.vector in axes and self.vector not in self._natural_axes():
            work.compute[axes] += costs.TRANSPOSE  # its readers will probably have to turn it

    def _natural_axes(self) -> list[Axis]:
        """The axes along which something read is contiguous, or else the last."""
        long = [axis for axis in self.nest.axes if length(axis) >= SHORTEST_TRANSPOSE]
        loads = self.nest.loads
        offsets = [
            self.storage.offset(load.tensor, load.subscripts)
            for load in loads
            if not load.axes.isdisjoint(self.nest.over)
        ]
        return [axis for axis in long if any(affine.coefficient(at, axis) == 1 for at in offsets)] or long[-1:]

    def add_combining(self, work: Work, finish: Work) -> None:
        assert self.nest.reduction
        body, combiner = self.nest.reduction.body, self.nest.reduction.combiner
        everything = frozenset(self.nest.axes + self.nest.over)
        is_product = combiner == "add" and isinstance(body, Apply) and body.op == "mul"
        fuses = (is_product and self.target.has_fma) or self.nest.dot_product
        if fuses and body not in work.packed:
            work.compute[body.axes] -= costs.INSTRUCTION
        work.compute[everything] += costs.INSTRUCTION * (1 if combiner in ("add", "mul") else 2)
        work.is_contraction = self.reuses
        finish.compute[everything] += costs.INSTRUCTION
        if self.vector in self.nest.over:
            finish.compute[frozenset(self.nest.axes)] += 3 * costs.INSTRUCTION * math.log2(self.lanes)

    def _access(self, work: Work, axes: frozenset[Axis], offset: Expr, itemsize: int) -> None:
        if self.vector and not self.nest.reduction and affine.coefficient(offset, self.vector) is None:
            offset = in_the_middle(offset, self.vector)
        strides = {term: factor for term, factor in affine.terms(offset)[0] if isinstance(term, Axis)}
        aliasing = [axis for axis, stride in strides.items() if stride * itemsize % ALIASING_STRIDE == 0]
        work.aliasing.update(aliasing)
        vector = self.vector
        stride = affine.coefficient(offset, vector) if vector else 0
        if self.reuses and any(axis in self.nest.over and length(axis) > costs.CONFLICTING_ROWS for axis in aliasing):
            work.conflicts += 1
        if vector is None or stride == 0:
            work.memory[axes] += self.scalar_load
        elif stride == 1:
            shifted = any(factor % self.lanes for axis, factor in strides.items() if axis is not vector)
            work.memory[axes] += self.unaligned_load if shifted else self.vector_load
        elif stride is not None and abs(stride) * min(length(vector), self.lanes) <= MOST_WINDOWS * self.lanes:
            work.memory[axes] += self.unaligned_load * min(abs(stride), MOST_WINDOWS)
            work.compute[axes] += costs.INSTRUCTION * min(abs(stride), MOST_WINDOWS)
        elif stride is None and (period := _period(offset, vector, self.lanes)):
            work.period = math.lcm(work.period, period)
            work.memory[axes] += 3 * self.scalar_load
            work.compute[axes] += 2 * costs.INSTRUCTION
        else:
            work.memory[axes] += self.scalar_load
            self._across(work, axes, offset, costs.GATHER)

    def _across(self, work: Work, axes: frozenset[Axis], offset: Expr, each: float) -> None:
        assert self.vector
        cost = each * min(self.lanes, length(self.vector))
        along = [term for term, _ in affine.terms(offset)[0] if isinstance(term, Axis)]
        along = [axis for axis in along if affine.coefficient(offset, axis) == 1 and axis is not self.vector]
        if along:
            work.crossed.append((axes, max(along, key=length), cost))
        else:
            work.compute[axes] += cost


def _nested_division(node: Apply) -> int:
    """Most divisions of indices cancel within a tile. That of another's result, as after many reshapes, does not."""
    terms = affine.terms(node.args[0])[0] if affine.as_division(node) else ()
    return costs.INDEX_DIVISION * (sum(affine.as_division(term) is not None for term, _ in terms) > 1)


def _period(offset: Expr, vector: Axis, lanes: int) -> int:
    """A width of tile at which each lane's distance from the first is known when compiling, or 0 if none is."""
    period, whole = lanes, round_up(length(vector), lanes)
    for term, _ in affine.terms(offset)[0]:
        if vector in term.axes and term is not vector:
            if term.reads or term.axes != {vector} or traverse.symbols(term):
                return 0
            division = affine.as_division(term)
            is_periodic = division and affine.coefficient(division[1], vector) is not None
            period = math.lcm(period, division[2] if division and is_periodic else whole)
    return min(period, whole) if min(period, whole) <= _WIDEST_PATTERN * lanes else 0
