"""Turns the tensors of a program into a sequence of nests: epilogues join their reductions, scans become loops,
and what depends only on frozen arrays is set aside to run once. A target's schedule extends this."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from einkern.compiler.in_place import InPlace
from einkern.compiler.layouts import Storage
from einkern.compiler.measures import (
    distinct_axes,
    elements,
    expressions_of,
    is_static,
    origin_of,
    readers,
    reads_each_once,
    volume,
)
from einkern.compiler.nests import Nest, Reduction, ScanLoop, WholeRow, tensors_of, with_stops
from einkern.compiler.scopes import Scopes
from einkern.ir import affine, barriers, build, traverse
from einkern.ir.nodes import (
    Array,
    Axis,
    Expr,
    Load,
    Node,
    Program,
    Recurrence,
    Sampled,
    Scan,
    Scanned,
    Scatter,
    Sort,
    Stage,
    Symbol,
    Tensor,
)


class Sequencer:
    def __init__(self, program: Program) -> None:
        self.storage = Storage(dict(zip(program.results, program.outputs, strict=True)))
        self.results, self.order = program.results, traverse.nodes(*program.results)
        self.nests: dict[Tensor, Nest] = {}
        self.totals: dict[Node, Reduction] = {}  # that a scatter writes from the accumulators
        self.records = {(node.scan, node.position): node for node in self.order if isinstance(node, Scanned)}
        self.readers = readers(program.results)
        self.scopes = Scopes(self.order)
        self.prepare: list[Nest | ScanLoop[Nest]] = []
        self.bodies: dict[Scan | None, list[Nest | ScanLoop[Nest]]] = defaultdict(list)
        self.steps = self.bodies[None]

    def run(self) -> Self:
        stages = [node for node in self.order if isinstance(node, Stage) and elements(node)]
        for stage in stages:
            is_held = isinstance(self.readers[stage][0], Scan)
            if (
                stage not in self.storage.outputs
                and not (is_held or barriers.is_gate(stage))
                and self.is_constant(stage)
            ):
                self.storage.frozen.add(stage)
        # The stages that a scan holds are copies to and from its loop, but a first state may be computed in place.
        firsts = {first for node in self.order if isinstance(node, Scan) for first in node.initial}
        self.nests = {s: self._nest(s) for s in stages if s in firsts or not isinstance(self.readers[s][0], Scan)}
        for nest in list(self.nests.values()):
            if nest.reduction and nest.reduction.total.tensor is not nest.tensor:
                del self.nests[nest.reduction.total.tensor]
        for scatter in self.order:
            if isinstance(scatter, Scatter) and (total := self.finished_by(scatter)):
                self.totals[scatter] = _reduction_at(total)[0]
                del self.nests[total.tensor]
        running = [node for node in self.order if node not in firsts]
        self.updates = InPlace(
            self.results, {n: read for n in running if (read := self._reads(n)) is not None}, self.scopes
        )
        self.homes = self.updates.homes()
        outputs = {self.homes[result]: array for result, array in self.storage.outputs.items() if result in self.homes}
        self.storage.outputs |= {tensor: outputs[home] for tensor, home in self.homes.items() if home in outputs}
        for node in self.updates.order:
            if isinstance(node, Stage) and node in self.nests and node not in firsts:
                self.add(self.nests[node], self.scopes.of(node))
            elif isinstance(node, Scatter) and elements(node):
                self._add_scatter(node)
            elif isinstance(node, Sort | Recurrence) and elements(node):
                self._add_serial(node)
            elif isinstance(node, Scan):
                self._add_scan(node)
        return self

    def add(self, nest: Nest, scope: Scan | None) -> None:
        def at_home(node: Expr, _: Expr) -> Expr | None:
            is_moved = isinstance(node, Load) and node.tensor in self.homes
            return (
                Load(self.homes[node.tensor], node.subscripts, node.guarded)
                if is_moved and isinstance(node, Load)
                else None
            )

        if not self.homes.keys().isdisjoint(tensors_of([nest])):
            nest = nest.mapping(lambda root: traverse.transform(root, at_home))
            nest = replace(nest, tensor=self.homes.get(nest.tensor, nest.tensor))
        (self.prepare if self.storage.is_frozen(nest.tensor) else self.bodies[scope]).append(nest)

    def is_worth_finishing(self, stage: Stage, inner: Stage) -> bool:
        """Whether `stage` should be computed from the accumulators of `inner`, given that it can."""
        return True

    def finished_by(self, scatter: Scatter) -> Load | None:
        """The reduction from whose accumulators `scatter` is to be written, if the target can do that."""
        return None

    def colliding(self, scatter: Scatter) -> frozenset[Axis]:
        """As `Nest.colliding`."""
        return frozenset(scatter.over).difference(distinct_axes(scatter))

    def is_constant(self, stage: Stage) -> bool:
        return is_static(*stage.axes, *stage.over) and stage.body in self.constants(stage.body)

    def constants(self, root: Expr) -> set[Expr]:
        """The parts of `root` that are the same on every call."""
        found: set[Expr] = set()
        for node in traverse.subexpressions(root):
            varies = isinstance(node, Symbol) or (isinstance(node, Load) and not self.storage.is_frozen(node.tensor))
            if not varies and is_static(*node.axes) and found.issuperset(node.operands):
                found.add(node)
        return found

    def _nest(self, stage: Stage) -> Nest:
        if stage.combiner:
            total = Load(stage, stage.axes, False)
            term, stops = with_stops(stage.body)
            reduction = Reduction(stage.over, stage.combiner, term, total, stage.precision)
            return Nest(stage, stage.axes, stage.axes, total, reduction, stops=stops)
        if barriers.is_gate(stage):  # nothing is fused across it
            return Nest(stage, (), (), stage.body, movable=False)
        options = [load for load in traverse.loads(stage.body) if self.can_finish(stage, stage.axes, load)]
        options = [x for x in options if isinstance(x.tensor, Stage) and self.is_worth_finishing(stage, x.tensor)]
        if not options:
            return Nest(stage, stage.axes, stage.axes, stage.body)
        total = max(options, key=lambda load: volume(load.tensor.over) if isinstance(load.tensor, Stage) else 0)
        reduction, stops = _reduction_at(total)
        return Nest(stage, stage.axes, stage.axes, stage.body, reduction, stops=stops)

    def can_finish(self, reader: Tensor, axes: Sequence[Axis], load: Load) -> bool:
        """Whether `reader`, over `axes`, can be computed from the accumulators of the reduction that `load` reads."""
        inner = load.tensor
        if not isinstance(inner, Stage) or not inner.over or self.readers[inner] != [reader]:
            return False
        if not reads_each_once(load, axes) or self.scopes.of(inner) is not self.scopes.of(reader):
            return False
        return self.storage.is_frozen(inner) == self.storage.is_frozen(reader)

    def _reads(self, node: Node) -> set[Tensor] | None:
        """As `InPlace` takes them; None for a node that does not run by itself."""
        match node:
            case Stage():
                return {load.tensor for load in self.nests[node].loads} if node in self.nests else None
            case Scatter() | Sort() | Recurrence():
                terms = [self.totals[node].body] if node in self.totals else []
                return {load.tensor for load in traverse.loads(*expressions_of(node)[bool(origin_of(node)) :], *terms)}
            case Scan():
                loads = traverse.loads(
                    *(root for held in (*node.updated, *node.emitted) for root in expressions_of(held))
                )
                computed = [self.nests[first] for first in node.initial if first in self.nests and not origin_of(first)]
                return {load.tensor for load in (*loads, *(load for nest in computed for load in nest.loads))}
        return None

    def _start(self, nest: Nest, scope: Scan | None) -> None:
        """Adds the nest that gives a scatter or a state its first value, unless that is in place already."""
        origin = self.updates.origins.get(nest.tensor)
        if not origin or self.updates.replaces.get(nest.tensor) is not origin:
            is_argument = type(origin) is Array and nest.tensor in self.storage.outputs
            self.add(replace(nest, movable=False, role="unless in place" if is_argument else nest.role), scope)

    def _add_scatter(self, scatter: Scatter) -> None:
        scope, origin = self.scopes.of(scatter), origin_of(scatter)
        self._start(Nest(scatter, scatter.axes, scatter.axes, scatter.initial, role="before scatter"), scope)
        if volume(scatter.over):
            colliding = self.colliding(scatter)
            term, stops = with_stops(scatter.body)
            total = self.totals.get(scatter)
            nest = Nest(scatter, scatter.subscripts, scatter.over, term, total, colliding, movable=False, stops=stops)
            is_read = origin is not None and bool(self.updates.readers[origin])
            self.add(replace(nest, sealed=is_read, role="scatter", update=scatter.combiner), scope)

    def _add_serial(self, node: Sort | Recurrence) -> None:
        value, *others = expressions_of(node)
        subscripts, role = (*node.axes, Axis("place", node.shape[-1])), type(node).__name__.lower()
        nest = Nest(node, subscripts, node.axes, value, role=role, whole=WholeRow(node.along, tuple(others)))
        self.add(nest, self.scopes.of(node))

    def _add_scan(self, scan: Scan) -> None:
        def copy(source: Tensor, to: Tensor, scope: Scan | None, role: str, *leading: Expr) -> None:
            if elements(to):
                stage = source if isinstance(source, Stage) else build.copy_of(source)
                nest = Nest(to, (*leading, *stage.axes), stage.axes, stage.body, movable=False, role=role)
                self.add(replace(nest, sealed=role == "next state"), scope)

        outside = self.scopes.of(scan)
        for state, initial in zip(scan.states, scan.initial, strict=True):
            if initial in self.nests:
                self._start(replace(self.nests[initial], tensor=state, role="first state"), outside)
        for position, emitted in enumerate(scan.emitted, len(scan.states)):
            if record := self.records.get((scan, position)):
                # Of the steps that share a row, the last stays.
                row = affine.pieces(scan.step, record.period) if isinstance(record, Sampled) else scan.step
                copy(emitted, record, scan, "record", affine.index(row))
        for state, updated in zip(scan.states, scan.updated, strict=True):
            source = origin_of(updated) or updated
            if self.homes.get(source, source) is not self.homes.get(state, state):
                copy(updated, state, scan, "next state")
        self.bodies[outside].append(ScanLoop(scan, self.bodies[scan]))
        for position, state in enumerate(scan.states):
            if (final := Scanned(scan, position)) in self.readers and final not in self.updates.replaces:
                copy(state, final, outside, "last state")


def _reduction_at(total: Load) -> tuple[Reduction, dict[Axis, Expr]]:
    """The one that `total` reads, in the axes of its reader; and the length of each of its ranges."""
    inner = total.tensor
    assert isinstance(inner, Stage) and inner.combiner
    term, stops = with_stops(traverse.substitute(inner.body, dict(zip(inner.axes, total.subscripts, strict=True))))
    return Reduction(inner.over, inner.combiner, term, total, inner.precision), stops
